"""Reads a transformers model's `tp_plan`: which layers and parameters it names, in our styles."""

from collections.abc import Mapping

from torch import nn

from graphfence.errors import InputError, one_line
from graphfence.sharding.shards import matches

# "split" is a row layer that is given all features. "whole" asks for nothing that a trial of the
# model does not find by itself, such as a norm whose gradient needs a sum.
_STYLES = {
    "colwise": "column",
    "unit_colwise": "column",
    "packed_colwise": "packed",
    "colwise_gather_output": "gather",
    "colwise_rep": "gather",
    "rowwise": "row",
    "unit_rowwise": "row",
    "rowwise_split_input": "split",
    "rowwise_rep": "split",
    "embedding_rowwise": "vocabulary",
    "embedding_colwise": "vocabulary",
    "moe_tp_experts": "experts",
    "mla_kv_a_proj": "whole",
    "replicate": "whole",
    "replicated_with_grad_allreduce": "whole",
    "local_params": "whole",
    "ep_router": "whole",
}
_INSIDE_EXPERTS = {"grouped_gemm", "packed_colwise", "packed_rowwise", "colwise", "rowwise"}


def read_tp_plan(model: nn.Module) -> dict[str, str]:
    """The style of each layer or parameter that the plan names."""
    plan = getattr(model, "tp_plan", None) or getattr(model, "_tp_plan", None)
    if not plan or not isinstance(plan, Mapping):
        raise InputError("it has no tp_plan")
    layers = dict(model.named_modules(remove_duplicate=False))
    names = [*layers, *dict(model.named_parameters(remove_duplicate=False))]
    experts = {pattern for pattern, style in plan.items() if style == "moe_tp_experts"}
    styles: dict[str, str] = {}
    for pattern, style in plan.items():
        if pattern.rpartition(".")[0] in experts and style in _INSIDE_EXPERTS:
            continue
        if not isinstance(style, str) or style not in _STYLES:
            raise InputError(
                f"its tp_plan has the entry {pattern!r}: {one_line(repr(style))}, "
                "which graphfence does not understand"
            )
        # A plan also names layers that only some of its family's models have.
        styles |= {name: _STYLES[style] for name in names if matches(name, pattern)}
    styles = {name: style for name, style in styles.items() if style != "whole"}
    if not styles:
        raise InputError("its tp_plan shards none of its layers")
    return styles


def experts_of_ep_plan(model: nn.Module) -> list[str]:
    """Later versions of transformers name the experts only in their plan for expert parallelism."""
    plan = getattr(model, "_ep_plan", None) or {}
    stacked = {key.rpartition(".")[0] for key, style in plan.items() if style == "grouped_gemm"}
    return [name for name, _ in model.named_modules() if any(matches(name, p) for p in stacked)]
