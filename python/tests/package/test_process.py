"""The GIL, Ctrl-C, forks and the interpreter's exit. Most run as programs of their own."""

import signal
import textwrap
import threading

import pytest
from support import LARGE, PATIENCE, run_script, running_script

import rucx

# Every kind of object, with work in flight that never ends.
BUSY = """
import asyncio, gc, os, signal, sys, threading, time, warnings
import rucx

warnings.simplefilter("ignore", DeprecationWarning)  # About forks with threads.
worker, far = rucx.Worker(), rucx.Worker(progress_thread=True)
endpoint, back = worker.connect(far.address), far.connect(worker.address)
endpoint.connected().wait()
listener, region = worker.listen("127.0.0.1:0"), far.expose(bytearray(64))
allocated = far.allocate(64)
view = allocated.view()
engine, peer = rucx.Engine("127.0.0.1:0"), rucx.Engine("127.0.0.1:0")
memory, shared = engine.register(bytearray(64)), peer.allocate(64, "shared")
engine.connect(peer.name).wait()
remote = engine.find_memory(peer.name, "shared").wait()
waits = [
    worker.recv(99, bytearray(8)),
    far.recv_bytes(99),
    endpoint.send(98, bytes(4 << 20)),
    listener.accept(),
    engine.next_notification(),
    engine.find_memory(peer.name, "absent"),
    peer.connect("127.0.0.1:1", timeout=None),
]

def works():
    endpoint.send(1, b"ping").wait()
    assert back.recv_bytes(1).wait().data == b"ping"
    endpoint.put(b"put", allocated.key).wait()
    endpoint.put(b"put", region.key).wait()
    engine.read(memory, 0, remote, 0, 64).wait()
    assert view[:3] == b"put" and not any(request.test() for request in waits)
"""


def busy(source):
    return BUSY + textwrap.dedent(source)


def test_a_wait_lets_other_threads_run(worker, loopback):
    receive = worker.recv_bytes(1)
    threading.Timer(0.05, lambda: loopback.send(1, b"from a thread")).start()
    assert receive.wait(PATIENCE).data == b"from a thread"


def test_a_wait_does_not_hold_the_gil():
    """A thread that is never made to switch gets its turn only if the wait gives the GIL up."""
    source = """
        sys.setswitchinterval(1000)
        for request in waits:
            waiter = threading.Thread(target=request.test, args=(1000,))
            waiter.start()
            assert request.cancel()
            waiter.join()
    """
    run_script(busy(source))


def test_ctrl_c_ends_every_kind_of_wait_and_leaves_the_operation_running():
    source = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for request in waits:
            try:
                print("waiting", flush=True)
                request.wait()
            except KeyboardInterrupt:
                works()
        print("done", flush=True)
    """
    with running_script(busy(source)) as child:
        interrupts = 0
        while (line := child.stdout.readline()) == "waiting\n":
            # Long enough that it has most likely gone to sleep.
            threading.Event().wait(0.05)
            child.send_signal(signal.SIGINT)
            interrupts += 1
        assert (line, interrupts, child.wait(PATIENCE)) == ("done\n", 7, 0)


def test_ctrl_c_ends_an_event_loop_whose_tasks_then_clean_up():
    source = """
        async def main():
            try:
                asyncio.get_running_loop().call_later(0.05, signal.raise_signal, signal.SIGINT)
                await asyncio.gather(*waits)
            finally:
                await endpoint.close()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            asyncio.run(main())
        except KeyboardInterrupt:
            print(all(request.test() for request in waits), endpoint.error.status)
    """
    assert run_script(busy(source)) == "True NotConnected\n"


def test_a_signal_handler_may_use_rucx_during_a_wait():
    source = """
        signal.signal(signal.SIGALRM, lambda *_: back.send(2, b"alarm").wait())
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        print(endpoint.recv_bytes(2).wait().data.decode())
    """
    assert run_script(busy(source)) == "alarm\n"


def test_a_forked_child_is_refused_its_parents_objects_and_harms_nothing():
    source = """
        def child():
            for use in [
                lambda: worker.address,
                lambda: worker.recv(1, bytearray(1)),
                lambda: endpoint.send(1, b"child"),
                lambda: engine.notify(peer.name, b"child"),
                lambda: engine.read(memory, 0, remote, 0, 1),
                endpoint.close, endpoint.abort, listener.accept, allocated.view, shared.view,
                *(request.wait for request in waits),
                *(request.cancel for request in waits),
            ]:
                try:
                    use()
                    sys.exit(f"{use} was allowed")
                except rucx.ForkError as error:
                    assert "make a new one" in str(error)
            with endpoint, listener, region, allocated, memory, shared, engine, peer:
                own = rucx.Worker()
                itself = own.connect(own.address)
                itself.send(2, b"released in a wait", synchronous=True)
                own.recv_bytes(2).wait()
                itself.send(1, b"own").wait()
                assert asyncio.run(own.recv_bytes()).data == b"own"
                rucx.Engine("127.0.0.1:0").connect(peer.name).wait()
            sys.exit(0)

        def keep_locks_busy():
            while not stop:
                # The progress thread releases this buffer, without the GIL.
                back.send(5, b"x", synchronous=True)
                endpoint.recv_bytes(5).wait()
                engine.write(memory, 0, remote, 8, 8).wait()

        stop = False
        thread = threading.Thread(target=keep_locks_busy, daemon=True)
        thread.start()
        for _ in range(5):
            if (pid := os.fork()) == 0:
                child()
            assert os.waitpid(pid, 0)[1] == 0
            works()
        stop = True
        thread.join()
    """
    run_script(busy(source))


def test_forked_data_loaders_use_the_indexer_and_leave_the_parent_working():
    source = """
        import torch
        from torch.utils.data import DataLoader

        indexer = rucx.Indexer(topk=1, threads=2)

        def best_key(index):
            k = torch.zeros(1, 4, 1, 128, dtype=torch.uint8)
            k[0, index] = 0x38
            scale = torch.ones(1, 1, 1)
            inputs = {"w": scale, "q_descale": scale, "k_descale": torch.ones(1, 4, 1)}
            return indexer.select(q=k[:, index : index + 1], k=k, **inputs).indices.item()

        assert best_key(2) == 2
        warnings.simplefilter("ignore", UserWarning)  # About the number of cores.
        loader = DataLoader(
            range(4),
            batch_size=None,
            collate_fn=best_key,
            num_workers=2,
            multiprocessing_context="fork",
        )
        for expected, found in enumerate(loader):
            assert found == expected
            works()
    """
    run_script(busy(source))


EXITS = {
    "with work in flight": "",
    "with daemon threads in waits": """
        for request in waits:
            threading.Thread(target=request.wait, daemon=True).start()
        time.sleep(0.05)
    """,
    "with daemon threads at work": """
        def exchange():
            while True:
                back.send(5, bytearray(1 << 20))
                endpoint.recv(5, bytearray(1 << 20)).wait()
                engine.write(engine.register(bytearray(8)), 0, remote, 8, 8)

        async def awaiting():
            while True:
                await endpoint.send(6, b"x")
                await back.recv_bytes(6)

        threading.Thread(target=exchange, daemon=True).start()
        threading.Thread(target=asyncio.run, args=(awaiting(),), daemon=True).start()
        time.sleep(0.1)
    """,
    "with rucx in use by finalizers": """
        class Late:
            def __del__(self, endpoint=endpoint, back=back, TimedOut=rucx.TimeoutError):
                endpoint.send(1, b"late").wait()
                assert back.recv(1, bytearray(4)).wait().nbytes == 4
                try:
                    back.probe(1).wait(0)
                except TimedOut:
                    pass

        late = Late()
        late.cycle = late
        __import__("atexit").register(works)
    """,
}


@pytest.mark.parametrize("ending", EXITS.values(), ids=EXITS)
def test_the_interpreter_exits_cleanly(ending):
    run_script(busy(ending))


def test_the_exit_finds_no_daemon_thread_inside_an_arrays_library():
    """Before Python 3.14, such a thread aborts the process if the library is torch."""
    source = """
        import os, threading, time, numpy, rucx

        class Slow:
            def __dlpack_device__(self):
                return (1, 0)

            def __dlpack__(self, **options):
                os.write(1, b"(")
                entered.set()
                time.sleep(0.3)
                os.write(1, b")")
                return numpy.zeros(1).__dlpack__()

        def receive():
            while True:
                worker.recv(1, Slow())

        worker, entered = rucx.Worker(), threading.Event()
        threading.Thread(target=receive, daemon=True).start()
        entered.wait()
    """
    assert run_script(source).endswith("()")


@pytest.mark.parametrize("is_collected", [True, False])
def test_sends_that_ended_before_an_exit_arrive(transport, is_collected):
    client = f"""
        import ctypes, sys, rucx
        server = rucx.Worker().dial(sys.argv[1])
        server.send(1, bytes({LARGE})).wait()
        for tag in range(100):
            server.send(tag, b"last words").wait()
        if not {is_collected}:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(server))
    """
    worker = rucx.Worker(settings={"TLS": transport}, progress_thread=True)
    listener = worker.listen("127.0.0.1:0")
    with running_script(client, listener.address) as child:
        endpoint = listener.accept().wait(PATIENCE)
        assert endpoint.recv(1, bytearray(LARGE)).wait(PATIENCE).nbytes == LARGE
        assert child.wait(PATIENCE) == 0
    for tag in range(100):
        assert endpoint.recv_bytes().wait(PATIENCE) == (tag, b"last words")
    ending = endpoint.disconnected().wait(PATIENCE)
    assert ending.status == ("NotConnected" if is_collected else "ConnectionReset")


def test_rucx_needs_neither_numpy_nor_torch():
    source = """
        import sys
        sys.modules.update(numpy=None, torch=None)
        import rucx
        assert "asyncio" not in sys.modules
        with rucx.Engine("127.0.0.1:0") as engine, rucx.Engine("127.0.0.1:0") as peer:
            ours, theirs = bytearray(2), peer.register(bytearray(b"abc"), "letters")
            engine.connect(peer.name)
            remote = engine.find_memory(peer.name, "letters").wait()
            engine.read(engine.register(ours), [0, 1], remote, range(2, 0, -1), 1).wait()
            print(ours.decode())
    """
    assert run_script(source) == "cb\n"
