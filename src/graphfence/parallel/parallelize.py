"""`parallelize`: swaps the layers of a user's module for this rank's shards of them."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.utils.parametrize import is_parametrized

from graphfence.errors import InputError
from graphfence.parallel.group import Group
from graphfence.parallel.layers import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from graphfence.parallel.plan import split
from graphfence.parallel.replicas import same_as_peers

M = TypeVar("M", bound=nn.Module)
Sharded = ColumnParallelLinear | RowParallelLinear | VocabParallelEmbedding

_OPTIONS = {
    "column": {"heads", "fused"},
    "row": {"heads"},
    "gather": set(),
    "vocabulary": set(),
    "count": {"heads"},
}


@dataclass(frozen=True, slots=True)
class _Rule:
    style: str
    heads: int | None = None
    fused: int | Sequence[int] = 1


def parallelize(
    module: M, plan: Mapping[str, str | Mapping[str, Any]], *, group: ProcessGroup | None = None
) -> M:
    """Shards `module` in place and returns it. Every rank must start from the same weights.

    `plan` maps names, in which `*` stands for any one part, to a style: "column", "row",
    "gather" (columns, joined again), "vocabulary", or "count" for an integer attribute that
    counts sharded features. `{"style": ..., "heads": n}` keeps n equal blocks whole, and
    `"fused"` gives the number, or the widths, of the projections that one column layer holds.
    If the plan is refused, `module` is unchanged.
    """
    if not isinstance(module, nn.Module) or not isinstance(plan, Mapping):
        raise InputError("parallelize takes a module, and a dict from layer names to styles")
    ranks = Group.of(group)
    made: dict[nn.Module, Sharded] = {}
    changes: list[tuple[nn.Module, str, Sharded | int]] = []
    for name, rule in _rules(module, plan).items():
        path, _, attribute = name.rpartition(".")
        owner = module.get_submodule(path)
        whole = getattr(owner, attribute)
        try:
            if rule.style == "count":
                changes.append((owner, attribute, len(_part(whole, rule.heads, ranks))))
                continue
            _check_replaceable(whole, owner, rule.style)
            if whole not in made:
                made[whole] = _shard(whole, rule, ranks)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        changes.append((owner, attribute, made[whole]))

    if ranks.size > 1 and not same_as_peers(made, group):
        warnings.warn(
            "the ranks hold different weights, so their shards do not add up to any rank's "
            "module: seed or load all ranks alike before parallelize",
            stacklevel=2,
        )
    for owner, attribute, value in changes:
        setattr(owner, attribute, value)
    _keep_ties(module, made)
    _avoid_fast_paths(module)
    return module


def _rules(module: nn.Module, plan: Mapping[str, str | Mapping[str, Any]]) -> dict[str, _Rule]:
    layers = dict(module.named_modules(remove_duplicate=False))
    counts = [
        f"{path}.{name}".removeprefix(".")
        for path, layer in layers.items()
        for name, value in vars(layer).items()
        if type(value) is int
    ]
    rules: dict[str, _Rule] = {}
    for pattern, entry in plan.items():
        rule = _parse(pattern, entry)
        kind, names = ("integer", counts) if rule.style == "count" else ("layer", layers)
        matched = [name for name in names if name and _matches(name, pattern)]
        if not matched:
            raise InputError(f"{pattern!r} names no {kind} of this module: see named_modules()")
        for name in matched:
            if rules.setdefault(name, rule) != rule:
                raise InputError(f"{name} is given two styles: narrow the pattern {pattern!r}")
    return rules


def _parse(pattern: str, entry: str | Mapping[str, Any]) -> _Rule:
    fields = dict(entry) if isinstance(entry, Mapping) else {"style": entry}
    style = fields.pop("style", None)
    if not isinstance(style, str) or style not in _OPTIONS:
        raise InputError(f"{pattern!r} has the style {style!r}: use one of {', '.join(_OPTIONS)}")
    for option, value in fields.items():
        numbers = value if option == "fused" and isinstance(value, list | tuple) else [value]
        if option not in _OPTIONS[style]:
            raise InputError(f"{pattern!r}: the style {style} has no option {option!r}")
        if not all(isinstance(number, int) and number > 0 for number in numbers):
            raise InputError(f"{pattern!r}: {option} is {value!r}, but must be a positive integer")
    return _Rule(style, **fields)


def _matches(name: str, pattern: str) -> bool:
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))


def _is_conv1d(layer: nn.Module) -> bool:
    """transformers' linear layer with a transposed weight. By name, to spare the import."""
    return (type(layer).__module__, type(layer).__name__) == (
        "transformers.pytorch_utils",
        "Conv1D",
    )


def _check_replaceable(layer: nn.Module, owner: nn.Module, style: str) -> None:
    """Refuses a layer that does more than its shard would, since the result would be wrong."""
    plain = nn.Embedding if style == "vocabulary" else nn.Linear
    if type(layer).forward is not plain.forward and not (plain is nn.Linear and _is_conv1d(layer)):
        raise InputError(f"a {type(layer).__name__}, but {style} takes a plain {plain.__name__}")
    if isinstance(owner, nn.MultiheadAttention):
        raise InputError("MultiheadAttention reads this weight itself: leave it out of the plan")
    if is_parametrized(layer) or layer._forward_hooks or layer._forward_pre_hooks:
        raise InputError("its hooks or parametrizations would be lost: add them after sharding")
    if getattr(layer, "max_norm", None) or getattr(layer, "scale_grad_by_freq", False):
        raise InputError("max_norm and scale_grad_by_freq are not supported: leave it whole")


def _part(features: int, heads: int | None, group: Group, start: int = 0) -> range:
    blocks = heads or features
    if features % blocks:
        raise InputError(f"{features} features do not divide into {heads} heads")
    if blocks < group.size:
        what = "heads" if heads else "features"
        raise InputError(f"{group.size} ranks, but {blocks} {what}: use {blocks} ranks or fewer")
    part = split(features, group.size, features // blocks)[group.rank]
    return range(start + part.start, start + part.stop)


def _fused_parts(features: int, rule: _Rule, group: Group) -> list[range]:
    fused = rule.fused
    widths = [features // fused] * fused if isinstance(fused, int) else fused
    if sum(widths) != features:
        raise InputError(f"{features} features are not fused={fused} projections")
    starts = accumulate(widths, initial=0)
    return [_part(width, rule.heads, group, at) for width, at in zip(widths, starts, strict=False)]


def _shard(whole: Any, rule: _Rule, group: Group) -> Sharded:
    weight = whole.weight.t() if _is_conv1d(whole) else whole.weight
    rows, columns = weight.shape
    place = {"group": group, "device": weight.device, "dtype": weight.dtype}
    shard: Sharded
    if rule.style == "vocabulary":
        shard = VocabParallelEmbedding(rows, columns, **place)
        shard.load(weight)
        if whole.padding_idx is not None:
            shard.register_forward_hook(partial(_freeze_padding, whole.padding_idx))
    else:
        biased = whole.bias is not None
        if rule.style == "row":
            part = _part(columns, rule.heads, group)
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


def _keep_ties(module: nn.Module, made: Mapping[nn.Module, Sharded]) -> None:
    """Layers that shared a weight share its shard, where they hold the same part of it."""
    first: dict[object, Sharded] = {}
    held = {id(parameter): name for name, parameter in module.named_parameters()}
    for whole, shard in made.items():
        twin = first.setdefault(id(whole.weight), shard)
        if _region(twin) == _region(shard) and id(whole.weight) not in held:
            shard.weight = twin.weight
        else:
            warnings.warn(
                f"{held.get(id(whole.weight), 'a weight')} is no longer tied, which matters for "
                "training: shard all layers that share it alike (vocabulary and gather)",
                stacklevel=3,
            )


def _region(shard: Sharded) -> tuple[bool, tuple[range, ...]]:
    parts = shard.parts if isinstance(shard, ColumnParallelLinear) else (shard.part,)
    return isinstance(shard, RowParallelLinear), parts


def _avoid_fast_paths(module: nn.Module) -> None:
    """torch's fused encoder layer reads its linear layers' weights and never calls them."""
    for layer in module.modules():
        if isinstance(layer, nn.TransformerEncoderLayer):
            layer.activation_relu_or_gelu = 0
        elif isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False
