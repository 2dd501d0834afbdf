"""Moves data between processes and hosts, over shared memory, RDMA or TCP.

- `Worker` has tagged messages and remote memory access.
- `Engine` transfers lists of blocks, such as a KV cache's.
- `Indexer` selects the keys of sparse attention.
- `rucx.torch` is a back end of `torch.distributed`.

An operation returns a `Request` at once: call its `wait()`, or `await` it under asyncio.
"""

from rucx import _exit, _native
from rucx._indexer import Indexer, Selection
from rucx._native import (
    Endpoint,
    Engine,
    Listener,
    Memory,
    Notification,
    Region,
    RemoteMemory,
    Request,
    Worker,
    __version__,
)
from rucx._records import Envelope, Message, PeerEvent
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
    "Endpoint",
    "Engine",
    "Envelope",
    "Error",
    "ForkError",
    "Indexer",
    "InvalidArgumentError",
    "Listener",
    "Memory",
    "Message",
    "Notification",
    "OutOfMemoryError",
    "PeerEvent",
    "Region",
    "RejectedError",
    "RemoteMemory",
    "Request",
    "ResourceError",
    "Selection",
    "TimeoutError",
    "TruncatedError",
    "UnsupportedError",
    "Worker",
    "__version__",
]

_exit.after_hooks(_native.begin_exit)
