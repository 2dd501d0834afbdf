"""Sends, receives and asynchronous collectives go on by themselves."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import ranks
import torch
import torch.distributed as dist

LARGE = 1 << 20


def messages(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    for count in (0, 1, LARGE):
        # Receives first, in another order than the sends, and with a collective between.
        first, second = torch.empty(count), torch.empty(2 * count)[::2]
        works = [dist.irecv(second, before, tag=2), dist.irecv(first, before, tag=1)]
        dist.barrier()
        for tag in (1, 2):
            works.append(
                dist.isend(torch.full((count,), 10.0 * rank + tag), after, tag=tag)
            )
        assert all(work.wait() for work in works)
        assert (first == 10 * before + 1).all() and (second == 10 * before + 2).all()

    received = torch.empty(LARGE)
    batch = [dist.P2POp(dist.irecv, received, before)]
    batch.append(dist.P2POp(dist.isend, torch.full((LARGE,), float(rank)), after))
    assert all(work.wait() for work in dist.batch_isend_irecv(batch))
    assert (received == before).all()

    if rank == 0:
        longer = torch.full((4,), -1)[::2]
        senders = {(dist.recv(longer, tag=7), *longer.tolist()) for _ in range(2)}
        assert senders == {(1, 1, -1), (2, 2, -1)}
    else:
        dist.send(torch.tensor([rank]), 0, tag=7)


@pytest.mark.parametrize("transport", [None, "tcp"])
def test_messages_match_by_tag_in_any_order(transport):
    ranks.run(3, messages, transport=transport)


def overlap(rank, size):
    data = torch.ones(LARGE)
    if rank == 1:
        ranks.wait_for("issued")
        dist.all_reduce(data)
        return ranks.announce("ended")
    work = dist.all_reduce(data, async_op=True)
    seen = []
    future = work.get_future().then(lambda done: seen.append(done.value()[0].min()))
    with pytest.raises(dist.DistBackendError, match="timed out"):
        work.wait(timedelta(milliseconds=10))
    assert not work.is_completed() and not future.done()
    ranks.announce("issued")
    # Nothing here calls into rucx.
    ranks.wait_for("ended")
    ranks.wait_until(future.done)
    assert seen == [2] and work.is_completed() and work.result()[0] is data


def test_a_collective_and_its_future_end_while_nobody_waits():
    ranks.run(2, overlap)


def nested_futures(rank, size):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future()

    def twice_more(future):
        inner = again(future).then(
            lambda done: again(done).then(lambda f: f.value()).wait()
        )
        return inner.wait()

    for _ in range(20):
        work = dist.all_reduce(torch.ones(1), async_op=True)
        assert work.get_future().then(twice_more).wait()[0] == size**3


def test_a_callback_may_wait_for_another_future():
    ranks.run(2, nested_futures)


def dropped_handles(rank, size):
    view = torch.ones(2 * LARGE)[::2]
    if rank == 1:
        ranks.wait_for("dropped")
        dist.recv(received := torch.empty(LARGE), 0)
        assert (received == 5).all()
    else:
        message = torch.full((LARGE,), 5.0)
        dist.isend(message, 1)
        storage = weakref.ref(message.untyped_storage())
        message.set_()
        gc.collect()
        assert storage() is not None
        ranks.announce("dropped")
    dist.all_reduce(view, async_op=True)
    dist.barrier()
    assert (view == 2).all()
    if rank == 0:
        ranks.wait_until(lambda: _is_freed(storage))
    last = torch.ones(LARGE)
    dist.all_reduce(last, async_op=True)
    dist.destroy_process_group()
    assert (last == 2).all()


def _is_freed(storage):
    """A tensor is let go at the group's next asynchronous call."""
    dist.irecv(torch.empty(0), 0, tag=9)
    dist.isend(torch.empty(0), 0, tag=9).wait()
    return storage() is None


def test_an_operation_outlives_its_handle_and_keeps_its_memory():
    ranks.run(2, dropped_handles)


def threads(rank, size):
    groups = [dist.new_group() for _ in range(3)]

    def count(group):
        for step in range(100):
            work = dist.all_reduce(
                total := torch.tensor(step), group=group, async_op=step % 2 == 0
            )
            assert (work is None or work.wait()) and total == size * step

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(count, groups))
        work = dist.all_reduce(data := torch.ones(2 * LARGE)[::2], async_op=True)
        assert all(pool.map(lambda _: work.wait() and data.min() == size, range(3)))
    assert threading.active_count() < 10


def test_threads_use_groups_and_handles_at_once():
    ranks.run(2, threads)


def profile(rank, size):
    with torch.autograd.profiler.profile(record_shapes=True) as profiler:
        dist.all_reduce(torch.ones(2, 3))
        dist.broadcast(torch.ones(4), 0, async_op=True).wait()
    events = [e for e in profiler.function_events if e.name.startswith("rucx:")]
    assert [(event.name, event.input_shapes) for event in events] == [
        ("rucx:all_reduce", [[2, 3]]),
        ("rucx:broadcast", [[4]]),
    ]


def test_the_profiler_shows_each_operation():
    ranks.run(2, profile)
