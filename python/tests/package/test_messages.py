"""Tagged messages, with calls that block."""

import datetime
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import LARGE, PATIENCE, random_bytes, running_script, until

import rucx


@pytest.mark.parametrize("size", [0, 1, 70_000, LARGE])
def test_a_message_arrives_whole(pair, size):
    sent, received = random_bytes(size), np.zeros(size + 3, np.uint8)
    receive = pair.to_near.recv(2**64 - 1, received)
    assert pair.to_far.send(2**64 - 1, sent).wait(PATIENCE) is None
    assert receive.wait(PATIENCE) == rucx.Envelope(tag=2**64 - 1, nbytes=size)
    assert received.tobytes() == sent.tobytes() + bytes(3)


def test_tags_and_masks_select_the_oldest_match(pair):
    for tag in [0x21, 0x12, 0x13, 0x34]:
        pair.to_far.send(tag, bytes([tag])).wait(PATIENCE)
    assert pair.far.recv_bytes(0x34).wait(PATIENCE) == (0x34, b"\x34")
    assert pair.far.probe(0x10, mask=0xF0).wait(PATIENCE) == (0x12, 1)
    assert pair.far.recv(0x10, bytearray(1), mask=0xF0).wait(PATIENCE).tag == 0x12
    assert pair.to_near.recv(None, bytearray(1)).wait(PATIENCE).tag == 0x21
    assert pair.to_near.probe().wait(PATIENCE).tag == 0x13
    assert pair.to_near.recv_bytes().wait(PATIENCE).data == b"\x13"


def test_an_endpoint_receives_only_from_its_peer(pair):
    itself = pair.far.connect(pair.far.address)
    other = rucx.Worker(progress_thread=True)
    to_other, from_other = (
        pair.far.connect(other.address),
        other.connect(pair.far.address),
    )
    from_other.send(1, b"other").wait(PATIENCE)
    to_other.probe().wait(PATIENCE)
    pair.to_far.send(1, b"near").wait(PATIENCE)
    assert pair.to_near.recv_bytes(1).wait(PATIENCE).data == b"near"
    assert not itself.recv_bytes(1).test()


def test_a_long_message_is_truncated(worker, loopback):
    loopback.send(1, b"too long").wait(PATIENCE)
    loopback.send(1, b"too long").wait(PATIENCE)
    start = bytearray(3)
    with pytest.raises(rucx.TruncatedError, match="8 bytes .* buffer of 3"):
        worker.recv(1, start).wait(PATIENCE)
    assert start == b"too"
    with pytest.raises(ValueError, match="8 bytes"):
        worker.recv_bytes(1, limit=7).wait(PATIENCE)


def test_a_synchronous_send_waits_for_its_receive(pair):
    send = pair.to_far.send(1, b"x", synchronous=True)
    assert not send.test(0.02)
    receive = pair.far.recv(1, bytearray(1))
    assert send.test(PATIENCE) and receive.test(PATIENCE)


@pytest.mark.parametrize("timeout", [0, -1, 0.01, datetime.timedelta(milliseconds=10)])
def test_a_receive_that_timed_out_leaves_its_buffer_and_message_alone(
    worker, loopback, timeout
):
    buffer = bytearray(4)
    receive = worker.recv(1, buffer)
    with pytest.raises(TimeoutError, match="no message") as raised:
        receive.wait(timeout)
    assert raised.value.status == "TimedOut"
    loopback.send(1, b"late").wait(PATIENCE)
    assert worker.recv_bytes(1).wait(float("inf")).data == b"late"
    assert buffer == bytes(4)


def test_a_dropped_receive_loses_no_message(worker, loopback):
    receive = worker.recv(1, bytearray(4))
    loopback.send(1, b"kept").wait(PATIENCE)
    assert receive.test(PATIENCE)
    del receive
    assert worker.recv_bytes(1).wait(PATIENCE).data == b"kept"


@pytest.mark.parametrize("size", [4, LARGE])
def test_a_dropped_recv_bytes_loses_no_message(pair, size):
    def tested():
        receive = pair.far.recv_bytes(1)
        # The probe only drives the sender.
        until(lambda: pair.near.probe().test() or receive.test())
        return receive

    messages = [bytes([number]) * size for number in range(2)]
    for message in messages:
        pair.to_far.send(1, message)
    tested()
    for message in messages:
        assert tested().wait().data == message


def test_a_dropped_accept_loses_no_caller(worker):
    listener = worker.listen("127.0.0.1:0")
    client = rucx.Worker(progress_thread=True).dial(listener.address)
    accept = listener.accept()
    assert accept.test(PATIENCE)
    with ThreadPoolExecutor() as threads:
        later = listener.accept()
        waiting = threads.submit(later.wait, PATIENCE)
        assert not later.test(0.05)
        del accept
        endpoint = waiting.result()
    client.send(1, b"kept")
    assert endpoint.recv_bytes(1).wait(PATIENCE).data == b"kept"


def test_cancel_says_whether_it_took_effect(pair):
    for request in [
        pair.near.recv(1, bytearray(1)),
        pair.near.recv_bytes(1),
        pair.to_far.send(2, bytes(LARGE)),
    ]:
        assert request.cancel() and request.test()
        with pytest.raises(rucx.CanceledError):
            request.wait()

    done = pair.near.recv(1, bytearray(1))
    pair.to_near.send(1, b"x").wait(PATIENCE)
    assert done.test(PATIENCE) and not done.cancel()
    assert done.wait() == done.wait() == (1, 1)


def test_another_thread_ends_a_wait_by_cancelling_or_closing(worker):
    listener = worker.listen("127.0.0.1:0")
    receive, accept = worker.recv(1, bytearray(1)), listener.accept()
    with ThreadPoolExecutor() as threads:
        waits = [threads.submit(it.wait, PATIENCE) for it in [receive, receive, accept]]
        assert not receive.test(0.05)
        receive.cancel()
        listener.close()
        assert all(isinstance(it.exception(), rucx.CanceledError) for it in waits)


def test_threads_share_a_worker(pair):
    def exchange(tag):
        for number in range(30):
            pair.to_far.send(tag, bytes([number])).wait(PATIENCE)
            data = pair.far.recv_bytes(tag).wait(PATIENCE).data
            pair.to_near.send(tag, data).wait(PATIENCE)
            assert pair.near.recv_bytes(tag).wait(PATIENCE).data == bytes([number])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(exchange, range(4)))


def test_a_listener_serves_another_process(transport):
    client = """
        import sys, rucx
        with rucx.Worker().dial(("127.0.0.1", int(sys.argv[1]))) as server:
            server.send(2, server.recv_bytes(1).wait().data.upper()).wait()
    """
    with rucx.Worker(settings={"TLS": transport}).listen(("127.0.0.1", 0)) as listener:
        assert listener.address == f"127.0.0.1:{listener.port}"
        with running_script(client, listener.port) as child:
            endpoint = listener.accept().wait(PATIENCE)
            endpoint.connected().wait(PATIENCE)
            # Once it has the message, the client may close at any time.
            assert transport in endpoint.describe() and endpoint.error is None
            endpoint.send(1, b"hello").wait(PATIENCE)
            assert endpoint.recv_bytes(2).wait(PATIENCE).data == b"HELLO"
            assert endpoint.disconnected().wait(PATIENCE).status == "NotConnected"
            assert child.wait(PATIENCE) == 0


def test_a_dead_peer_is_a_connection_error(transport):
    client = """
        import sys, rucx
        server = rucx.Worker().dial(sys.argv[1])
        server.send(1, b"up").wait()
        server.recv_bytes().wait()
    """
    listener = rucx.Worker(settings={"TLS": transport}).listen("127.0.0.1:0")
    with running_script(client, listener.address) as child:
        endpoint = listener.accept().wait(PATIENCE)
        endpoint.recv_bytes(1).wait(PATIENCE)
        child.kill()
        with pytest.raises(ConnectionError):
            endpoint.recv(1, bytearray(1)).wait(PATIENCE)
    assert isinstance(endpoint.error, rucx.ConnectionError)
    assert endpoint.error.status != "NotConnected"


def test_an_exception_in_a_with_block_aborts_the_endpoint(pair):
    with pytest.raises(KeyError), pair.to_far as endpoint:
        send = endpoint.send(1, bytes(LARGE))
        raise KeyError
    with pytest.raises(rucx.CanceledError):
        send.wait(PATIENCE)


def test_dialling_a_closed_port_is_a_connection_error(worker):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="refused"):
            worker.dial(bound.getsockname()).connected().wait(PATIENCE)
