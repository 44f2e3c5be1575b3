import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.ones(4)
work = dist.all_reduce(total, async_op=True)
total.sum()
work.wait()
dist.destroy_process_group()
