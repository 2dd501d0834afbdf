"""Times torch.distributed on rucx and on Gloo, which take turns in one pair of processes.

Prints one line of JSON, with each back end's median in microseconds for each test. Each
rank has one core and one thread for arithmetic.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

import rucx.torch  # noqa: F401

BACKENDS = ("rucx", "gloo")
SIZES = {"all_reduce_8": 8, "all_reduce_1M": 1 << 20, "all_reduce_25M": 25 << 20}
TURNS = 9
WIDTH, LAYERS, BATCH = 1000, 7, 32

Step = Callable[[], object]


def all_reduce(group: dist.ProcessGroup, size: int) -> Step:
    data = torch.zeros(size // 4)
    return lambda: dist.all_reduce(data, group=group)


def ddp_step(group: dist.ProcessGroup) -> Step:
    """Forward, backward and SGD on 7 million parameters."""
    layers = [m for _ in range(LAYERS) for m in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*layers), process_group=group
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    inputs = torch.randn(BATCH, WIDTH)

    def step() -> None:
        optimizer.zero_grad()
        (model(inputs) - 1).square().mean().backward()
        optimizer.step()

    return step


def seconds_each(step: Step, count: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        step()
    return (time.perf_counter() - start) / count


def take_turns(steps: dict[str, Step], seconds: float) -> dict[str, float]:
    """Each back end's median over turns of about `seconds`."""
    counts = {}
    for backend, step in steps.items():
        # DDP rebuilds its buckets in the second step.
        seconds_each(step, 3)
        count = torch.tensor(max(2, int(seconds / seconds_each(step, 3))))
        dist.broadcast(count, src=0)
        counts[backend] = int(count)
    turns = [
        {
            backend: seconds_each(step, counts[backend])
            for backend, step in steps.items()
        }
        for _ in range(TURNS)
    ]
    return {b: 1e6 * statistics.median(turn[b] for turn in turns) for b in steps}


def run_rank(rank: int, store: str, arguments: argparse.Namespace) -> None:
    os.sched_setaffinity(0, [arguments.cpus[rank]])
    torch.set_num_threads(1)
    dist.init_process_group("rucx", f"file://{store}", rank=rank, world_size=2)
    groups = {backend: dist.new_group(backend=backend) for backend in BACKENDS}
    tests = {
        name: {backend: all_reduce(group, size) for backend, group in groups.items()}
        for name, size in SIZES.items()
    }
    tests["ddp_step"] = {backend: ddp_step(group) for backend, group in groups.items()}
    times = {
        name: take_turns(steps, arguments.seconds) for name, steps in tests.items()
    }
    if rank == 0:
        print(json.dumps({b: {t: times[t][b] for t in times} for b in BACKENDS}))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "transport", choices=["shm", "tcp"], help="rucx's; Gloo has TCP"
    )
    parser.add_argument("--seconds", type=float, default=0.1, help="of each turn")
    parser.add_argument("--cpus", type=int, nargs=2, default=[0, 1])
    arguments = parser.parse_args()
    os.environ.update(RUCX_TLS=f"{arguments.transport},self", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        store = os.path.join(folder, "store")
        if (child := os.fork()) == 0:
            run_rank(1, store, arguments)
            os._exit(0)
        run_rank(0, store, arguments)
        status = os.waitpid(child, 0)[1]
    sys.exit(os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    main()
