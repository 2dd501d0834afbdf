"""The threads that complete futures, and so run their callbacks."""

import os
import threading
import traceback
from collections.abc import Callable

from rucx import _native


class _Threads:
    """A pool with a spare thread at all times, since a callback may wait for another future."""

    def __init__(self) -> None:
        self._queue = _native.CompletionQueue()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._idle = 0
        self._is_stopped = False

    def add(
        self,
        callback: Callable[[], None],
        request: _native.GroupRequest | None,
        timeout: float | None,
    ) -> None:
        self._queue.add(callback, request, timeout)
        self._count_idle(0)

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
        self._queue.close()
        for thread in self._threads:
            thread.join()

    def _count_idle(self, change: int) -> None:
        with self._lock:
            self._idle += change
            if self._idle == 0 and not self._is_stopped:
                thread = threading.Thread(
                    target=self._run, name="rucx-callbacks", daemon=True
                )
                thread.start()
                self._threads.append(thread)
                self._idle = 1

    def _run(self) -> None:
        while callback := self._queue.take():
            self._count_idle(-1)
            try:
                callback()
            except Exception:  # noqa: BLE001 - the other futures still need this thread
                traceback.print_exc()
            # It refers to tensors, which must not live until the next operation ends.
            del callback
            self._count_idle(+1)


def call_when_ended(
    callback: Callable[[], None],
    request: _native.GroupRequest | None,
    timeout: float | None = None,
) -> None:
    """Calls `callback` on another thread, once `request` has ended or `timeout` has passed."""
    _threads.add(callback, request, timeout)


def stop() -> None:
    """Ends the threads. One that is inside torch when the interpreter exits aborts the process."""
    _threads.stop()


def _start_anew() -> None:
    global _threads
    _threads = _Threads()


_threads = _Threads()
os.register_at_fork(after_in_child=_start_anew)
