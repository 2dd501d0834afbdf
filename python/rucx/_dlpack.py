"""Asks an array for a DLPack capsule of its own memory."""

import contextlib
import sys
from typing import Any

from rucx.errors import InvalidArgumentError

_CUDA_DEVICES = (2, 13)
_CUDA_DEFAULT_STREAM = 1


def export(array: Any) -> object | None:
    """The capsule, or None if `array` does not have DLPack.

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


def _prepare_tensor(torch: Any, tensor: Any) -> Any:
    if tensor.is_neg():
        raise BufferError("it is negated lazily; call resolve_neg()")
    tensor = tensor.detach()
    if tensor.is_cpu and tensor.layout == torch.strided:
        # `resize_` frees a storage's memory, whoever refers to it. torch refuses that only for
        # a storage that NumPy has seen.
        storage = tensor.untyped_storage()
        if storage.resizable():
            with contextlib.suppress(RuntimeError):  # NumPy is not installed.
                torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    return tensor
