"""Correct as written and right in eager, yet wrong in many compiled calls.

graphfence check --ranks 2 examples/inductor_wait_on_view.py
"""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
ops, group = torch.ops._c10d_functional, dist.group.WORLD.group_name


def step(x, w):
    gathered = ops.all_gather_into_tensor(x @ w, world, group)
    other = (x @ w.t()) @ w
    return other @ ops.wait_tensor(gathered.view(64, -1))


torch.manual_seed(rank)
x, w = torch.randn(64, 64), torch.randn(64, 64)
expected, compiled = step(x, w), torch.compile(step)
wrong = sum(not torch.allclose(compiled(x, w), expected, rtol=1e-3, atol=0.1) for _ in range(50))
print(f"rank {rank}: {wrong} of 50 compiled calls differ from eager\n", end="")
dist.destroy_process_group()
