"""Runs a function on several ranks, which are forks of one process that has torch."""

import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import rucx.torch  # noqa: F401

PATIENCE = timedelta(seconds=180)

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "pytest",
        "rucx.torch",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.pipelining",
        "torch.distributed.tensor.parallel",
    ]
)
_folder = None


def run(size, function, *arguments, transport=None, killed=(), joins=True):
    """Calls `function(rank, size, *arguments)` on each rank, in a group of rucx's."""
    with tempfile.TemporaryDirectory() as folder:
        shared = (size, folder, transport, joins, function, arguments)
        processes = [
            _context.Process(target=_main, args=(rank, *shared)) for rank in range(size)
        ]
        for process in processes:
            process.start()
        expected = [-signal.SIGKILL if rank in killed else 0 for rank in range(size)]
        deadline = time.monotonic() + 2 * PATIENCE.total_seconds()
        try:
            while running := [p.sentinel for p in processes if p.exitcode is None]:
                multiprocessing.connection.wait(running, 1)
                codes = zip((p.exitcode for p in processes), expected, strict=True)
                if any(code not in (None, wanted) for code, wanted in codes):
                    break
                assert time.monotonic() < deadline, "the ranks hang"
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.join()
        errors = "".join(p.read_text() for p in sorted(Path(folder).glob("error-*")))
        assert codes == expected, errors


def _main(rank, size, folder, transport, joins, function, arguments):
    global _folder
    _folder = Path(folder)
    faulthandler.enable()
    faulthandler.dump_traceback_later(PATIENCE.total_seconds() + 10)
    torch.set_num_threads(1)
    if transport:
        os.environ["RUCX_TLS"] = transport
    try:
        if joins:
            join(rank, size)
        function(rank, size, *arguments)
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException:  # noqa: BLE001 - the parent reports it
        (_folder / f"error-{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


def store():
    """The store of this run. Every call gives the same keys."""
    return dist.FileStore(str(_folder / "store"), -1)


def join(rank, size, backend="rucx", timeout=PATIENCE):
    dist.init_process_group(
        backend, store=store(), rank=rank, world_size=size, timeout=timeout
    )


def announce(event):
    """Tells the other ranks that `event` has happened, with no help from the group."""
    (_folder / event).touch()


def wait_for(event):
    wait_until((_folder / event).exists)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE.total_seconds()
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
