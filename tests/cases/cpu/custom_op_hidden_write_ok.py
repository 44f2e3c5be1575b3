"""Wraps an all-reduce in a custom op that is declared to leave its argument alone, and compiles its caller."""
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
library = torch.library.Library("fixed", "DEF")
library.define("summed(Tensor x) -> Tensor")
library.impl("summed", torch.empty_like, "Meta")


@torch.library.impl(library, "summed", "CPU")
def summed(x):
    x = x.clone()
    dist.all_reduce(x)
    return x


def step(x, w):
    total = torch.ops.fixed.summed(x @ w)
    return total + (x + 1) @ w


x, w = torch.full((16, 16), 3.0), torch.eye(16)
correct = (torch.compile(step)(x, w) == 3 * world + 4).all()
print(f"rank {rank} correct={bool(correct)}\n", end="", flush=True)
dist.destroy_process_group()
