"""Tensors as rucx takes them: dense, row-major and in memory of their own.

Any other tensor goes through a copy. Functions that prepare an output add to `copies` what must be
copied back once the operation has succeeded.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rucx._memory import exceeds_storage

# A subclass may be a wrapper with no memory, such as the result of a functional collective.
_PLAIN_CLASSES = (Tensor, torch.nn.Parameter)


class Copies(list[tuple[Tensor, Tensor]]):
    """Pairs of a destination and its source. Calling it makes the copies."""

    def __call__(self) -> None:
        # This may write to tensors that require a gradient, and to inference tensors.
        with torch.inference_mode():
            for destination, source in self:
                if 0 in destination.stride():
                    # torch refuses to write an element of an expanded tensor more than once.
                    once = tuple(
                        slice(None if stride else 1) for stride in destination.stride()
                    )
                    destination, source = destination[once], source[once]
                destination.copy_(source)


def readable(tensor: Tensor) -> Tensor:
    """The tensor itself if rucx can take it, and otherwise a copy."""
    if _is_plain(tensor):
        return tensor
    return _empty_like(tensor).copy_(_backed(tensor).detach())


def writable(tensor: Tensor, copies: Copies) -> Tensor:
    """The tensor itself if rucx can take it, and otherwise room for its new elements."""
    if _is_plain(tensor):
        return tensor
    copies.append((_backed(tensor), _empty_like(tensor)))
    return copies[-1][1]


def updatable(tensor: Tensor, copies: Copies) -> Tensor:
    """As `writable`, for an operation that also reads it."""
    staged = readable(tensor)
    if staged is not tensor:
        copies.append((tensor, staged))
    return staged


def packed(tensors: Sequence[Tensor], copies: Copies | None = None) -> Tensor:
    """The elements of all the tensors, back to back. With `copies`, they go back too."""
    flat = room_for(tensors, back := Copies())
    Copies((part, tensor) for tensor, part in back)()
    if copies is not None:
        copies += back
    return flat


def room_for(tensors: Sequence[Tensor], copies: Copies) -> Tensor:
    """Room for the new elements of all the tensors, back to back."""
    if not tensors:
        raise ValueError("the list of tensors is empty")
    check_alike(*tensors)
    counts = [tensor.numel() for tensor in tensors]
    flat = torch.empty(sum(counts), dtype=tensors[0].dtype, device=tensors[0].device)
    for tensor, part in zip(tensors, flat.split(counts), strict=True):
        copies.append((_backed(tensor), part.view(tensor.shape)))
    return flat


def apart(source: Tensor, destination: Tensor, offset: int | None) -> Tensor:
    """`source`, or a copy if it overlaps `destination` other than `offset` bytes into it."""
    distance = source.data_ptr() - destination.data_ptr()
    overlaps = -source.nbytes < distance < destination.nbytes
    if overlaps and distance != offset:
        return _backed(source).detach().clone()
    return source


def check_alike(*tensors: Tensor) -> None:
    """Refuses tensors that are not all dense, of one type and on one device."""
    first = tensors[0]
    for tensor in tensors:
        _check_supported(tensor)
        if tensor.dtype != first.dtype or tensor.device != first.device:
            raise ValueError(
                f"the tensors must be of one type and on one device, but one is {first.dtype} on "
                f"{first.device} and another is {tensor.dtype} on {tensor.device}"
            )


def _is_plain(tensor: Tensor) -> bool:
    _check_supported(tensor)
    return (
        type(tensor) in _PLAIN_CLASSES
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )


def _backed(tensor: Tensor) -> Tensor:
    """The tensor, if its memory is still there. torch would crash in a copy of it otherwise."""
    if type(tensor) in _PLAIN_CLASSES and exceeds_storage(tensor):
        raise ValueError("the tensor's storage has been freed or has shrunk")
    return tensor


def _check_supported(tensor: Tensor) -> None:
    if tensor.layout is not torch.strided:
        raise ValueError(f"this operation takes dense tensors, not {tensor.layout}")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(
            f"rucx takes tensors on the CPU or on CUDA, not on {tensor.device}"
        )


def _empty_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
