"""`parallelize`: swaps the layers of a user's module for this rank's shards of them."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

from torch import nn
from torch.distributed import ProcessGroup

from graphfence.distributed.group import Group
from graphfence.errors import InputError
from graphfence.sharding.automatic import shard_by_own_plan
from graphfence.sharding.replicas import require_same_weights
from graphfence.sharding.shards import (
    Rule,
    Sharded,
    check_replaceable,
    matches,
    part_of,
    shard_of,
)
from graphfence.sharding.ties import keep_ties

M = TypeVar("M", bound=nn.Module)

_OPTIONS = {
    "column": {"heads", "fused"},
    "row": {"heads"},
    "gather": set(),
    "vocabulary": set(),
    "count": {"heads"},
}


def parallelize(
    module: M,
    plan: Mapping[str, str | Mapping[str, Any]] | None = None,
    *,
    group: ProcessGroup | None = None,
) -> M:
    """Shards `module` in place and returns it. Every rank calls it, with the same weights.

    `plan` maps names, in which `*` stands for any one part, to a style: "column", "row",
    "gather" (columns, joined again), "vocabulary", or "count" for an integer attribute that
    counts sharded features. `{"style": ..., "heads": n}` keeps n equal blocks whole, and
    `"fused"` gives the number, or the widths, of the projections that one column layer holds.
    With no plan, a transformers model's own `tp_plan` is used, after a trial on a few tokens.
    Weights that differ between ranks, and a plan that cannot be applied or would untie a shared
    weight, raise `InputError` and leave `module` unchanged.
    """
    if not isinstance(module, nn.Module) or not isinstance(plan, Mapping | None):
        raise InputError("parallelize takes a module, and a dict from layer names to styles")
    require_same_weights(module, group)
    if plan is None:
        shard_by_own_plan(module, group)
    else:
        _shard_by(module, plan, Group.of(group))
    _avoid_fast_paths(module)
    return module


def _shard_by(module: nn.Module, plan: Mapping[str, str | Mapping[str, Any]], ranks: Group) -> None:
    made: dict[nn.Module, Sharded] = {}
    changes: list[tuple[nn.Module, str, Sharded | int]] = []
    for name, rule in _rules(module, plan).items():
        path, _, attribute = name.rpartition(".")
        owner = module.get_submodule(path)
        whole = getattr(owner, attribute)
        try:
            if rule.style == "count":
                changes.append((owner, attribute, len(part_of(whole, rule, ranks))))
                continue
            check_replaceable(whole, owner, rule.style)
            if whole not in made:
                made[whole] = shard_of(whole, rule, ranks)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        changes.append((owner, attribute, made[whole]))

    with ExitStack() as undo:
        for owner, attribute, value in changes:
            undo.callback(setattr, owner, attribute, getattr(owner, attribute))
            setattr(owner, attribute, value)
        keep_ties(module, made)
        undo.pop_all()


def _rules(module: nn.Module, plan: Mapping[str, str | Mapping[str, Any]]) -> dict[str, Rule]:
    layers = dict(module.named_modules(remove_duplicate=False))
    counts = [
        f"{path}.{name}".removeprefix(".")
        for path, layer in layers.items()
        for name, value in vars(layer).items()
        if type(value) is int
    ]
    rules: dict[str, Rule] = {}
    for pattern, entry in plan.items():
        rule = _parse(pattern, entry)
        kind, names = ("integer", counts) if rule.style == "count" else ("layer", layers)
        matched = [name for name in names if name and matches(name, pattern)]
        if not matched:
            raise InputError(f"{pattern!r} names no {kind} of this module: see named_modules()")
        for name in matched:
            if rules.setdefault(name, rule) != rule:
                raise InputError(f"{name} is given two styles: narrow the pattern {pattern!r}")
    return rules


def _parse(pattern: str, entry: str | Mapping[str, Any]) -> Rule:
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
    return Rule(style, **fields)


def _avoid_fast_paths(module: nn.Module) -> None:
    """torch's fused encoder layer reads its linear layers' weights and never calls them."""
    for layer in module.modules():
        if isinstance(layer, nn.TransformerEncoderLayer):
            layer.activation_relu_or_gelu = 0
        elif isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False
