"""Collectives on CUDA tensors, in stream order."""

from collections.abc import Callable

import torch

from rucx import _native
from rucx.torch._staging import Copies


def issue_in_order(
    stream: torch.cuda.Stream,
    issue: Callable[[int], _native.GroupRequest | None],
    epilogue: Callable[[], None] | None,
) -> tuple[_native.GroupRequest | None, Callable[[], None]]:
    """Issues a collective on the group's `stream`, after the work that is in the current stream.

    `issue` takes the stream's handle. Gives its request, and what to call once that has succeeded.
    """
    current = torch.cuda.current_stream(stream.device)
    stream.wait_stream(current)
    with torch.cuda.device(stream.device):
        request = issue(stream.cuda_stream)
    return request, _on_stream(current, epilogue, after=stream.record_event())


def copy_when_received(
    tensor: torch.Tensor, received: torch.Tensor
) -> Callable[[], None]:
    """What copies a message from the host, after the work that is now in the current stream."""
    current = torch.cuda.current_stream(tensor.device)
    return _on_stream(current, Copies([(tensor, received)]), current.record_event())


def _on_stream(
    stream: torch.cuda.Stream,
    epilogue: Callable[[], None] | None,
    after: torch.cuda.Event,
) -> Callable[[], None]:
    """Any thread may call the result, and any stream may use the outputs afterwards."""

    def run() -> None:
        after.synchronize()
        if epilogue is not None:
            with torch.cuda.stream(stream):
                epilogue()
                stream.record_event().synchronize()

    return run
