"""A compiled tensor-parallel stack on CUDA. With `defect`, PyTorch 2.2's defect is put back."""

import os
import sys

import torch
import torch.distributed as dist

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
ops, group = torch.ops._c10d_functional, dist.group.WORLD.group_name
dist.all_reduce(torch.ones(1, device="cuda"))
if "defect" in sys.argv:
    # Nothing orders the caller's stream after the warm-up stream of CUDA graph trees.
    ordered = torch.cuda.Stream.wait_stream
    torch.cuda.Stream.wait_stream = lambda self, other: (
        None if self == torch.cuda.default_stream() else ordered(self, other)
    )
torch.manual_seed(0)
weight = (torch.randn(64, 64) / 8).chunk(world)[rank].cuda()


@torch.compile
def stack(x):
    for _ in range(4):
        x = ops.wait_tensor(ops.all_reduce(x.chunk(world, dim=1)[rank] @ weight, "sum", group))
    return x


with torch.no_grad():
    print(sum(stack(x).sum() for x in torch.randn(5, 4, 64).cuda()))
torch.cuda.synchronize()
torch.compiler.reset()
dist.destroy_process_group()
