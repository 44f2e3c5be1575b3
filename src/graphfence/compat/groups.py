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

# What torch.jit.wait calls.
JIT_WAIT = _function("torch._C", "wait")
# DDP hands these futures of a buffer hook to C++, which waits for them with its buckets.
POST_BACKWARD = hook("torch.distributed:Reducer"), "_install_post_backward_futures"
hook("torch.distributed:Reducer._install_post_backward_futures")

# The class of ProcessGroupGloo and its like, and the methods of it or of ProcessGroup that launch.
# Not every version has all of them.
Backend: Any = hook("torch._C._distributed_c10d:Backend")
LAUNCH_METHODS = [
    "allreduce",
    "allreduce_coalesced",
    "broadcast",
    "reduce",
    "allgather",
    "_allgather_base",
    "all_gather_single",
    "all_gather_single_coalesced",
    "allgather_coalesced",
    "gather",
    "gather_single",
    "gather_into_tensor",
    "scatter",
    "allgather_into_tensor_coalesced",
    "reduce_scatter",
    "_reduce_scatter_base",
    "reduce_scatter_single",
    "reduce_scatter_single_coalesced",
    "reduce_scatter_tensor_coalesced",
    "alltoall",
    "alltoall_base",
    "all_to_all_single",
    "send",
    "recv",
    "recv_anysource",
    "barrier",
]
# The handle of symmetric memory, and its methods that make a tensor of another rank's.
SymmetricMemory: Any = hook("torch._C._distributed_c10d:_SymmetricMemory")
PEERS_MEMORY = [
    name for name in ("get_buffer", "get_remote_tensor") if hasattr(SymmetricMemory, name)
]
# A call inside a coalesced block, with its `op`, `tensor` and `redop`.
DeferredCall: Any = hook("torch.distributed.distributed_c10d:_CollOp")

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


def collectives_started(group: dist.ProcessGroup) -> int:
    """How many collectives this rank has started in a group. Only Gloo and NCCL count them."""
    return group._get_sequence_number_for_group()  # type: ignore[attr-defined]


def is_flat_shard(parameter: torch.Tensor) -> bool:
    """Whether the first FSDP has made it a part of its flat parameter."""
    return any(getattr(parameter, mark, False) for mark in ("_is_flat_param", "_fsdp_flattened"))
