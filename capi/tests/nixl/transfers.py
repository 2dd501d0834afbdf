"""Has NIXL write and read the memory of a passive process, and checks every byte.

Its arguments are the kinds of memory: DRAM, VRAM or both. It calls the CUDA driver
itself, so it needs no toolkit.
"""

import ctypes
import itertools
import multiprocessing
import random
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

PIECE, PIECES = 20_000, 64
SIZE = PIECE * PIECES
KINDS = sys.argv[1:]
CASES = list(itertools.product(("WRITE", "READ"), KINDS, KINDS))
PATIENCE_S = 120


class Side:
    """An agent with one buffer of each kind, which it registers twice."""

    def __init__(self, name: str, link: Connection) -> None:
        from nixl_cu12._api import nixl_agent, nixl_agent_config

        self.on_host = ctypes.create_string_buffer(SIZE)
        self.starts = {"DRAM": ctypes.addressof(self.on_host)}
        if "VRAM" in KINDS:
            self.starts["VRAM"] = self.allocate_on_gpu()

        config = nixl_agent_config(enable_prog_thread=name == "target")
        self.agent: Any = nixl_agent(name, config)
        self.regions = [
            self.agent.register_memory([(start, SIZE, 0, "")], kind)
            for kind, start in self.starts.items()
            for _ in range(2)
        ]
        self.link = link
        link.send((self.agent.get_agent_metadata(), self.starts))
        metadata, self.peer_starts = link.recv()
        is_passive = name == "target"
        self.peer = None if is_passive else self.agent.add_remote_agent(metadata)

    def allocate_on_gpu(self) -> int:
        self.driver = ctypes.CDLL("libcuda.so.1")
        context, on_gpu = ctypes.c_void_p(), ctypes.c_uint64()
        self.cuda("cuInit", 0)
        self.cuda("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.cuda("cuCtxSetCurrent", context)
        self.cuda("cuMemAlloc_v2", ctypes.byref(on_gpu), ctypes.c_size_t(SIZE))
        return on_gpu.value

    def cuda(self, function: str, *arguments: Any) -> None:
        if code := getattr(self.driver, function)(*arguments):
            raise RuntimeError(f"{function} gave {code}")

    def store(self, kind: str, data: bytes) -> None:
        if kind == "DRAM":
            self.on_host.raw = data
            return
        start = ctypes.c_uint64(self.starts[kind])
        self.cuda("cuMemcpy", start, data, ctypes.c_size_t(SIZE))

    def load(self, kind: str) -> bytes:
        if kind == "DRAM":
            return self.on_host.raw
        copy, start = ctypes.create_string_buffer(SIZE), self.starts[kind]
        self.cuda("cuMemcpy", copy, ctypes.c_uint64(start), ctypes.c_size_t(SIZE))
        return copy.raw

    def barrier(self) -> None:
        self.link.send(None)
        self.link.recv()

    def transfer(self, operation: str, local: str, remote: str) -> None:
        """Moves the pieces so that their order is reversed."""
        offsets = range(0, SIZE, PIECE)
        ours = [(self.starts[local] + at, PIECE, 0) for at in offsets]
        theirs = [(self.peer_starts[remote] + at, PIECE, 0) for at in offsets[::-1]]
        describe = self.agent.get_xfer_descs
        request = self.agent.initialize_xfer(
            operation, describe(ours, local), describe(theirs, remote), self.peer, b"!"
        )
        state, deadline = self.agent.transfer(request), time.monotonic() + PATIENCE_S
        while state == "PROC" and time.monotonic() < deadline:
            state = self.agent.check_xfer_state(request)
        assert state == "DONE", f"{operation} of {local} and {remote}: {state}"
        request.release()

    def await_notification(self) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not self.agent.get_new_notifs():
            assert time.monotonic() < deadline, "no notification came"
            time.sleep(0.001)

    def close(self) -> None:
        self.barrier()
        if self.peer:
            self.agent.remove_remote_agent(self.peer)
        self.barrier()
        for region in self.regions:
            self.agent.deregister_memory(region)
        self.agent = None


def run(name: str, link: Connection) -> None:
    side, initiates = Side(name, link), name == "initiator"
    for seed, (operation, local, remote) in enumerate(CASES):
        data = random.Random(seed).randbytes(SIZE)
        kind = local if initiates else remote
        is_source = initiates == (operation == "WRITE")
        side.store(kind, data if is_source else bytes(SIZE))
        side.barrier()
        if initiates:
            side.transfer(operation, local, remote)
        else:
            side.await_notification()
        if not is_source:
            pieces = [data[at : at + PIECE] for at in range(0, SIZE, PIECE)]
            is_right = side.load(kind) == b"".join(reversed(pieces))
            assert is_right, f"{operation} of {local} and {remote} gave wrong bytes"
            print(f"{operation} of local {local} and remote {remote}: ok", flush=True)
        side.barrier()
    side.close()


def main() -> None:
    assert CASES, __doc__
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    target = processes.Process(target=run, args=("target", theirs), daemon=True)
    target.start()
    theirs.close()
    run("initiator", ours)
    target.join()
    assert target.exitcode == 0, f"the target ended with {target.exitcode}"


if __name__ == "__main__":
    main()
