"""Trains a small model with DistributedDataParallel over rucx.

torchrun --standalone --nproc-per-node 2 train_ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn

import rucx.torch  # noqa: F401


def main() -> None:
    dist.init_process_group(backend="rucx")
    torch.manual_seed(dist.get_rank())
    layers = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

    losses = []
    for _ in range(100):
        inputs = torch.randn(32, 16)  # Each rank has data of its own.
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    ends = torch.tensor([losses[0], losses[-1]])
    dist.all_reduce(ends, dist.ReduceOp.AVG)
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    of_rank_0 = weights.clone()
    dist.broadcast(of_rank_0, src=0)
    if dist.get_rank() == 0:
        print(f"loss {ends[0]:.3f} -> {ends[1]:.3f} on {dist.get_world_size()} ranks")
    dist.destroy_process_group()
    if not (ends[1] < ends[0] / 10 and torch.equal(weights, of_rank_0)):
        raise SystemExit("the model has not learned, or differs between the ranks")


if __name__ == "__main__":
    main()
