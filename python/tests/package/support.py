"""What the tests of the package share."""

import contextlib
import subprocess
import sys
import textwrap
import time
from typing import NamedTuple

import numpy as np

import rucx

# Long enough for a machine that is heavily loaded.
PATIENCE = 120
# A message of this many bytes waits for its receive.
LARGE = 4 << 20


class Pair(NamedTuple):
    near: rucx.Worker
    far: rucx.Worker
    to_far: rucx.Endpoint
    to_near: rucx.Endpoint


def random_bytes(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.001)


def _command(source, arguments):
    return [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]


def run_script(source, *arguments):
    """The output of a program, which must succeed and print no complaint."""
    ended = subprocess.run(
        _command(source, arguments),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout


@contextlib.contextmanager
def running_script(source, *arguments):
    """A program with piped input and output, which is killed at the end of the block."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(_command(source, arguments), text=True, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()
