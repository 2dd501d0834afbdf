"""The transfer engine."""

import asyncio
import gc
import os
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import PATIENCE, random_bytes, running_script, until

import rucx

BLOCKS, BLOCK = 64, 656

TARGET = """
    import sys, rucx
    engine = rucx.Engine("127.0.0.1:0")
    memory = engine.register(bytearray(b"\\7" * (1 << 20)), "cache")
    print(engine.name, flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def engines(transport):
    """The first is connected to the second."""
    with (
        rucx.Engine("127.0.0.1:0", protocols=[transport]) as engine,
        rucx.Engine(("127.0.0.1", 0), protocols=transport) as peer,
    ):
        engine.connect(peer.name).wait(PATIENCE)
        yield engine, peer


@pytest.fixture
def stopped(transport):
    """An engine, and the memory of a peer process that answers only after SIGCONT."""
    with (
        running_script(TARGET) as child,
        rucx.Engine("127.0.0.1:0", protocols=transport) as engine,
    ):
        name = child.stdout.readline().strip()
        engine.connect(name).wait(PATIENCE)
        remote = engine.find_memory(name, "cache").wait(PATIENCE)
        child.send_signal(signal.SIGSTOP)
        os.waitpid(child.pid, os.WUNTRACED)
        yield engine, remote, child


def publish(engines, buffer, name="cache", **options):
    engine, peer = engines
    memory = peer.register(buffer, name, **options)
    return memory, engine.find_memory(peer.name, name).wait(PATIENCE)


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        np.ndarray.tolist,
        torch.tensor,
        lambda offsets: offsets.astype(np.uint32),
        lambda offsets: np.stack([offsets, -offsets], axis=1)[:, 0],
        lambda offsets: offsets[::-1].astype(np.int32)[::-1],
    ],
    ids=["array", "list", "tensor", "uint32", "column", "reversed"],
)
def test_scattered_blocks_are_read_and_written(engines, transport, convert):
    (engine, peer), rng = engines, np.random.default_rng(0)
    theirs, ours = random_bytes(BLOCKS, BLOCK), np.zeros((BLOCKS, BLOCK), np.uint8)
    (_kept, remote), local = publish(engines, theirs), engine.register(ours)
    here, there = rng.permutation(BLOCKS)[:20], rng.permutation(BLOCKS)[:20]
    pieces = local, convert(here * BLOCK), remote, convert(there * BLOCK), BLOCK

    expected = ours.copy()
    expected[here] = theirs[there]
    engine.read(*pieces).wait(PATIENCE)
    assert np.array_equal(ours, expected)

    ours += 1
    expected = theirs.copy()
    expected[there] += 1
    engine.write(*pieces).wait(PATIENCE)
    assert np.array_equal(theirs, expected)

    statistics = engine.statistics(peer.name)
    assert (statistics["transport"], statistics["pieces"]) == (transport, 40)
    assert statistics["bytes_read"] == statistics["bytes_written"] == 20 * BLOCK


def test_the_same_pieces_move_in_each_layer(engines):
    engine, _ = engines
    theirs = torch.arange(3 * 8, dtype=torch.bfloat16).view(3, 8)
    ours = torch.zeros_like(theirs)
    published = [
        publish(engines, layer, f"layer {i}") for i, layer in enumerate(theirs)
    ]
    local, remote = [engine.register(it) for it in ours], [it[1] for it in published]
    engine.read(local, [0, 8], remote, [14, 0], np.array([2, 4])).wait(PATIENCE)
    engine.read(local, [], remote, np.array([]), 2).wait(PATIENCE)
    expected = torch.zeros_like(theirs)
    expected[:, [0, 4, 5]] = theirs[:, [7, 0, 1]]
    assert torch.equal(ours, expected)


def test_allocated_memory_has_a_view_that_outlives_it(engines):
    engine, peer = engines
    with peer.allocate(1 << 20, "cache") as memory:
        words = np.frombuffer(memory.view(), np.int64)
        remote = engine.find_memory(peer.name, "cache").wait(PATIENCE)
        assert (remote.peer, remote.name, remote.nbytes) == (
            peer.name,
            "cache",
            1 << 20,
        )
        assert (remote.address, memory.name) == (words.ctypes.data, "cache")
        local = engine.register(np.array([5]))
        engine.write(local, 0, remote, 16, 8).wait(PATIENCE)
    until(lambda: not remote.is_current)
    peer.close()
    assert list(words[:4]) == [0, 0, 5, 0]
    with pytest.raises(ValueError, match="only allocated"):
        local.view()


def test_peers_get_only_the_access_that_was_given(engines):
    engine, peer = engines
    _private, local = peer.register(bytearray(8)), engine.register(bytearray(8))
    _kept, remote = publish(engines, bytearray(8), access="r")
    assert [it.name for it in engine.remote_memories(peer.name)] == ["cache"]
    engine.read(local, 0, remote, 0, 8).wait(PATIENCE)
    with pytest.raises(PermissionError):
        engine.write(local, 0, remote, 0, 8).wait(PATIENCE)


def test_a_name_is_taken_over_only_on_request(engines):
    _old, old = publish(engines, bytearray(8))
    with pytest.raises(ValueError, match="cache"):
        publish(engines, bytearray(16))
    _new, new = publish(engines, bytearray(16), replace=True)
    assert (old.is_current, new.is_current, new.nbytes) == (False, True, 16)


@pytest.mark.parametrize(
    ("offsets", "lengths", "expected", "cause"),
    [
        ([0, 60], 8, ValueError, "piece 1"),
        ([0, -8], 8, ValueError, "remote_offsets is -8 for piece 1"),
        ([0, 8], [8], ValueError, "differ in size"),
        (np.array([0, 2**63], np.uint64), 8, ValueError, "piece 1"),
        (np.zeros((2, 1), int), 8, ValueError, "one axis"),
        (np.zeros(2), 8, TypeError, "must hold integers"),
        (np.zeros(2, ">i8"), 8, TypeError, "byte order"),
        (np.broadcast_to(0, 1 << 59), 8, ValueError, "too many"),
    ],
)
def test_a_wrong_piece_is_named_and_nothing_moves(
    engines, offsets, lengths, expected, cause
):
    engine, _ = engines
    ours, (_kept, remote) = bytearray(16), publish(engines, random_bytes(64))
    with pytest.raises(expected, match=cause):
        engine.read(engine.register(ours), [0, 8], remote, offsets, lengths)
    assert ours == bytes(16)


def test_wrong_or_closed_objects_are_refused(engines):
    engine, peer = engines
    (_kept, remote), local = (
        publish(engines, bytearray(8)),
        engine.register(bytearray(8)),
    )
    with pytest.raises(ValueError, match="read-only"):
        engine.register(b"bytes")
    with pytest.raises(TypeError, match="Memory"):
        engine.read(remote, 0, local, 0, 8)
    with pytest.raises(ValueError, match="2 local and 1 remote"):
        engine.read([local, local], 0, remote, 0, 8)
    local.close()
    with pytest.raises(ValueError, match="memory has been closed"):
        engine.read(local, 0, remote, 0, 8)
    engine.close()
    with pytest.raises(ValueError, match="engine is closed"):
        engine.notify(peer.name, b"")


def test_notifications_and_replies(engines):
    engine, peer = engines
    theirs = bytearray(4)
    (_kept, remote), local = (
        publish(engines, theirs),
        engine.register(bytearray(b"data")),
    )
    engine.write(local, 0, remote, 0, 4, notify=b"written")
    notification = peer.next_notification().wait(PATIENCE)
    assert (notification.data, theirs) == (b"written", b"data")
    assert (notification.peer, notification.engine_id) == (engine.name, engine.id)

    peer.reply(notification, np.frombuffer(b"thanks", np.int16)).wait(PATIENCE)
    engine.fence(peer.name).wait(PATIENCE)
    assert [it.data for it in engine.take_notifications()] == [b"thanks"]
    with pytest.raises(TimeoutError, match="no notification"):
        engine.next_notification().wait(0.01)
    with pytest.raises(TimeoutError, match='no memory named "absent"'):
        engine.find_memory(peer.name, "absent").wait(0.01)


def test_a_server_awaits_its_callers_events(transport):
    async def serve(server):
        seen = []
        while not seen or seen[-1] != "caller_disconnected":
            event = await server.next_event()
            is_notification = isinstance(event, rucx.Notification)
            seen.append(event.data if is_notification else event.kind)
        assert event.error is None
        return seen

    async def call(client, name):
        await client.connect(name)
        assert client.is_connected(name)
        remote, ours = await client.find_memory(name, "cache"), bytearray(2)
        local = client.register(ours)
        await asyncio.gather(
            *(client.read(local, i, remote, 1 - i, 1) for i in range(2))
        )
        await client.notify(name, bytes(ours))
        await client.disconnect(name)
        assert not client.is_connected(name)

    async def main():
        server, client = (
            rucx.Engine("127.0.0.1:0", protocols=transport) for _ in range(2)
        )
        with server.register(bytearray(b"ab"), "cache"):
            both = asyncio.gather(serve(server), call(client, server.name))
            return (await asyncio.wait_for(both, PATIENCE))[0]

    assert asyncio.run(main()) == ["caller_connected", b"ba", "caller_disconnected"]


def test_dropped_requests_lose_no_event_and_keep_their_order(engines):
    engine, peer = engines
    for number in range(4):
        engine.notify(peer.name, bytes([number])).wait(PATIENCE)
    requests = [peer.next_event(), peer.next_event()]
    requests += [peer.next_notification(), peer.next_notification()]
    assert all(request.test(PATIENCE) for request in requests)
    for index in (2, 0, 1, 0):
        del requests[index]
    assert peer.next_notification().wait(PATIENCE).data == b"\0"
    assert peer.next_event().wait(PATIENCE).kind == "caller_connected"
    assert peer.next_event().wait(PATIENCE).data == b"\1"
    rest = []
    until(lambda: rest.extend(peer.take_notifications()) or len(rest) == 2)
    assert [notification.data for notification in rest] == [b"\2", b"\3"]


def test_closing_an_engine_ends_the_waits_of_other_threads(engines):
    engine, peer = engines
    requests = [engine.next_event(), engine.find_memory(peer.name, "absent")]
    with ThreadPoolExecutor() as threads:
        waits = [threads.submit(request.wait, PATIENCE) for request in requests]
        engine.close()
        assert all(isinstance(it.exception(), rucx.CanceledError) for it in waits)


def test_a_dropped_transfer_keeps_its_buffer_until_it_ends_and_no_longer(stopped):
    (engine, remote, child), whole = stopped, np.zeros(1 << 20, np.uint8)
    buffer = whole[:]
    alive = weakref.ref(buffer)
    engine.read(engine.register(buffer), 0, remote, 0, 1 << 20)
    del buffer
    gc.collect()
    assert alive() is not None
    child.send_signal(signal.SIGCONT)
    until(lambda: engine.is_connected(remote.peer) and alive() is None)
    assert (whole == 7).all()


def test_a_transfer_that_timed_out_or_was_cancelled_lets_go_of_its_memory(stopped):
    (engine, remote, child), buffer = stopped, bytearray(8)
    local = engine.register(buffer)
    first, second = (engine.read(local, 0, remote, 0, 8) for _ in range(2))
    with pytest.raises(TimeoutError):
        first.wait(0.01)
    with pytest.raises(rucx.ResourceError, match="a transfer is using"):
        local.close()
    assert second.cancel()
    local.close()
    buffer.append(0)
    child.send_signal(signal.SIGCONT)
    engine.fence(remote.peer).wait(PATIENCE)
    assert buffer == bytes(9)


def test_a_dead_peer_fails_its_transfers_and_is_reported(stopped):
    engine, remote, child = stopped
    transfer = engine.read(engine.register(bytearray(8)), 0, remote, 0, 8)
    child.kill()
    with pytest.raises(ConnectionError):
        transfer.wait(PATIENCE)
    event = engine.next_event().wait(PATIENCE)
    assert (event.kind, event.peer) == ("connection_lost", remote.peer)
    assert isinstance(event.error, ConnectionError)


def test_an_unregistered_array_and_a_forgotten_wait_are_named(engines):
    (engine, peer), array = engines, np.zeros(8, np.uint8)
    _memory, remote = publish(engines, bytearray(8))
    with pytest.raises(TypeError, match=r"register\(\), not ndarray"):
        engine.read(array, 0, remote, 0, 8)
    lookup = engine.find_memory(peer.name, "cache")
    with pytest.raises(TypeError, match=r"wait\(\), not Request"):
        engine.read(engine.register(array), 0, lookup, 0, 8)
