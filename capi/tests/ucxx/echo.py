"""Has UCXX send every kind of message to another process, which sends it back."""

import asyncio
import multiprocessing
from multiprocessing.connection import Connection

import numpy as np
import ucxx

SIZES = (1, 8000, 3 << 20)


async def serve(link: Connection) -> None:
    served = asyncio.get_running_loop().create_future()

    async def echo(endpoint) -> None:
        for size in SIZES:
            message = np.empty(size, np.uint8)
            await endpoint.recv(message)
            await endpoint.send(message)
            await endpoint.am_send(await endpoint.am_recv())
        await endpoint.send_multi(await endpoint.recv_multi())
        await endpoint.recv_obj()
        await endpoint.close()
        served.set_result(None)

    listener = ucxx.create_listener(echo)
    link.send(listener.port)
    await served
    listener.close()


async def call(port: int) -> None:
    endpoint = await ucxx.create_endpoint("127.0.0.1", port)
    rng = np.random.default_rng(1)
    messages = [rng.integers(256, size=size, dtype=np.uint8) for size in SIZES]
    for message in messages:
        reply = np.zeros_like(message)
        await endpoint.send(message)
        await endpoint.recv(reply)
        assert bytes(reply) == bytes(message), f"a tagged message of {len(message)}"
        await endpoint.am_send(message)
        reply = await endpoint.am_recv()
        assert bytes(reply) == bytes(message), f"an active message of {len(message)}"
    await endpoint.send_multi(messages)
    frames = await endpoint.recv_multi()
    assert list(map(bytes, frames)) == list(map(bytes, messages)), "several frames"
    await endpoint.send_obj(b"done")
    await endpoint.close()


def run(side, argument) -> None:
    asyncio.run(side(argument))
    ucxx.reset()


def main() -> None:
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    server = processes.Process(target=run, args=(serve, theirs), daemon=True)
    server.start()
    theirs.close()
    run(call, ours.recv())
    server.join()
    assert server.exitcode == 0, f"the server ended with {server.exitcode}"


if __name__ == "__main__":
    main()
