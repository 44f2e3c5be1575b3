"""Column and row layers that are sharded by hand. Each word after it is a variation."""

import sys

import torch
import torch.distributed as dist
from torch import nn

WORDS = set(sys.argv[1:])
WIDTH = 320 if "large" in WORDS else 16
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
gate, up, down = torch.randn(3, 2 * WIDTH, WIDTH) / WIDTH**0.5
norm_weight, batches = torch.rand(WIDTH) + 0.5, torch.randn(100, 6, WIDTH)


def linear(weight):
    layer = nn.Linear(*reversed(weight.shape), bias=False)
    layer.weight.data.copy_(weight)
    return layer


def all_reduce(tensor):
    op = dist.ReduceOp.AVG if "mean" in WORDS else dist.ReduceOp.SUM
    for _ in range(0 if "missing" in WORDS else 2 if "doubled" in WORDS else 1):
        dist.all_reduce(tensor, op)
    return tensor


class Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient if "missing-backward" in WORDS else all_reduce(gradient.clone())


class Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return all_reduce(x.clone())

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up = linear(torch.cat([gate.chunk(world)[rank], up.chunk(world)[rank]]))
        self.down = linear(down.T.chunk(world, dim=1)[rank])

    def forward(self, x):
        gated, lifted = self.gate_up(Enter.apply(x)).chunk(2, dim=-1)
        return Leave.apply(self.down(gated.sigmoid() * lifted))  # down


model = nn.Sequential(nn.LayerNorm(WIDTH), MLP(), nn.Dropout(0.5 * ("dropout" in WORDS)))
model[0].weight.data.copy_(norm_weight)
torch.manual_seed(rank if "seed-by-rank" in WORDS else 0)
if "train" in WORDS:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
else:
    # Called one by one, the sharded layers are the outermost modules.
    run = model[1].forward if "bare" in WORDS else model
    with torch.no_grad():
        for batch in batches:
            run(batch)
dist.destroy_process_group()
