"""Memory that crosses between Python objects and rucx with no copy."""

import contextlib
import ctypes
import sys
from typing import Any

from rucx.errors import InvalidArgumentError

_CUDA_DEVICES = (2, 13)
_CUDA_DEFAULT_STREAM = 1


def view(owner: object, address: int, length: int) -> memoryview:
    """A writable view of the bytes at `address`, which keeps their `owner` alive."""
    memory: Any = (ctypes.c_ubyte * length).from_address(address)
    memory.owner = owner
    return memoryview(memory).cast("B") if length else memoryview(bytearray())


def export_dlpack(array: Any) -> object | None:
    """A capsule of the array's own memory, or None if it does not have DLPack.

    On a GPU, the array's library makes the default stream wait for its queued work.
    """
    if not hasattr(array, "__dlpack__"):
        return None
    try:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(array, torch.Tensor):
            array = _prepare_tensor(torch, array)
        is_on_gpu = array.__dlpack_device__()[0] in _CUDA_DEVICES
        stream = _CUDA_DEFAULT_STREAM if is_on_gpu else None
        try:
            return array.__dlpack__(stream=stream, max_version=(1, 1), copy=False)
        except TypeError:  # The library is older than DLPack 1.0.
            return array.__dlpack__(stream=stream)
    except (BufferError, RuntimeError, ValueError) as error:
        name = type(array).__name__
        cause = f"cannot borrow the memory of this {name}: {error}"
        raise InvalidArgumentError(cause, "InvalidParam") from error


def exceeds_storage(tensor: Any) -> bool:
    """Whether a dense torch tensor has elements beyond its storage, which has been resized."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((size - 1) * step for size, step in steps)
    end = (last + 1) * tensor.element_size()
    return bool(tensor.numel() and end > tensor.untyped_storage().nbytes())


def _prepare_tensor(torch: Any, tensor: Any) -> Any:
    if tensor.is_neg():
        raise BufferError("it is negated lazily; call resolve_neg()")
    tensor = tensor.detach()
    if tensor.layout != torch.strided or tensor.numel() == 0:
        return tensor
    if exceeds_storage(tensor):
        raise BufferError("its storage has been freed or has shrunk")
    storage = tensor.untyped_storage()
    # `resize_` frees a storage's memory, whoever refers to it. torch refuses that only for a
    # storage that NumPy has seen.
    if tensor.is_cpu and storage.resizable():
        with contextlib.suppress(RuntimeError):  # NumPy is not installed.
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    return tensor
