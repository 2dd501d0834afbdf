"""The back end on torch's own CUDA tensors and streams. The ranks share GPU 0."""

import os
import signal
import warnings
from datetime import timedelta

import pytest
import ranks
import test_torch_collectives as collectives
import test_torch_training as training
import torch
import torch.distributed as dist

pytestmark = pytest.mark.gpu

GPU = "cuda:0"
# A kernel that sleeps for this many cycles is still running when the next call is made.
CYCLES = 50_000_000


def forms(rank, size, allocator):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = allocator
    warnings.simplefilter("ignore", FutureWarning)
    gloo = dist.new_group(backend="gloo")
    for name in collectives.ANY_SHAPE + collectives.BY_ROWS:
        shapes = [(5,), (300, 701)] + [(3, 0)] * (name in collectives.ANY_SHAPE)
        for shape in shapes:
            collectives.compare(gloo, name, torch.float32, shape, device=GPU)


@pytest.mark.parametrize(
    ("size", "transport", "allocator"),
    [
        (1, None, ""),
        (3, None, ""),
        (2, "tcp", ""),
        (2, None, "expandable_segments:True"),
    ],
)
def test_every_form_gives_what_gloo_gives(size, transport, allocator):
    ranks.run(size, forms, allocator, transport=transport)


def reductions(rank, size):
    gloo = dist.new_group(backend="gloo")
    pairs = [(dtype, dist.ReduceOp.SUM) for dtype in collectives.TYPES]
    pairs += [(torch.bfloat16, op) for op in collectives.ARITHMETIC]
    pairs += [(torch.int32, op) for op in collectives.BITWISE]
    for dtype, op in pairs:
        collectives.compare(gloo, "all_reduce", dtype, (9001,), op, GPU)


def test_reductions_give_what_gloo_gives():
    ranks.run(2, reductions)


def in_stream_order(rank, size):
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        for count in (1, 1 << 22):
            with torch.cuda.stream(stream):
                data = torch.zeros(count, device=GPU)
                torch.cuda._sleep(CYCLES)
                data += rank + 1
                dist.all_reduce(data)
                torch.cuda._sleep(CYCLES)
                data *= 2
                work = dist.all_reduce(data, async_op=True)
                doubled = work.get_future().then(lambda done: 2 * done.value()[0])
                work.wait()
                assert data.unique().tolist() == [12]
                assert doubled.wait().unique().tolist() == [24]

                torch.cuda._sleep(CYCLES)
                data.fill_(rank)
                (dist.recv if rank else dist.send)(data, 1 - rank)
                assert data.unique().tolist() == [0]


def test_an_operation_follows_the_kernels_of_the_current_stream():
    ranks.run(2, in_stream_order)


def between_new_kernels(rank, size):
    """Loading a kernel, and freeing memory, make the driver wait for the kernels that run."""
    data = torch.ones(1 << 20, device=GPU)
    first_uses = [torch.erfinv, torch.cumsum, torch.sort]
    for function in first_uses:
        work = dist.all_reduce(data, async_op=True)
        function(torch.ones(9, device=GPU), *[0] * (function is not torch.erfinv))
        torch.empty(64 << 20, device=GPU)
        torch.cuda.empty_cache()
        work.wait()
    assert data.unique().tolist() == [size ** len(first_uses)]


def test_a_collective_ends_while_the_program_waits_for_the_driver():
    ranks.run(2, between_new_kernels)


def failing(rank, size, how):
    data = torch.ones(1 << 20, device=GPU)
    dist.all_reduce(data)
    if rank == 1:
        ranks.wait_for("issued")
        if how == "has died":
            os.kill(os.getpid(), signal.SIGKILL)
        return ranks.wait_for("failed")
    if how == "timeout":
        dist.group.WORLD.set_timeout(timedelta(milliseconds=200))
    work = dist.all_reduce(data, async_op=True)
    ranks.announce("issued")
    with pytest.raises(dist.DistBackendError, match=how):
        work.wait()
    # The GPU is released, and still works.
    torch.cuda.synchronize()
    assert torch.ones(3, device=GPU).sum() == 3
    ranks.announce("failed")


@pytest.mark.parametrize(("how", "killed"), [("has died", [1]), ("timeout", [])])
def test_a_failure_is_reported_and_releases_the_gpu(how, killed):
    ranks.run(2, failing, how, killed=killed)


def train(rank, size, job):
    torch.cuda.set_device(GPU)
    torch.zeros(1, device=GPU)
    training.on_both(rank, size, job, GPU, tolerance=2e-3)


@pytest.mark.parametrize("job", training.JOBS)
def test_training_gives_what_gloo_gives_on_the_cpu(job):
    ranks.run(2, train, job, joins=False)
