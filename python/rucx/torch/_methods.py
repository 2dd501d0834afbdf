"""What the collectives' methods have in common: torch's short forms, and its profiler."""

import functools
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
from torch.autograd import _profiler_enabled

from rucx.torch._work import Work

Method = Callable[..., Work]

_OPTION_OF = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}


def collective(
    title: str, options: type, *depths: int, short: str = ""
) -> Callable[..., Method]:
    """Decorates a method that takes tensors in lists nested to `depths`, and then `options`.

    As in torch's own groups, callers may leave out the outermost lists and the options, and pass the
    arguments named in `short` and a timeout instead. The profiler shows the last tensors as inputs.
    """

    def decorate(method: Method) -> Method:
        arity = method.__code__.co_argcount - 2

        @functools.wraps(method)
        def call(self: Any, *arguments: Any, **named: Any) -> Work:
            if named or not arguments or type(arguments[-1]) is not options:
                tensors = map(_nested, arguments, depths)
                rest = dict(
                    zip([*short.split(), "timeout"], arguments[arity:], strict=False)
                )
                opts = _options(options, rest | named)
                arguments = (*tensors, *arguments[len(depths) : arity], opts)
            if not _profiler_enabled():
                return method(self, *arguments)
            inputs = arguments[len(depths) - 1] if depths else []
            work = recorded(title, inputs, lambda: method(self, *arguments))
            if not getattr(arguments[-1], "asyncOp", True):
                work.wait()
            return work

        return call

    return decorate


def recorded(title: str, inputs: Any, issue: Callable[[], Work]) -> Work:
    """Calls `issue`. The profiler, if it is on, gets an event that lasts as long as the operation."""
    if not _profiler_enabled():
        return issue()
    record = torch.autograd._record_function_with_args_enter(
        f"rucx:{title}", *_leaves(inputs)
    )
    # Only a future's callback carries the profiler's state to another thread.
    ended: torch.futures.Future[None] = torch.futures.Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut(record, ended)
    try:
        work = issue()
    except BaseException:
        ended.set_result(None)
        raise
    work.record_until_ended(lambda: ended.set_result(None))
    return work


def _options(options: type, given: dict[str, Any]) -> Any:
    opts = options()
    for name, value in given.items():
        if isinstance(value, options):
            return value
        if name not in _OPTION_OF and name != "opts":
            raise TypeError(
                f"unexpected argument {name!r}; pass the tensors by position"
            )
        if name == "timeout" and not isinstance(value, timedelta | None):
            raise TypeError(
                f"expected {options.__name__} or a timedelta, not {value!r}"
            )
        if value is not None:
            setattr(opts, _OPTION_OF[name], value)
    return opts


def _nested(tensors: Any, depth: int) -> Any:
    """`tensors`, in one more list if the outermost was left out."""
    inner, found = tensors, 0
    while isinstance(inner, list | tuple):
        inner, found = inner[0] if inner else None, found + 1
    return [tensors] if found < depth and inner is not None else tensors


def _leaves(tensors: Any) -> Iterator[torch.Tensor]:
    if isinstance(tensors, torch.Tensor):
        yield tensors
    else:
        for part in tensors:
            yield from _leaves(part)
