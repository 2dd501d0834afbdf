"""Times a round trip of 8 bytes between the asyncio loops of two processes, on rucx or UCXX.

Prints one line of JSON. Each reply is compared with its request. UCXX listens on every interface,
so both processes run in a new network namespace that holds only loopback.
"""

import argparse
import asyncio
import json
import os
import statistics
import time
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from pair import run_pair

TRIPS_PER_SAMPLE = 100
WARM_UP_SAMPLES = 5
STOP = 2**64 - 1


class Link(NamedTuple):
    send: Callable[[Any], Awaitable[Any]]
    recv: Callable[[Any], Awaitable[Any]]
    listener: object


async def open_rucx(
    args: argparse.Namespace, is_server: bool, pipe: Connection
) -> Link:
    import rucx

    worker, listener = rucx.Worker(settings={"TLS": args.transport}), None
    if is_server:
        listener = worker.listen("127.0.0.1:0")
        pipe.send(listener.port)
        endpoint = await listener.accept()
    else:
        endpoint = worker.dial(("127.0.0.1", pipe.recv()))
    return Link(
        lambda buffer: endpoint.send(0, buffer),
        lambda buffer: endpoint.recv(0, buffer),
        listener,
    )


async def open_ucxx(
    args: argparse.Namespace, is_server: bool, pipe: Connection
) -> Link:
    os.environ.update(
        # The listener needs tcp.
        UCX_TLS="sm,tcp" if args.transport == "shm" else "tcp",
        # UCXX's endpoints handle errors, and without this those never take shared memory.
        UCX_MM_ERROR_HANDLING="y",
        UCX_NET_DEVICES="lo",
        UCX_MODULES="cma",
        UCX_WARN_UNUSED_ENV_VARS="n",
    )
    import ucxx

    ucxx.init(progress_mode=args.progress)
    listener = None
    if is_server:
        accepted = asyncio.get_running_loop().create_future()

        async def on_call(endpoint: Any) -> None:
            accepted.set_result(endpoint)

        listener = ucxx.create_listener(on_call)
        pipe.send(listener.port)
        endpoint = await accepted
    else:
        endpoint = await ucxx.create_endpoint("127.0.0.1", pipe.recv())
    return Link(endpoint.send, endpoint.recv, listener)


async def exchange(args: argparse.Namespace, is_server: bool, pipe: Connection) -> None:
    open_link = open_rucx if args.library == "rucx" else open_ucxx
    link = await open_link(args, is_server, pipe)
    request, reply = (memoryview(bytearray(8)).cast("Q") for _ in range(2))
    if is_server:
        while request[0] != STOP:
            await link.recv(request)
            await link.send(request)
        await asyncio.to_thread(pipe.recv)
        return

    async def sample() -> float:
        start = time.perf_counter()
        for _ in range(TRIPS_PER_SAMPLE):
            request[0] += 1
            await link.send(request)
            await link.recv(reply)
            if reply[0] != request[0]:
                raise RuntimeError("the reply differs from the request")
        return (time.perf_counter() - start) / TRIPS_PER_SAMPLE

    for _ in range(WARM_UP_SAMPLES):
        await sample()
    times: list[float] = []
    end = time.monotonic() + args.seconds
    while len(times) < 5 or time.monotonic() < end:
        times.append(await sample())
    request[0] = STOP
    await link.send(request)
    await link.recv(reply)
    pipe.send("done")
    result = {"median_us": round(statistics.median(times) * 1e6, 2)}
    print(
        json.dumps(result | {"iterations": len(times) * TRIPS_PER_SAMPLE}), flush=True
    )


def client(args: argparse.Namespace, pipe: Connection) -> None:
    asyncio.run(exchange(args, False, pipe))


def server(args: argparse.Namespace, pipe: Connection) -> None:
    asyncio.run(exchange(args, True, pipe))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["rucx", "ucxx"])
    parser.add_argument("transport", choices=["shm", "tcp"])
    parser.add_argument("--progress", default="thread", help="ucxx: its progress mode")
    parser.add_argument("--seconds", type=float, default=1.5, help="how long to time")
    parser.add_argument(
        "--cpus", type=int, nargs="+", help="the CPUs that both sides share"
    )
    run_pair(client, server, parser.parse_args())


if __name__ == "__main__":
    main()
