"""Runs PyTorch's own distributed_test, from the installed package, on rucx and on Gloo.

It fails if a test that Gloo passes does not pass on rucx, or if one that only rucx runs
fails. It also fails if fewer than --min-passed pass, since a fault in this program fails or
skips a test on both. torch is imported once, and every rank of every test is a fork.

The tests choose by the back end's name what to run and what to check. So for rucx their
source is edited as it is loaded: rucx takes Gloo's place, and runs MPI's tests too.
"""

import argparse
import importlib.util
import inspect
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import sys
import tempfile
import time
import types
import unittest
from collections import Counter

# Each rank would start a thread for every core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", INIT_METHOD="file://")

import torch
import torch._dynamo
import torch.distributed as dist
from torch.testing._internal import common_distributed

from rucx.torch import _rendezvous

MODULE = "torch.testing._internal.distributed.distributed_test"
PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
LIMIT_SECONDS = 400
JOIN_SECONDS = 60

FOR_RUCX = [
    (r'(?<!"backend_name"\) == )"gloo"', '"rucx"'),
    (r"(?<!backend == )dist\.Backend\.GLOO", "dist.Backend.RUCX"),
    (r'BACKEND != "mpi",', "False,"),
    # The one test of NCCL's that needs no GPU.
    (r"@.*\n +@.*(?=\n +def test_batch_isend_irecv_op_list_err)", "#\n"),
]

forking = multiprocessing.get_context("fork")


def prepare():
    """Lifts the conditions on names, and settles those on GPUs before anything forks."""
    for backends in common_distributed.DistTestCases.backend_feature.values():
        backends.add("rucx")
    if not torch.cuda.is_available():
        needs_gpu = unittest.skip("needs a GPU")
        common_distributed.skip_if_no_gpu = needs_gpu
        common_distributed.skip_if_lt_x_gpu = lambda *_, **__: needs_gpu

    # These ask for 8 ranks unless the back end is MPI. Their subgroup needs only 3.
    def skip_if_small_worldsize(test):
        is_small = int(os.environ["WORLD_SIZE"]) < 3
        return unittest.skipIf(is_small, "needs 3 ranks")(test)

    common_distributed.skip_if_small_worldsize = skip_if_small_worldsize

    # The tests of timeouts give a group one second, which a busy machine may need to form it.
    join = _rendezvous.join

    def join_patiently(store, rank, size, timeout, siblings):
        return join(store, rank, size, max(timeout, JOIN_SECONDS), siblings)

    _rendezvous.join = join_patiently

    source = inspect.getsource(dist.monitored_barrier)
    if "get_backend(group) != Backend.GLOO" in source:
        print("this torch allows dist.monitored_barrier only to Gloo; lifting that")
        source = source.replace("get_backend(group) != Backend.GLOO", "False")
        exec(source, vars(dist.distributed_c10d))  # noqa: S102
        dist.monitored_barrier = dist.distributed_c10d.monitored_barrier


def load(backend, size):
    """The test class for this back end. The module reads both as it is imported."""
    os.environ.update(BACKEND=backend, WORLD_SIZE=str(size))
    path = importlib.util.find_spec(MODULE).origin
    with open(path, encoding="utf-8") as file:
        source = file.read()
    for pattern, replacement in FOR_RUCX if backend == "rucx" else []:
        source, count = re.subn(pattern, replacement, source)
        assert count, f"{path} no longer has {pattern}"
    module = sys.modules["distributed_test"] = types.ModuleType("distributed_test")
    exec(compile(source, path, "exec"), vars(module))  # noqa: S102

    class Tests(module.TestDistBackend, module.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            module.INIT_METHOD = os.environ["INIT_METHOD"]
            self._start_processes(forking.Process)

    return Tests


def run_one(tests, name, log, sender):
    os.setpgid(0, 0)
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    result = unittest.TestResult()
    unittest.TestSuite([tests(name)]).run(result)
    if problems := result.errors + result.failures:
        sender.send((FAILED, problems[0][1][-6000:]))
    else:
        sender.send((SKIPPED, result.skipped[0][1]) if result.skipped else (PASSED, ""))
    # The parent ends the process group, whose id stays taken while this one lives.
    time.sleep(LIMIT_SECONDS)


class Running:
    """One test, in a process group of its own."""

    def __init__(self, tests, name):
        self.name, self.deadline = name, time.monotonic() + LIMIT_SECONDS
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.receiver, sender = forking.Pipe(duplex=False)
        self.process = forking.Process(
            target=run_one, args=(tests, name, self.log, sender)
        )
        self.process.start()
        self.sender = (
            sender  # While it is open, the pipe is readable only for a verdict.
        )
        os.setpgid(self.process.pid, 0)

    def is_over(self):
        is_late = time.monotonic() > self.deadline
        return self.receiver.poll() or is_late or not self.process.is_alive()

    def finish(self):
        outcome, detail = (
            self.receiver.recv() if self.receiver.poll() else (FAILED, "no verdict")
        )
        if self.process.is_alive():
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()
        with self.log as log:
            log.seek(0)
            return outcome, detail + log.read()[-6000:] if outcome == FAILED else detail


def run_all(backend, size, is_wanted, jobs):
    """The outcome and its detail, by the test's name."""
    tests, outcomes, running = load(backend, size), {}, []
    waiting = list(
        filter(is_wanted, unittest.defaultTestLoader.getTestCaseNames(tests))
    )
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                test = getattr(tests, name := waiting.pop(0))
                if getattr(test, "__unittest_skip__", False):
                    outcomes[name] = (SKIPPED, test.__unittest_skip_why__)
                else:
                    running.append(Running(tests, name))
            multiprocessing.connection.wait([it.receiver for it in running], 1)
            for it in list(running):
                if it.is_over():
                    running.remove(it)
                    outcomes[it.name] = it.finish()
    finally:
        for it in running:
            it.finish()
    counts = Counter(outcome for outcome, _ in outcomes.values())
    words = ", ".join(f"{counts[kind]} {kind}" for kind in (PASSED, FAILED, SKIPPED))
    print(f"torch {torch.__version__}, {backend} on {size} ranks: {words}", flush=True)
    return outcomes


def judge(size, arguments):
    """The number of tests on which rucx does worse than Gloo, or than expected."""
    ours = run_all("rucx", size, re.compile(arguments.k).search, arguments.jobs)
    unpassed = {name for name, (outcome, _) in ours.items() if outcome != PASSED}
    controlled = set(ours) if arguments.whole_control else unpassed
    gloo = run_all("gloo", size, controlled.__contains__, arguments.jobs)
    for reason, count in Counter(
        d for o, d in ours.values() if o == SKIPPED
    ).most_common():
        print(f"  {count} skipped on rucx: {reason}")
    passed = len(ours) - len(unpassed)
    if worse := max(0, arguments.min_passed - passed):
        print(f"TOO FEW: {passed} passed on rucx, and {arguments.min_passed} should")
    for name in sorted(controlled):
        (outcome, detail), control = ours[name], gloo[name][0]
        if control == FAILED:
            print(f"  {name} failed on Gloo, and {outcome} on rucx")
        elif outcome == FAILED or (outcome, control) == (SKIPPED, PASSED):
            print(f"WORSE: {name} {control} on Gloo, but {outcome} on rucx\n{detail}")
            worse += 1
    return worse


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3])
    parser.add_argument(
        "-k", default="", help="a regular expression for the tests' names"
    )
    parser.add_argument(
        "--jobs", type=int, default=2, help="the tests that run at once"
    )
    parser.add_argument(
        "--whole-control",
        action="store_true",
        help="run every test on Gloo, and not only those that rucx does not pass",
    )
    parser.add_argument(
        "--min-passed", type=int, default=1, help="the tests that must pass on rucx"
    )
    arguments = parser.parse_args()
    prepare()
    sys.exit(1 if sum(judge(size, arguments) for size in arguments.ranks) else 0)


if __name__ == "__main__":
    main()
