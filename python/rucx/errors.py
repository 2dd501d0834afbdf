"""The exceptions of rucx. Each is a `rucx.Error`, and the built-in exception that fits."""

import builtins


class Error(Exception):
    """A failure in rucx. The message names the cause and, if there is one, the remedy."""

    status: str
    """The name of the status code, such as "TimedOut" or "ConnectionReset"."""

    def __init__(self, message: str, status: str = "") -> None:
        super().__init__(message)
        self.status = status


class TimeoutError(Error, builtins.TimeoutError):
    """The time ran out. rucx no longer touches the operation's buffer."""


class ConnectionError(Error, builtins.ConnectionError):
    """The peer cannot be reached, has closed the connection or has died."""


class RejectedError(Error, PermissionError):
    """The peer refused the connection, or the key does not allow the access."""


class InvalidArgumentError(Error, ValueError):
    """An argument, a buffer, a key or a setting is wrong."""


class TruncatedError(Error, ValueError):
    """The message is longer than the buffer or the limit of its receive."""


class CanceledError(Error):
    """The operation was cancelled, or its endpoint was aborted."""


class UnsupportedError(Error, NotImplementedError):
    """The transport or the memory cannot do this."""


class ResourceError(Error, OSError):
    """A limit is spent, something is in use or missing, or a system call failed."""


class OutOfMemoryError(Error, MemoryError):
    """Memory could not be allocated."""


class ForkError(Error, RuntimeError):
    """A forked child used an object that belongs to its parent."""
