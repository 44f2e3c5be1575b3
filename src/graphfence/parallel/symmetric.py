"""PyTorch's one-shot all-reduce over symmetric memory, for the few kilobytes of a decode step."""

import torch
from torch import Tensor

from graphfence.compat.collectives import symmetric_memory
from graphfence.compat.custom_op import custom_op
from graphfence.errors import GraphfenceError
from graphfence.parallel.group import Group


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
