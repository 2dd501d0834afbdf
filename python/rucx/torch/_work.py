"""The handle of an operation, and its future."""

import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from rucx import _native, errors
from rucx.torch import _callbacks

Explain = Callable[[errors.Error, float], Exception]
"""Turns an error of rucx, and the timeout in seconds, into what torch's users catch."""


class Work(dist.Work):
    """An operation that has been issued. Any thread may wait for it, any number of times."""

    def __init__(
        self,
        request: _native.GroupRequest | None,
        tensors: list[torch.Tensor],
        timeout: float,
        explain: Explain,
        epilogue: Callable[[], None] | None = None,
    ) -> None:
        """`epilogue` brings `tensors` up to date once `request` has succeeded."""
        super().__init__()
        self._request = request
        self._tensors = tensors
        self._timeout = timeout
        self._explain = explain
        self._epilogue = epilogue
        self._lock = threading.Lock()
        self._has_ended = False
        self._error: Exception | None = None
        self._sender: int | None = None
        self._future: Future | None = None
        self._is_recorded: threading.Event | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Waits for the operation, and raises its error.

        The group's timeout fails the group. A `timeout` given here only ends this wait.
        """
        if self._request is not None:
            seconds = timeout.total_seconds() if timeout else 0
            if seconds <= 0:
                self._request.wait(self._timeout)
            elif not self._request.wait(seconds):
                raise dist.DistBackendError(
                    f"Operation timed out! It is still running after {seconds:g} s"
                )
        self._end()
        if self._is_recorded is not None:
            self._is_recorded.wait()
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        """Whether the operation has succeeded or failed."""
        if self._request is not None and not self._request.test():
            return False
        self._end()
        return True

    def is_success(self) -> bool:
        """Whether the operation has not failed so far."""
        return self.exception() is None

    def exception(self) -> Exception | None:
        """The operation's error, if it has failed."""
        return self._error if self.is_completed() else None

    def result(self) -> list[torch.Tensor]:
        """The output tensors, once the operation has ended."""
        self.wait()
        return self._tensors

    def source_rank(self) -> int:
        """The group's rank that sent the message of a receive that has ended."""
        if not self.is_completed() or self._sender is None:
            raise RuntimeError("only a receive that has succeeded has a source rank")
        return self._sender

    _source_rank = source_rank

    def get_future(self) -> "Future":
        """A future of the output tensors. The group's timeout runs from the first call."""
        self.is_completed()
        with self._lock:
            future, is_new = self._future or Future(self), self._future is None
            if not (has_ended := self._has_ended):
                self._future = future
        if has_ended:
            future.complete(self._tensors, self._error)
        elif is_new:
            _callbacks.call_when_ended(self._end, self._request, self._timeout)
        if _is_outermost_backward(sys._getframe().f_back):
            # DDP waits in C++, where Ctrl-C goes unheard and an error loses its class. This runs
            # just before.
            torch.autograd.Variable._execution_engine.queue_callback(self.wait)
        return future

    def end_in_background(self, then: Callable[[], None]) -> None:
        """Runs the epilogue and `then` when the request ends, whether or not anybody waits."""

        def end() -> None:
            self._end()
            then()

        _callbacks.call_when_ended(end, self._request)

    def record_until_ended(self, end_record: Callable[[], None]) -> None:
        """Calls `end_record` on another thread, which marks a profiler's event as asynchronous."""
        self._is_recorded = is_recorded = threading.Event()

        def end() -> None:
            try:
                end_record()
            finally:
                is_recorded.set()

        _callbacks.call_when_ended(end, self._request)

    def _end(self) -> None:
        """Takes the request's outcome. One that is still running times out."""
        with self._lock:
            if self._has_ended:
                return
            try:
                if self._request is not None:
                    self._sender = self._request.finish()
                if self._epilogue is not None:
                    self._epilogue()
            except errors.Error as error:
                self._error = self._explain(error, self._timeout)
            except Exception as error:  # noqa: BLE001 - every wait raises it
                self._error = error
            future, self._future, self._epilogue = self._future, None, None
            self._has_ended = True
        if future is not None:
            future.complete(self._tensors, self._error)


class Receive(Work):
    """A receive. The caller of `dist.recv` has no handle, so Ctrl-C must not leave it posted."""

    def __init__(self, abort: Callable[[], None], *arguments: Any) -> None:
        """`abort` fails the group. The other arguments are those of `Work`."""
        super().__init__(*arguments)
        self._abort = abort

    def wait(self, timeout: timedelta | None = None) -> bool:
        """As `Work.wait`."""
        try:
            return super().wait(timeout)
        except BaseException:
            if self._request is not None and _is_blocking_recv(sys._getframe().f_back):
                self._request.cancel()
                # A message that has begun to arrive cannot be put back.
                if not self.is_completed():
                    self._abort()
            raise


class Future(torch.futures.Future[list[torch.Tensor]]):
    """The future of a `Work`. Unlike torch's, its wait ends on Ctrl-C."""

    def __init__(self, work: Work) -> None:
        super().__init__(devices=list({t.device for t in work._tensors if t.is_cuda}))
        self._work = work

    def wait(self) -> Any:
        """Waits for the operation, and gives its output tensors or raises its error."""
        self._work.wait()
        return super().wait()

    def complete(self, tensors: list[torch.Tensor], error: Exception | None) -> None:
        """Gives the future its outcome, and runs its callbacks."""
        if error is None:
            self.set_result(tensors)
        elif hasattr(self, "_set_exception"):
            self.set_exception(error)
        else:
            failure = _Failure(error)
            self._set_unwrap_func(failure.throw)
            self.set_result(failure)


class _Failure:
    """The value of a failed future, where torch lets Python fail one only for Python's callers.

    C++ finds the tensors in a future's value by pickling it, and crashes if there are none.
    """

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __repr__(self) -> str:
        return repr(self._error)

    def throw(self, *_: object) -> NoReturn:
        raise self._error

    __reduce_ex__ = throw


def _is_blocking_recv(caller: FrameType | None) -> bool:
    """Whether `dist.recv` makes this call. It tells a back end nothing that `irecv` does not."""
    return (
        caller is not None
        and caller.f_globals is vars(dist.distributed_c10d)
        and caller.f_code.co_name == "recv"
    )


def _is_outermost_backward(caller: FrameType | None) -> bool:
    """Whether C++ makes this call, in a backward pass that is not nested in another."""
    autograd = vars(torch.autograd.graph)
    if caller is None or caller.f_globals is not autograd:
        return False
    while caller := caller.f_back:
        if caller.f_globals is autograd:
            return False
    return bool(torch._C._current_graph_task_id() != -1)
