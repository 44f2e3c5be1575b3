"""Splits the columns of every expert, where transformers stacks their weights in one layer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from graphfence.distributed.group import Group
from graphfence.distributed.plan import split
from graphfence.errors import InputError
from graphfence.sharding.gradients import fan_out, sum_shards

_UP = {"gate_up_proj", "gate_up_proj_bias", "up_proj", "up_proj_bias"}
_DOWN, _DOWN_BIAS = "down_proj", "down_proj_bias"


def expert_shards(experts: nn.Module, rank: int, ranks: int) -> dict[str, Tensor]:
    """One rank's part of each parameter. The ranks' outputs add up to the whole layer's."""
    whole = {name: weight.detach() for name, weight in experts.named_parameters()}
    if unknown := sorted(whole.keys() - _UP - {_DOWN, _DOWN_BIAS}):
        raise InputError(f"graphfence cannot split these experts' {unknown[0]}")
    if _DOWN not in whole or whole[_DOWN].ndim != 3 or not whole[_DOWN].is_floating_point():
        raise InputError(f"these experts have no plain stacked {_DOWN}")
    # Llama 4's experts do not state their layout.
    transposed = getattr(experts, "is_transposed", True)
    inputs, outputs = (1, 2) if transposed else (2, 1)
    width = whole[_DOWN].shape[inputs]
    # The grouped GEMM needs rows of a multiple of 16 bytes.
    unit = 8 if width % 8 == 0 else 1
    if width // unit < ranks:
        raise InputError(f"{ranks} ranks are too many for experts of {width} columns")
    part = split(width, ranks, unit)[rank]
    own = torch.arange(part.start, part.stop, device=whole[_DOWN].device)
    if getattr(experts, "is_concatenated", True):
        gated = torch.cat([own, own + width])
    else:
        gated = torch.stack([2 * own, 2 * own + 1], dim=1).flatten()
    shards = {_DOWN: whole[_DOWN].index_select(inputs, own)}
    for name in _UP & whole.keys():
        columns = gated if name.startswith("gate") else own
        shards[name] = whole[name].index_select(1 if name.endswith("bias") else outputs, columns)
    if _DOWN_BIAS in whole:
        shards[_DOWN_BIAS] = whole[_DOWN_BIAS] * (rank == 0)
    return shards


def split_experts(experts: nn.Module, group: Group) -> None:
    for name, shard in expert_shards(experts, group.rank, group.size).items():
        # The first rank alone adds the last bias, so the others' zeros must not be trained.
        trained = getattr(experts, name).requires_grad and (name != _DOWN_BIAS or group.rank == 0)
        setattr(experts, name, nn.Parameter(shard, trained))
    experts.register_forward_pre_hook(partial(_enter, group), with_kwargs=True)
    experts.register_forward_hook(partial(_leave, group))


def _enter(group: Group, _: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    def shared(value: Any) -> Any:
        return fan_out(value, group) if isinstance(value, Tensor) else value

    return tuple(map(shared, args)), {name: shared(value) for name, value in kwargs.items()}


def _leave(group: Group, _: nn.Module, __: tuple, output: Tensor) -> Tensor:
    return sum_shards(output, group)
