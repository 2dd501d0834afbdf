"""Awaiting requests: each event loop watches one descriptor, and sleeps until it is readable."""

import asyncio
import itertools
import weakref
from typing import Any

from rucx._native import Doorbell, Request


class _Reactor:
    """The tasks of one loop that wait for rucx. Only the loop keeps it, until it is closed."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._doorbell = Doorbell()
        self._tokens = itertools.count()
        self._futures: dict[int, asyncio.Future[None]] = {}
        self._is_scheduled = False
        loop.add_reader(self._doorbell.fileno(), self._on_readable)

    def suspend(self, request: Request[Any]) -> asyncio.Future[None] | None:
        token = next(self._tokens)
        if self._doorbell.watch(request, token):
            return None
        future = self._futures[token] = self._loop.create_future()
        # How `Future.__await__` tells the task to wait for it.
        future._asyncio_future_blocking = True
        return future

    def _on_readable(self) -> None:
        if not self._is_scheduled:
            self._poll()

    def _poll(self) -> None:
        is_due = True
        try:
            tokens, is_due = self._doorbell.poll()
            for token in tokens:
                self._wake(token)
        except (KeyboardInterrupt, SystemExit):
            # Tokens may have been lost. A task that is woken in vain only looks again.
            for token in list(self._futures):
                self._wake(token)
            raise
        finally:
            self._is_scheduled = is_due
            if is_due:
                self._loop.call_soon(self._poll)

    def _wake(self, token: int) -> None:
        future = self._futures.pop(token, None)
        if future is not None and not future.done():
            future.set_result(None)


_reactors: weakref.WeakValueDictionary[int, _Reactor] = weakref.WeakValueDictionary()


def suspend(request: Request[Any]) -> asyncio.Future[None] | None:
    """The future on which the running task waits for `request`, or None if that has ended."""
    loop = asyncio.get_running_loop()
    reactor = _reactors.get(id(loop))
    if reactor is None:
        reactor = _reactors[id(loop)] = _Reactor(loop)
    return reactor.suspend(request)
