"""Clean-up at the interpreter's exit, after the program's own `atexit` hooks, which may use rucx."""

import atexit
from collections.abc import Callable

_functions: list[Callable[[], None]] = []


class _Hook:
    """`atexit` calls all its hooks, and only then releases them. The release runs the clean-up."""

    # `multiprocessing` releases the hooks in a forked child without calling them.
    _was_called = False

    def __call__(self) -> None:
        self._was_called = True

    def __del__(self) -> None:
        while self._was_called and _functions:
            _functions.pop()()


def after_hooks(function: Callable[[], None]) -> Callable[[], None]:
    """Has `function` called after every `atexit` hook. The latest to be registered runs first."""
    _functions.append(function)
    atexit.register(_Hook())
    return function
