"""Dead and late ranks, aborts, Ctrl-C, forks and restarts."""

import itertools
import os
import signal
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

SHORT = timedelta(milliseconds=200)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def dead_rank(rank, size):
    pair = dist.new_group([1, 2])
    if rank == 2:
        ranks.wait_for("issued 0")
        ranks.wait_for("issued 1")
        die()
    receive = dist.irecv(torch.empty(1), 2)
    work = dist.all_reduce(torch.ones(1), async_op=True)
    chained = work.get_future().then(lambda future: future.value())
    ranks.announce(f"issued {rank}")
    for wait in (work.get_future().wait, work.wait, receive.wait, dist.barrier):
        with pytest.raises(dist.DistBackendError, match="rank 2 has died"):
            wait()
    with pytest.raises(RuntimeError, match="rank 2 has died"):
        chained.wait()
    assert work.is_completed() and not work.is_success()
    if rank == 1:
        with pytest.raises(dist.DistBackendError, match="rank 1 is global rank 2"):
            dist.barrier(pair)


@pytest.mark.parametrize("transport", [None, "tcp"])
def test_a_dead_rank_is_named(transport):
    ranks.run(3, dead_rank, killed=[2], transport=transport)


def bare_hook(_state, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future()


def dead_rank_in_ddp(rank, size, hook):
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    if hook:
        model.register_comm_hook(None, hook)
    loss = model(torch.ones(2)).sum()
    if rank == 1:
        ranks.wait_for("forward")
        die()
    ranks.announce("forward")
    # torch passes on only the text of an error in a hook's future.
    with pytest.raises(RuntimeError if hook else dist.DistBackendError, match="rank 1"):
        loss.backward()


@pytest.mark.parametrize("hook", [None, default_hooks.allreduce_hook, bare_hook])
def test_a_dead_rank_fails_the_backward_pass(hook):
    ranks.run(2, dead_rank_in_ddp, hook, killed=[1])


def late_rank(rank, size):
    groups = [dist.new_group() for _ in range(4)]
    if rank == 1:
        ranks.wait_for("timed out")
        with pytest.raises(dist.DistBackendError, match="waiting for rank 1"):
            for _ in range(2):
                dist.all_reduce(torch.ones(1), group=groups[0])
        return dist.barrier()
    for group in groups:
        group.set_timeout(SHORT)
    one, late = torch.ones(1), "timed out waiting for rank 1 .the timeout is 0.2 s"
    with pytest.raises(dist.DistBackendError, match=late):
        dist.all_reduce(one, group=groups[0])
    with pytest.raises(dist.DistBackendError, match=late):
        dist.recv(one, 1, groups[1])
    future = dist.all_reduce(one, group=groups[2], async_op=True).get_future()
    ranks.wait_until(future.done)
    with pytest.raises(dist.DistBackendError, match=late):
        future.wait()
    with pytest.raises(dist.DistBackendError, match="Rank 1 failed to pass"):
        groups[3].monitored_barrier(SHORT)
    ranks.announce("timed out")
    dist.barrier()


def test_a_timeout_names_the_late_rank_and_fails_only_its_group():
    ranks.run(2, late_rank)


def missing_rank(rank, size, claimed):
    with pytest.raises(dist.DistBackendError, match=f"rank {1 - claimed}"):
        ranks.join(claimed, 2, timeout=timedelta(seconds=2))


@pytest.mark.parametrize("claimed", [0, 1])
def test_a_rank_that_never_joins_is_named(claimed):
    ranks.run(1, missing_rank, claimed, joins=False)


def disagreement(rank, size):
    with pytest.raises(dist.DistBackendError, match="the ranks disagree"):
        dist.all_reduce(torch.ones(1 + rank))


def test_ranks_that_disagree_are_told():
    ranks.run(2, disagreement)


def abort(rank, size):
    if rank == 0:
        threading.Timer(0.2, dist.group.WORLD.abort).start()
    with pytest.raises(dist.DistBackendError, match="rank 0 aborted"):
        dist.recv(torch.empty(1), 1 - rank)
    dist.distributed_c10d._abort_process_group()
    ranks.join(rank, size)
    dist.all_reduce(one := torch.ones(1))
    assert one == size


def test_an_abort_ends_every_wait_and_a_new_group_works():
    ranks.run(2, abort)


def press_ctrl_c_during(wait):
    def handle(_number, frame):
        # A signal that comes before the wait has begun proves nothing.
        is_wait = frame.f_code.co_name in ("wait", "join", "_fetch_id")
        if is_wait and frame.f_globals["__name__"].startswith("rucx."):
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.3, 0.3)
    with pytest.raises(KeyboardInterrupt):
        wait()


def ctrl_c(rank, size):
    data, group = torch.ones(1), dist.new_group()
    model = DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group)
    loss = model(torch.ones(2)).sum()
    if rank == 1:
        ranks.announce("forward")
        ranks.wait_for("interrupted")
        dist.all_reduce(data)
        with pytest.raises(dist.DistBackendError, match="rank 0 aborted"):
            dist.recv(data, 0)
        return
    # The root of DDP's broadcasts runs ahead, and its abort would fail them on rank 1.
    ranks.wait_for("forward")
    press_ctrl_c_during(loss.backward)
    group.abort()
    work = dist.all_reduce(data, async_op=True)
    press_ctrl_c_during(work.wait)
    press_ctrl_c_during(work.get_future().wait)
    ranks.announce("interrupted")
    assert work.wait() and data == 2
    press_ctrl_c_during(lambda: dist.all_reduce(data))
    if not hasattr(dist.AllreduceOptions, "asyncOp"):
        dist.group.WORLD.abort()


def test_ctrl_c_ends_every_wait_and_aborts_a_blocking_collective():
    ranks.run(2, ctrl_c)


def ctrl_c_in_recv(rank, size):
    if rank == 1:
        ranks.wait_for("interrupted")
        for number in (1.0, 2.0):
            dist.send(torch.tensor([number]), 0)
        return dist.barrier()
    abandoned, data = torch.zeros(1), torch.zeros(1)
    press_ctrl_c_during(lambda: dist.recv(abandoned, 1))
    work = dist.irecv(data, 1)
    press_ctrl_c_during(work.wait)
    ranks.announce("interrupted")
    assert work.wait() and (abandoned, data) == (0, 1)
    assert dist.recv(data) == 1 and (abandoned, data) == (0, 2)
    dist.barrier()


def test_ctrl_c_cancels_recv_and_leaves_irecv_running():
    ranks.run(2, ctrl_c_in_recv)


def early_ctrl_c(rank, size, name):
    if rank == 1:
        ranks.wait_for("interrupted")
        with pytest.raises(dist.DistBackendError, match="rank 0 aborted"):
            dist.recv(torch.empty(1), 0)
        return ranks.announce("told")

    def start_timer(_frame, event, function):
        if event == "c_call" and function.__qualname__ == f"Communicator.{name}":
            sys.setprofile(None)
            signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)

    def handle(_number, frame):
        if frame.f_code is not start_timer.__code__:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, handle)
    sys.setprofile(start_timer)
    with pytest.raises(KeyboardInterrupt):
        dist.barrier() if name == "barrier" else dist.all_reduce(torch.ones(1))
    ranks.announce("interrupted")
    ranks.wait_for("told")


@pytest.mark.skipif(
    not hasattr(dist.AllreduceOptions, "asyncOp"),
    reason="this torch does not say which calls block",
)
@pytest.mark.parametrize("name", ["collective", "barrier"])
def test_ctrl_c_at_the_start_of_a_blocking_collective_aborts_it(name):
    ranks.run(2, early_ctrl_c, name)


def resized_storage(rank, size):
    calls = [
        dist.isend,
        dist.irecv,
        dist.broadcast,
        lambda view, _: dist.all_reduce(view),
        lambda view, _: dist.all_gather([view] * size, torch.ones(view.shape)),
    ]
    for left in (0, 80):
        whole = torch.ones(1 << 16)
        fitting, views = whole[:20], [whole[16:], whole[16::2]]
        whole.untyped_storage().resize_(left)
        for view, call in itertools.product(views, calls):
            with pytest.raises(ValueError, match="freed or has shrunk"):
                call(view, 1 - rank)
    dist.all_reduce(fitting)
    assert (fitting == size).all()


def test_a_view_of_freed_or_shrunk_storage_is_refused():
    ranks.run(2, resized_storage)


def ctrl_c_while_joining(rank, size, claimed):
    press_ctrl_c_during(lambda: ranks.join(claimed, 2))


@pytest.mark.parametrize("claimed", [0, 1])
def test_ctrl_c_ends_the_wait_for_the_other_ranks(claimed):
    ranks.run(1, ctrl_c_while_joining, claimed, joins=False)


def restart(rank, size):
    if rank == 1:
        # The first attempts leave their tickets and their ids in the store.
        with pytest.raises(dist.DistBackendError):
            ranks.join(1, size, timeout=SHORT)
        ranks.announce("rank 1 gave up")
        ranks.wait_for("rank 0 gave up")
    else:
        ranks.wait_for("rank 1 gave up")
        with pytest.raises(dist.DistBackendError):
            ranks.join(0, size, timeout=SHORT)
        ranks.announce("rank 0 gave up")
    for _ in range(10):
        # A failed attempt uses up a name for the default group.
        dist.distributed_c10d._world.group_count = 0
        ranks.join(rank, size)
        dist.all_reduce(one := torch.ones(1))
        assert one == size
        dist.destroy_process_group()


def test_a_store_with_the_keys_of_earlier_groups_is_used_again():
    ranks.run(2, restart, joins=False)


def collate_in_a_loader(samples):
    with pytest.raises(dist.DistBackendError, match="made before the fork"):
        dist.barrier()
    return torch.tensor(samples)


def data_loaders(rank, size):
    pending = dist.irecv(message := torch.empty(1), 1 - rank).get_future()
    loader = DataLoader(
        range(8),
        batch_size=2,
        num_workers=1,
        collate_fn=collate_in_a_loader,
        multiprocessing_context="fork",
    )
    for _ in range(2):
        for step, batch in enumerate(loader):
            dist.all_reduce(batch, async_op=True).get_future().wait()
            assert batch.tolist() == [4 * step, 4 * step + 2]
    dist.send(torch.tensor([5.0]), 1 - rank)
    assert pending.wait() and message == 5
    dist.barrier()
    if rank == 1:
        # A child that outlives its parent must not hide the death.
        if os.fork() == 0:
            ranks.wait_for("noticed")
            ranks.announce("left")
            os._exit(0)
        die()
    try:
        with pytest.raises(dist.DistBackendError, match="rank 1 has died"):
            dist.barrier()
    finally:
        ranks.announce("noticed")
        ranks.wait_for("left")


def test_forked_data_loaders_leave_the_group_alone():
    ranks.run(2, data_loaders, killed=[1])


def test_the_interpreter_exits_cleanly_whatever_is_pending():
    script = Path(__file__).with_name("exits.py")
    done = subprocess.run(
        [sys.executable, script],
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert (done.returncode, done.stdout.count("exited")) == (0, 7), (
        done.stdout + done.stderr
    )
