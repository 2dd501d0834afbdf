"""Requests under asyncio."""

import asyncio
import gc
import os
import selectors
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import LARGE, PATIENCE, random_bytes, running_script, until

import rucx


def run(awaitable):
    async def main():
        return await asyncio.wait_for(awaitable, PATIENCE)

    return asyncio.run(main())


def test_one_loop_drives_a_server_and_its_clients(transport):
    async def echo(listener):
        async with await listener.accept() as client:
            for _ in range(20):
                await client.send(*await client.recv_bytes())

    async def call(address, seed):
        async with rucx.Worker(settings={"TLS": transport}).dial(address) as server:
            for size in [8, LARGE // 8] + [100] * 18:
                sent, back = random_bytes(size, seed=seed), np.zeros(size, np.uint8)
                await server.send(seed, sent)
                assert await server.recv(seed, back) == (seed, size)
                assert np.array_equal(sent, back)

    async def main():
        with rucx.Worker().listen("127.0.0.1:0") as listener:
            calls = [call(listener.address, seed) for seed in range(3)]
            await asyncio.gather(*calls, *(echo(listener) for _ in calls))

    run(main())


def test_a_request_works_wherever_a_coroutine_does(pair):
    async def main():
        shared = pair.near.recv_bytes(1)
        tasks = [asyncio.create_task(shared), asyncio.ensure_future(shared)]
        await asyncio.sleep(0)
        await asyncio.gather(pair.to_near.send(1, b"a"), pair.to_near.send(2, b"b"))
        assert await asyncio.gather(*tasks) == [(1, b"a")] * 2
        with pytest.raises(rucx.TruncatedError):
            await pair.near.recv(2, bytearray())

    run(main())


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("into_buffer", [True, False])
def test_cancelling_a_task_at_any_step_loses_no_message(
    worker, loopback, turns, into_buffer
):
    async def receive(request):
        return await request

    async def main():
        request = worker.recv(1, bytearray(4)) if into_buffer else worker.recv_bytes(1)
        task = asyncio.create_task(receive(request))
        await asyncio.sleep(0)
        loopback.send(1, b"once").wait(PATIENCE)
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert worker.probe(1).test() == task.cancelled()

    run(main())


def test_a_timeout_ends_the_operation_and_frees_its_buffer(pair):
    async def main():
        buffer = bytearray(LARGE)
        for start in [pair.near.recv, pair.to_far.send]:
            request = start(1, buffer)
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(request, 0.01)
            buffer.append(0)

    run(main())


def test_closing_a_listener_ends_an_awaited_accept(worker):
    async def main():
        listener = worker.listen("127.0.0.1:0")
        asyncio.get_running_loop().call_later(0.01, listener.close)
        with pytest.raises(rucx.CanceledError, match="closed"):
            await listener.accept()

    run(main())


def test_an_idle_loop_sleeps(transport):
    class Counting(selectors.DefaultSelector):
        turns = 0

        def select(self, timeout=None):
            self.turns += 1
            return super().select(timeout)

    async def turns_while_idle():
        before = selector.turns
        await asyncio.sleep(0.2)
        return selector.turns - before

    async def main():
        near, far = (rucx.Worker(settings={"TLS": transport}) for _ in range(2))
        endpoint = near.connect(far.address)
        await asyncio.gather(endpoint.send(1, b"x"), far.recv_bytes(1))
        waiting = asyncio.gather(near.recv_bytes(2), far.recv_bytes(2))
        deadline = time.monotonic() + PATIENCE
        # The timer takes two turns. A connection that is still settling may take more.
        while await turns_while_idle() > 3:
            assert time.monotonic() < deadline
        await asyncio.gather(
            endpoint.send(2, b""), near.connect(near.address).send(2, b"")
        )
        await waiting

    selector = Counting()
    loop = asyncio.SelectorEventLoop(selector)
    try:
        loop.run_until_complete(asyncio.wait_for(main(), PATIENCE))
    finally:
        loop.close()


def test_a_sleeping_loop_wakes_for_another_process(transport):
    client = """
        import sys, time, rucx
        with rucx.Worker().dial(sys.argv[1]) as server:
            for _ in range(5):
                message = server.recv_bytes().wait()
                time.sleep(0.02)
                server.send(*message).wait()
    """

    async def main():
        listener = rucx.Worker(settings={"TLS": transport}).listen("127.0.0.1:0")
        with running_script(client, listener.address):
            endpoint = await listener.accept()
            for tag in range(5):
                await endpoint.send(tag, b"ping")
                assert await endpoint.recv_bytes() == (tag, b"ping")

    run(main())


def test_requests_that_end_at_once_do_not_starve_other_tasks(worker, loopback):
    async def main():
        other = asyncio.create_task(asyncio.sleep(0))
        for _ in range(1000):
            await loopback.send(1, b"")
        assert other.done()

    run(main())


def test_a_loop_serves_remote_accesses_between_awaits(transport):
    async def main():
        target, words = rucx.Worker(settings={"TLS": transport}), np.zeros(1, np.uint64)
        region = target.expose(words)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(target.probe(), 0.01)
        endpoint = rucx.Worker().connect(target.address)
        await asyncio.to_thread(endpoint.atomic("add", 3, region.key).wait, PATIENCE)
        assert words[0] == 3

    run(main())


def test_blocking_calls_and_loops_on_other_threads_share_a_worker(pair):
    async def awaiting(tag):
        for _ in range(30):
            await pair.to_far.send(tag, b"x")
            await pair.to_near.send(*await pair.far.recv_bytes(tag))
            await pair.near.recv_bytes(tag)

    def blocking(tag):
        for _ in range(30):
            pair.to_far.send(tag, b"x").wait(PATIENCE)
            pair.to_near.send(*pair.far.recv_bytes(tag).wait(PATIENCE)).wait(PATIENCE)
            pair.near.recv_bytes(tag).wait(PATIENCE)

    with ThreadPoolExecutor() as threads:
        for loops in [1, 2]:
            runs = [threads.submit(run, awaiting(tag)) for tag in range(loops)]
            for each in [threads.submit(blocking, 9), *runs]:
                each.result()


def test_loops_and_workers_leave_no_descriptor_or_thread_behind():
    def held():
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    async def use(worker):
        receive = asyncio.create_task(worker.recv_bytes(1))
        await asyncio.sleep(0)
        await worker.connect(worker.address).send(1, b"x")
        await receive

    async def use_many():
        await use(rucx.Worker())
        await asyncio.sleep(0.01)
        first = held()
        for _ in range(10):
            await use(rucx.Worker())
        while held()[0] > first[0]:
            await asyncio.sleep(0.01)

    lasting = rucx.Worker()
    run(use(lasting))
    gc.collect()
    descriptors, threads = held()
    for _ in range(5):
        run(use(lasting))
    run(use_many())
    until(lambda: held()[0] <= descriptors and held()[1] <= threads)
