"""PyTorch's one-shot all-reduce over symmetric memory, for the few kilobytes of a decode step."""

import socket
import zlib

import torch
from torch import Tensor

from graphfence.compat.collectives import symmetric_memory
from graphfence.compat.cuda_driver import has_native_atomics
from graphfence.compat.custom_op import custom_op
from graphfence.distributed.group import Group
from graphfence.distributed.launch.gpus import visible_gpus
from graphfence.errors import GraphfenceError

_UNSEEN, _NO_ATOMICS, _NO_ANSWER = _LINK_FAULTS = (
    "symmetric memory needs every rank to see its peers' GPUs, and rank {} does not",
    "symmetric memory needs native atomics between GPUs, as over NVLink, and rank {}'s lacks them",
    "symmetric memory needs native atomics between GPUs, and rank {} could not ask NVIDIA's driver",
)


def sum_buffer(buffer: Tensor, batch: int, group_name: str) -> Tensor:
    """The sum of all ranks' first `batch` rows. No peer reads them any more when it has ended."""
    if torch.compiler.is_compiling():
        return one_shot_all_reduce(buffer, batch, group_name)
    return _one_shot(buffer, batch, group_name)


def _one_shot(buffer: Tensor, batch: int, group_name: str) -> Tensor:
    return torch.ops.symm_mem.one_shot_all_reduce(buffer[:batch], "sum", group_name)


# Opaque, because Inductor's own lowering moves the input into a buffer that it allocates.
@custom_op(lambda buffer, batch, _: buffer.new_empty((batch, *buffer.shape[1:])))
def one_shot_all_reduce(buffer: Tensor, batch: int, group_name: str) -> Tensor:
    return _one_shot(buffer, batch, group_name)


def symmetric_obstacle(group: Group, device: torch.device, may_share_gpu: bool) -> str | None:
    """Why this group cannot use symmetric memory, or None. All ranks ask, and get one answer.

    Ask before `verified_buffer`: its barrier spins on a peer's memory, and without native
    atomics it may spin for ever.
    """
    visible = [zlib.crc32(uuid.encode()) for uuid in visible_gpus()]
    index = device.index or 0
    own = [zlib.crc32(socket.gethostname().encode()), visible[index]]
    hosts, gpus = group.stack(torch.tensor(own, device=device)).T.tolist()
    if len(set(hosts)) > 1:
        return "symmetric memory does not reach across hosts"
    if len(set(gpus)) < len(gpus) and not may_share_gpu:
        return "symmetric memory gains nothing on a shared GPU"
    fault = _link_fault(index, set(gpus) - {visible[index]}, visible)
    code = torch.tensor(-1 if fault is None else _LINK_FAULTS.index(fault), device=device)
    for rank, found in enumerate(group.stack(code).tolist()):
        if found >= 0:
            return _LINK_FAULTS[found].format(rank)
    return None


def _link_fault(index: int, peers: set[int], visible: list[int]) -> str | None:
    if not peers <= set(visible):
        return _UNSEEN
    try:
        linked = all(has_native_atomics(index, visible.index(peer)) for peer in peers)
    except OSError:
        return _NO_ANSWER
    return None if linked else _NO_ATOMICS


def verified_buffer(shape: tuple[int, ...], group: Group, device: torch.device) -> Tensor:
    """A float32 symmetric buffer whose sums agree with NCCL's. All ranks raise, or none does."""
    assert group.name is not None
    buffer = None
    try:
        buffer = symmetric_memory().empty(shape, dtype=torch.float32, device=device)
        symmetric_memory().rendezvous(buffer, group.name)
        reason = "a peer could not map it"
    except RuntimeError as error:
        buffer, reason = None, str(error).splitlines()[0]
    if not _everywhere(buffer is not None, group, device):
        raise GraphfenceError(f"symmetric memory is not available: {reason}")
    assert buffer is not None
    generator = torch.Generator(device).manual_seed(group.rank)
    agrees = True
    for batch in (1, shape[0]):
        # Whole numbers, whose sum does not depend on the order.
        buffer.random_(-1000, 1000, generator=generator)
        agrees &= torch.equal(group.sum(buffer[:batch]), sum_buffer(buffer, batch, group.name))
    if not _everywhere(agrees, group, device):
        raise GraphfenceError("the one-shot all-reduce over symmetric memory disagrees with NCCL")
    return buffer


def _everywhere(fact: bool, group: Group, device: torch.device) -> bool:
    return bool(group.stack(torch.tensor([int(fact)], device=device)).all())
