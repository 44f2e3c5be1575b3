"""Process groups and futures, as the checker's taps need them."""

from typing import Any

import torch
import torch.distributed as dist

from graphfence.compat.hooks import hook


def _function(module: str, name: str) -> tuple[Any, str]:
    """The place of a function that a tap replaces."""
    hook(f"{module}:{name}")
    return hook(f"{module}:"), name


# The class of every future. The public one only derives from it.
Future: Any = hook("torch._C:Future")
# wait_all and collect_all both go through this.
COLLECT_ALL = _function("torch._C", "_collect_all")

# With these, wait_tensor waits in C++ on a handle that Python got from torch.distributed.
REGISTER_WORK = _function("torch._C._distributed_c10d", "_register_work")
registers_all_work = hook("torch._C._distributed_c10d:_allow_inflight_collective_as_graph_input")

# A batch gets its handle from the second of these, outside the dispatcher.
START_BATCH, END_BATCH = "_start_coalescing", "_end_coalescing"
hook("torch.distributed:ProcessGroup._start_coalescing")
hook("torch.distributed:ProcessGroup._end_coalescing")

# For uneven inputs, these launch an all-reduce whose handle goes to DDP's C++ code, or nowhere.
JOIN_SIGNALS = (
    "torch.distributed.algorithms.join:Join.notify_join_context",
    "torch.nn.parallel:DistributedDataParallel._check_global_requires_backward_grad_sync",
)

# Every new group, every store from an address, and the processes of torch.multiprocessing.spawn.
MAKE_GROUP = _function("torch.distributed.distributed_c10d", "_new_process_group_helper")
MAKE_STORE = _function("torch.distributed.rendezvous", "_create_c10d_store")
START_PROCESSES = _function("torch.multiprocessing.spawn", "start_processes")

# The dispatcher passes groups and handles as script objects.
unbox_group = hook("torch.distributed:ProcessGroup.unbox")
unbox_work = hook("torch.distributed:Work.unbox")
default_store = hook("torch.distributed.distributed_c10d:_get_default_store")
group_named = hook("torch.distributed.distributed_c10d:_resolve_process_group")


def backend_name(group: dist.ProcessGroup, device: torch.device) -> str:
    """A group may have one backend for each type of device."""
    return group._get_backend(device).name().lower()
