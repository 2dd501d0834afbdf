"""Moves data between processes and hosts, over shared memory, RDMA or TCP."""

from rucx._native import __version__
from rucx.errors import (
    CanceledError,
    ConnectionError,
    Error,
    ForkError,
    InvalidArgumentError,
    OutOfMemoryError,
    RejectedError,
    ResourceError,
    TimeoutError,
    TruncatedError,
    UnsupportedError,
)

__all__ = [
    "CanceledError",
    "ConnectionError",
    "Error",
    "ForkError",
    "InvalidArgumentError",
    "OutOfMemoryError",
    "RejectedError",
    "ResourceError",
    "TimeoutError",
    "TruncatedError",
    "UnsupportedError",
    "__version__",
]
