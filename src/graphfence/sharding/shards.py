"""Builds this rank's shard of one layer of a user's module, from its entry in the plan."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from graphfence.distributed.group import Group
from graphfence.distributed.plan import split
from graphfence.errors import InputError
from graphfence.sharding.layers import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)

Sharded = ColumnParallelLinear | RowParallelLinear | VocabParallelEmbedding


@dataclass(frozen=True, slots=True)
class Rule:
    """One entry of a plan. This rank keeps the heads in `held`, or by default an even share."""

    style: str
    heads: int | None = None
    fused: int | Sequence[int] = 1
    held: range | None = None


def matches(name: str, pattern: str) -> bool:
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))


def _is_conv1d(layer: nn.Module) -> bool:
    """Whether it is transformers' transposed linear layer. Its name is used to avoid the import."""
    return (type(layer).__module__, type(layer).__name__) == (
        "transformers.pytorch_utils",
        "Conv1D",
    )


def check_replaceable(layer: nn.Module, owner: nn.Module, style: str, scaled: bool = False) -> None:
    """Refuses a layer that does more than its shard would, since the result would be wrong."""
    plain = nn.Embedding if style == "vocabulary" else nn.Linear
    known = _is_conv1d(layer) if plain is nn.Linear else scaled
    if type(layer).forward is not plain.forward and not known:
        raise InputError(f"a {type(layer).__name__}, but {style} takes a plain {plain.__name__}")
    if isinstance(owner, nn.MultiheadAttention):
        raise InputError("MultiheadAttention reads this weight itself: leave it out of the plan")
    if is_parametrized(layer) or layer._forward_hooks or layer._forward_pre_hooks:
        raise InputError("its hooks or parametrizations would be lost: add them after sharding")
    if getattr(layer, "max_norm", None) or getattr(layer, "scale_grad_by_freq", False):
        raise InputError("max_norm and scale_grad_by_freq are not supported: leave it whole")


def part_of(features: int, rule: Rule, group: Group, start: int = 0) -> range:
    heads = rule.heads
    blocks = heads or features
    if features % blocks:
        raise InputError(f"{features} features do not divide into {heads} heads")
    if rule.held is None and blocks < group.size:
        what = "heads" if heads else "features"
        raise InputError(f"{group.size} ranks, but {blocks} {what}: use {blocks} ranks or fewer")
    held, width = rule.held or split(blocks, group.size)[group.rank], features // blocks
    return range(start + held.start * width, start + held.stop * width)


def _fused_parts(features: int, rule: Rule, group: Group) -> list[range]:
    fused = rule.fused
    widths = [features // fused] * fused if isinstance(fused, int) else fused
    if sum(widths) != features:
        raise InputError(f"{features} features are not fused={fused} projections")
    starts = accumulate(widths, initial=0)
    return [part_of(width, rule, group, at) for width, at in zip(widths, starts, strict=False)]


def shard_of(
    whole: Any,
    rule: Rule,
    group: Group,
    embedding: type[VocabParallelEmbedding] = VocabParallelEmbedding,
) -> Sharded:
    weight = whole.weight.t() if _is_conv1d(whole) else whole.weight
    rows, columns = weight.shape
    place = {"group": group, "device": weight.device, "dtype": weight.dtype}
    shard: Sharded
    if rule.style == "vocabulary":
        shard = embedding(rows, columns, **place)
        shard.load(weight)
        if whole.padding_idx is not None:
            shard.register_forward_hook(partial(_freeze_padding, whole.padding_idx))
    else:
        biased = whole.bias is not None
        if rule.style == "row":
            part = part_of(columns, rule, group)
            shard = RowParallelLinear(columns, rows, biased, part=part, **place)
        elif rule.style == "column":
            parts = _fused_parts(rows, rule, group)
            shard = ColumnParallelLinear(columns, rows, biased, parts=parts, **place)
        else:
            shard = ColumnParallelLinear(columns, rows, biased, gather_output=True, **place)
        shard.load(weight, whole.bias)
    for name, parameter in shard.named_parameters():
        parameter.requires_grad_(getattr(whole, name).requires_grad)
    return shard.train(whole.training)


def _freeze_padding(padding: int, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    if not output.requires_grad:
        return output
    return torch.where((inputs[0] == padding)[..., None], output.detach(), output)
