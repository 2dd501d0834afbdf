"""Forks pairs of ranks that end in the interpreter's ordinary exit, with no clean-up."""

import atexit
import faulthandler
import os
import sys
import tempfile
import threading
import time
import traceback

import torch
import torch._dynamo  # DDP would import it in each rank.
import torch.distributed as dist

# These run after any hook that importing rucx registers.
early_hooks = []
atexit.register(lambda: [hook() for hook in early_hooks])

import rucx.torch  # noqa: F401


def last_send_arrives(rank):
    if rank == 0:
        dist.send(torch.ones(1000), 1)
    else:
        time.sleep(0.3)
        dist.recv(message := torch.empty(1000), 0)
        assert message.sum() == 1000


def futures_are_pending(rank):
    futures = [dist.irecv(torch.empty(9), 1 - rank).get_future() for _ in range(9)]
    futures[0].then(lambda _: time.sleep(0.2))
    if rank == 0:
        dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future()


def a_daemon_thread_waits(rank):
    def listen():
        try:
            dist.recv(torch.empty(1))
        except dist.DistBackendError:
            pass

    threading.Thread(target=listen, daemon=True).start()
    time.sleep(0.2)


def a_model_is_alive(rank):
    global model
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    model(torch.ones(2)).sum().backward()


def an_exception_is_unhandled(rank):
    dist.isend(torch.ones(1 << 20), 1 - rank)
    try:
        sys.exit(0)
    finally:
        dist.destroy_process_group()


def a_forked_child_exits(rank):
    future = dist.irecv(torch.empty(1), 1 - rank).get_future()
    if (child := os.fork()) == 0:
        dist.destroy_process_group()
        return
    assert os.waitpid(child, 0)[1] == 0
    dist.send(torch.ones(1), 1 - rank)
    assert future.wait()[0] == 1


def an_exit_hook_uses_the_group(rank):
    def add_up():
        try:
            future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
            assert future.then(lambda done: done.value()[0]).wait() == 2
            dist.barrier()
        except BaseException:  # noqa: BLE001 - a hook's exception leaves the status alone
            traceback.print_exc()
            os._exit(1)

    early_hooks.append(add_up)


def fork_rank(scenario, rank, path):
    if child := os.fork():
        return child
    faulthandler.enable()
    store = dist.FileStore(path, -1)
    dist.init_process_group("rucx", store=store, rank=rank, world_size=2)
    scenario(rank)
    sys.exit(0)


torch.set_num_threads(1)
for scenario in (
    last_send_arrives,
    futures_are_pending,
    a_daemon_thread_waits,
    a_model_is_alive,
    an_exception_is_unhandled,
    a_forked_child_exits,
    an_exit_hook_uses_the_group,
):
    # A context manager would remove the file in each child too.
    descriptor, path = tempfile.mkstemp()
    children = [fork_rank(scenario, rank, path) for rank in range(2)]
    statuses = [os.waitpid(child, 0)[1] for child in children]
    os.close(descriptor)
    os.unlink(path)
    print(scenario.__name__, statuses if any(statuses) else "exited", flush=True)
