"""Data-parallel training by hand, with gradient accumulation. Each word after it is a variation."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn

WORDS = set(sys.argv[1:])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
if "unseeded" not in WORDS:
    torch.manual_seed(rank if "seed-by-rank" in WORDS else 0)


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


middle = {"batch-norm": nn.BatchNorm1d(32), "dropout": nn.Dropout(0.3), "noise": Noise()}
middle = next((layer for word, layer in middle.items() if word in WORDS), nn.LayerNorm(32))
dtype = torch.bfloat16 if "bfloat16" in WORDS else torch.float32
model = nn.Sequential(nn.Linear(8, 32), middle, nn.ReLU(), nn.Linear(32, 1)).to(dtype)
rate = 1e-5 * world if "rate-by-ranks" in WORDS else 1e-2
optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
# With fewer ranks, each makes up for it with more micro-batches.
micro_batches = 4 // world if "accumulate" in WORDS else 1
data = torch.randn(3, 32, 9, generator=torch.Generator().manual_seed(1)).to(dtype)

for batch in data:
    own = batch[rank::world] if "interleaved" in WORDS else batch.chunk(world)[rank]
    for micro_batch in own.chunk(micro_batches):
        loss = nn.functional.mse_loss(model(micro_batch[:, :8]), micro_batch[:, 8:])
        (loss if "unscaled" in WORDS else loss / micro_batches).backward()
    for name, parameter in model.named_parameters():
        if not ("missing-reduce" in WORDS and name == "3.weight"):
            dist.all_reduce(parameter.grad)
            parameter.grad /= 1 if "sum" in WORDS else world
    if world == 2 and rank == 1 and "crash" in WORDS:
        raise ValueError("this rank count is not supported")
    if world == 2 and rank == 1 and "hang" in WORDS:
        time.sleep(3600)
    optimizer.step()  # step
    optimizer.zero_grad()
dist.destroy_process_group()
