"""Each way of training in parallel gives the losses that it gives on Gloo."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

MANUAL = Path(__file__).parents[3] / "docs/python.md"
EXAMPLE = Path(__file__).parents[2] / "examples/train_ddp.py"


# Where the jobs run. They draw their random numbers on the CPU, so that any device gets the same.
device = torch.device("cpu")


def layers():
    return nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 8)).to(device)


def train(model, seed=None, batch=lambda: torch.randn(4, 8), steps=5):
    torch.manual_seed(dist.get_rank() if seed is None else seed)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.02), []
    for _ in range(steps):
        loss = (model(batch().to(device)) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def ddp():
    model = nn.Sequential(layers(), nn.BatchNorm1d(8)).to(device)
    return train(DistributedDataParallel(model, bucket_cap_mb=0.0005))


def ddp_with_uneven_inputs():
    model = DistributedDataParallel(layers(), find_unused_parameters=True)
    with model.join():
        losses = train(model, steps=3 + 2 * dist.get_rank())
    return losses + train(model)


def ddp_with_sparse_gradients():
    model = nn.Sequential(nn.Embedding(50, 8, sparse=True), layers()).to(device)
    return train(DistributedDataParallel(model), batch=lambda: torch.randint(50, (6,)))


def ddp_with_fp16_hook():
    model = DistributedDataParallel(layers())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return train(model)


def ddp_with_power_sgd():
    # Wherever there is a GPU, the hook has CUDA synchronise the tensor's device, even the CPU.
    synchronize = torch.cuda.synchronize
    torch.cuda.synchronize = lambda on=None: (
        on == torch.device("cpu") or synchronize(on)
    )
    model = DistributedDataParallel(layers())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return train(model)


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    model, mesh = layers(), init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return train(model) + model[0].weight.full_tensor().flatten().tolist()


def tensor_parallel():
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    return train(parallel.parallelize_module(layers(), mesh, plan), seed=1)


def dtensor():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh = init_device_mesh(device.type, (1, dist.get_world_size()))
    left = distribute_tensor(torch.randn(5, 6), mesh, [Replicate(), Shard(1)])
    right = distribute_tensor(torch.randn(6, 7), mesh, [Replicate(), Shard(0)])
    product = (left @ right).redistribute(mesh, [Replicate(), Shard(0)])
    product = product.redistribute(mesh, [Replicate(), Shard(1)])
    return product.full_tensor().flatten().tolist()


def pipeline():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, size = dist.get_rank(), dist.get_world_size()
    model = [layers() for _ in range(size)][rank]
    stage = PipelineStage(model, rank, size, device)
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        inputs = torch.randn(8, 8).to(device)
        optimizer.zero_grad()
        if rank == 0:
            schedule.step(inputs)
        else:
            schedule.step(target=-inputs)
        optimizer.step()
    return model[0].weight.flatten().tolist()


def compiled():
    @torch.compile(backend="aot_eager")
    def total(tensor):
        dist.all_reduce(doubled := 2 * tensor)
        return doubled + 1

    return total(torch.arange(3.0, device=device) + dist.get_rank()).tolist()


def on_both(rank, size, job, device_of_rucx="cpu", tolerance=1e-6):
    global device
    results = []
    for backend, name in [("gloo", "cpu"), ("rucx", device_of_rucx)]:
        device = torch.device(name)
        ranks.join(rank, size, backend)
        torch.manual_seed(0)
        results.append(job())
        dist.barrier()
        dist.destroy_process_group()
    assert len(set(results[0])) > 1
    torch.testing.assert_close(results[1], results[0], rtol=tolerance, atol=tolerance)


JOBS = [
    ddp,
    ddp_with_uneven_inputs,
    ddp_with_sparse_gradients,
    ddp_with_fp16_hook,
    ddp_with_power_sgd,
    fsdp2,
    tensor_parallel,
    dtensor,
    pipeline,
    compiled,
]


@pytest.mark.parametrize("job", JOBS)
def test_the_results_are_gloos(job):
    ranks.run(2, on_both, job, joins=False)


def test_the_example_learns_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, EXAMPLE], capture_output=True, text=True, timeout=600, check=False
    )
    assert done.returncode == 0, done.stderr
    assert "on 2 ranks" in done.stdout


def as_launched(rank, size, port, program):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    exec(program, {})  # noqa: S102


def test_the_program_of_the_manual_runs():
    blocks = re.findall(
        r"^```python\n(.*?)^```", MANUAL.read_text(), re.DOTALL | re.MULTILINE
    )
    (program,) = [block for block in blocks if "init_process_group" in block]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    ranks.run(3, as_launched, port, program, joins=False)
