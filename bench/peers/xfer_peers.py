"""Times transfers between two local processes with NIXL or Mooncake, tuned by hand, or with rucx.

    blocks  write 512 x 16 KiB, no two adjacent on either side
    rows    read 2,048 random rows of 656 B out of 131,072
    bulk    write 256 MiB

Prints one line of JSON. A batch is timed from freshly drawn indices to its completion. Before and
after the timed run a batch goes into a zeroed destination, all of which is compared.

Mooncake listens on every interface whatever address it is given, so both processes run in a new
network namespace that holds only loopback. That needs root or user namespaces.
"""

import argparse
import json
import os
import statistics
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeAlias

# Only a process with one thread may enter a user namespace.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
from numpy.typing import NDArray
from pair import run_pair

Items: TypeAlias = NDArray[np.uint8]
Indices: TypeAlias = NDArray[np.int64]


class Work(NamedTuple):
    operation: str
    item_bytes: int
    batch: int
    initiator_items: int
    target_items: int


WORK = {
    "blocks": Work("WRITE", 16 << 10, 512, 1024, 1024),
    "rows": Work("READ", 656, 2048, 2048, 131072),
    "bulk": Work("WRITE", 256 << 20, 1, 1, 1),
}


class Memory:
    """One side's items, in NumPy or else in a torch tensor on GPU 0."""

    def __init__(self, items: Items, is_on_gpu: bool) -> None:
        self.count, self.item_bytes = items.shape
        self.nbytes, self.is_on_gpu = items.nbytes, is_on_gpu
        self.array: Any = items
        self.start: int = items.ctypes.data
        if is_on_gpu:
            import torch

            self.array = torch.from_numpy(items).cuda()
            self.start = self.array.data_ptr()

    def read(self) -> Items:
        items: Items = self.array.cpu().numpy() if self.is_on_gpu else self.array
        return items

    def clear(self) -> None:
        self.array[:] = 0
        # It waits for a GPU.
        self.array[0, 0].item()


class Nixl:
    def __init__(self, role: str, items: Memory, args: argparse.Namespace) -> None:
        # Loading UCX's InfiniBand module makes the wheel's libnl-route crash at exit.
        os.environ.update(
            UCX_MODULES="cma", UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="ERROR"
        )
        if args.tcp:
            os.environ.update(
                UCX_TLS="tcp", UCX_TCP_TX_SEG_SIZE="256k", UCX_TCP_RX_SEG_SIZE="256k"
            )
        else:
            # A segment of 64k silently loses data.
            os.environ.update(
                UCX_MM_SEG_SIZE="63k",
                UCX_MM_FIFO_SIZE="1024",
                UCX_MM_ERROR_HANDLING="y",
            )
            os.environ["UCX_TLS"] = "posix,cma" if args.work == "bulk" else "posix"
        self.kind = "VRAM" if args.gpu else "DRAM"
        if args.gpu:
            os.environ["UCX_MODULES"] += ",cuda"
            os.environ["UCX_TLS"] += ",cuda_copy" if args.tcp else ",cuda"
        from nixl_cu12._api import nixl_agent, nixl_agent_config

        # The initiator polls for itself; a progress thread there only takes a core away.
        config = nixl_agent_config(enable_prog_thread=role == "target")
        self.agent: Any = nixl_agent(role, config)
        self.items, self.args = items, args
        self.peer: str | None = None
        self.lists: list[Any] = []
        region = (items.start, items.nbytes, 0, "")
        self.region = self.agent.register_memory([region], self.kind)

    def address(self) -> Any:
        return self.agent.get_agent_metadata()

    def connect(self, address: Any, base: int) -> None:
        self.peer, self.base = self.agent.add_remote_agent(address), base
        if self.args.prepared:
            ours = self.describe(self.items.start, np.arange(self.items.count))
            theirs = self.describe(base, np.arange(WORK[self.args.work].target_items))
            prepare = self.agent.prep_xfer_dlist
            self.lists = [prepare("", ours), prepare(self.peer, theirs)]

    def describe(self, base: int, indices: Indices) -> Any:
        size = self.items.item_bytes
        table = np.zeros((len(indices), 3), np.uint64)
        table[:, 0], table[:, 1] = base + indices * size, size
        return self.agent.get_xfer_descs(table, self.kind)

    def move(self, operation: str, local: Indices, remote: Indices) -> None:
        if self.lists:
            ours, theirs = self.lists
            request = self.agent.make_prepped_xfer(
                operation, ours, local.astype(np.int32), theirs, remote.astype(np.int32)
            )
        else:
            ours = self.describe(self.items.start, local)
            theirs = self.describe(self.base, remote)
            request = self.agent.initialize_xfer(operation, ours, theirs, self.peer)
        state = self.agent.transfer(request)
        while state == "PROC":
            state = self.agent.check_xfer_state(request)
        request.release()
        if state != "DONE":
            raise RuntimeError(f"NIXL's transfer ended in {state}")

    def close(self) -> None:
        while self.lists:
            self.lists.pop().release()
        if self.peer:
            self.agent.remove_remote_agent(self.peer)
        self.agent.deregister_memory(self.region)
        self.agent = None


class Mooncake:
    def __init__(self, items: Memory) -> None:
        os.environ.update(
            MC_FORCE_TCP="1",
            MC_TCP_BIND_ADDRESS="127.0.0.1",
            MC_LOG_LEVEL="ERROR",
            MC_TCP_LANES_PER_PEER="16",
            MC_TCP_SLICE_SIZE=str(1 << 20),
            MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER="65535",
        )
        from mooncake.engine import TransferEngine

        self.engine: Any = TransferEngine()
        self.items = items
        self.check(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        self.check(self.engine.register_memory(items.start, items.nbytes))

    @staticmethod
    def check(code: int) -> None:
        if code:
            raise RuntimeError(f"Mooncake returned {code}")

    def address(self) -> Any:
        return f"127.0.0.1:{self.engine.get_rpc_port()}"

    def connect(self, address: Any, base: int) -> None:
        self.peer, self.base = address, base

    def move(self, operation: str, local: Indices, remote: Indices) -> None:
        size = self.items.item_bytes
        call = getattr(self.engine, f"batch_transfer_sync_{operation.lower()}")
        ours, theirs = self.items.start + local * size, self.base + remote * size
        self.check(call(self.peer, ours.tolist(), theirs.tolist(), [size] * len(local)))

    def close(self) -> None:
        self.check(self.engine.unregister_memory(self.items.start))
        self.engine = None


class Rucx:
    def __init__(self, items: Memory, args: argparse.Namespace) -> None:
        import rucx

        self.engine = rucx.Engine("127.0.0.1:0", protocols="tcp" if args.tcp else "shm")
        self.memory = self.engine.register(items.array, "items")
        self.size = items.item_bytes

    def address(self) -> Any:
        return self.engine.name

    def connect(self, address: Any, base: int) -> None:
        self.engine.connect(address).wait()
        self.remote = self.engine.find_memory(address, "items").wait()

    def move(self, operation: str, local: Indices, remote: Indices) -> None:
        start = self.engine.read if operation == "READ" else self.engine.write
        size = self.size
        start(self.memory, local * size, self.remote, remote * size, size).wait()

    def close(self) -> None:
        self.engine.close()


def open_engine(
    role: str, items: Memory, args: argparse.Namespace
) -> Nixl | Mooncake | Rucx:
    if args.peer == "rucx":
        return Rucx(items, args)
    return Nixl(role, items, args) if args.peer == "nixl" else Mooncake(items)


def contents(count: int, size: int, is_source: bool) -> Items:
    """A side's memory at the start. Either process can work out the source's for itself."""
    if not is_source:
        return np.zeros((count, size), np.uint8)
    words = np.random.PCG64(1).random_raw(count * size // 8)
    return words.view(np.uint8).reshape(count, size)


def draw(name: str, rng: np.random.Generator) -> tuple[Indices, Indices]:
    """The items of one batch: the initiator's, and the target's."""
    work = WORK[name]
    if name == "rows":
        rows = rng.choice(work.target_items, work.batch, replace=False)
        return np.arange(work.batch), rows
    return 2 * rng.permutation(work.batch), 2 * rng.permutation(work.batch)


def matches(
    destination: Items, to: Indices, source_items: int, origins: Indices
) -> bool:
    expected = np.zeros_like(destination)
    expected[to] = contents(source_items, destination.shape[1], True)[origins]
    return np.array_equal(destination, expected)


def target(args: argparse.Namespace, pipe: Connection) -> None:
    work = WORK[args.work]
    is_source = work.operation == "READ"
    items = Memory(contents(work.target_items, work.item_bytes, is_source), args.gpu)
    engine = open_engine("target", items, args)
    pipe.send((engine.address(), items.start))
    for message in iter(pipe.recv, "stop"):
        if message == "zero":
            items.clear()
            pipe.send(True)
        else:
            pipe.send(
                matches(items.read(), message[1], work.initiator_items, message[0])
            )
    engine.close()


def initiator(args: argparse.Namespace, pipe: Connection) -> None:
    work = WORK[args.work]
    is_write = work.operation == "WRITE"
    items = Memory(contents(work.initiator_items, work.item_bytes, is_write), args.gpu)
    engine = open_engine("initiator", items, args)
    engine.connect(*pipe.recv())
    rng = np.random.default_rng(2)

    def ask(message: object) -> bool:
        pipe.send(message)
        return bool(pipe.recv())

    def verify() -> None:
        local, remote = draw(args.work, rng)
        if is_write:
            ask("zero")
        else:
            items.clear()
        engine.move(work.operation, local, remote)
        if not (
            ask((local, remote))
            if is_write
            else matches(items.read(), local, work.target_items, remote)
        ):
            raise RuntimeError("the destination differs from the source")

    verify()
    times: list[float] = []
    end = time.monotonic() + args.seconds
    while len(times) < 5 or time.monotonic() < end:
        batch, start = draw(args.work, rng), time.perf_counter()
        engine.move(work.operation, *batch)
        times.append(time.perf_counter() - start)
    verify()
    engine.close()
    pipe.send("stop")
    median_us = round(statistics.median(times) * 1e6, 1)
    print(json.dumps({"median_us": median_us, "iterations": len(times)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("peer", choices=["nixl", "mooncake", "rucx"])
    parser.add_argument("work", choices=WORK)
    parser.add_argument(
        "--tcp", action="store_true", help="use TCP, which is all that Mooncake has"
    )
    parser.add_argument(
        "--prepared", action="store_true", help="nixl: index into prepared lists"
    )
    parser.add_argument(
        "--gpu", action="store_true", help="nixl, rucx: the memory is on GPU 0"
    )
    parser.add_argument("--seconds", type=float, default=1.5, help="how long to time")
    parser.add_argument(
        "--cpus", type=int, nargs="+", help="the CPUs that both sides share"
    )
    args = parser.parse_args()
    run_pair(initiator, target, args)


if __name__ == "__main__":
    main()
