"""Granite 3, dense or with experts, and Granite 4 without its recurrent layers."""

from dataclasses import replace
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.layers.mlp import MLP
from graphfence.inference.models import read
from graphfence.inference.models.family import family
from graphfence.inference.models.fields import require_among
from graphfence.inference.models.read_rope import FULL, no_rope, read_rope
from graphfence.inference.models.spec import Spec

_ALIASES = (
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
    ("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
    ("block_sparse_moe.router.weight", "block_sparse_moe.router.layer.weight"),
)


@family("granite")
def granite(config: Any) -> Spec:
    return _granite(config, [read.mlp(config, bias=config.mlp_bias)])


@family("granitemoe")
def granite_moe(config: Any) -> Spec:
    return _granite(config, [_experts(config)])


@family("granitemoehybrid")
def granite_hybrid(config: Any) -> Spec:
    for kind in config.layer_types:
        if kind in ("mamba", "linear_attention"):
            raise InputError(
                "layer_types has mamba (linear_attention) layers, whose recurrent state is not "
                "supported: use a Granite 4 with attention layers only"
            )
        require_among("in layer_types,", kind, (FULL, "attention"))
    shared = read.mlp(
        config,
        size_field="shared_intermediate_size",
        gate_up_modules=("shared_mlp.input_linear",),
        down_module="shared_mlp.output_linear",
    )
    mlps = [shared, _experts(config)] if config.num_local_experts else [shared]
    return _granite(config, mlps, rotates=config.position_embedding_type == "rope")


def _experts(config: Any) -> MLP:
    expert = "block_sparse_moe.experts.{expert}"
    return read.experts(
        config,
        router_module="block_sparse_moe.router.layer",
        gate_up_modules=(f"{expert}.gate_proj", f"{expert}.up_proj"),
        down_module=f"{expert}.down_proj",
    )


def _granite(config: Any, mlps: list[MLP], rotates: bool = True) -> Spec:
    """Applies the four multipliers that every Granite has."""
    residual_scale = float(config.residual_multiplier)
    attention = read.attention(
        config,
        bias=config.attention_bias,
        rope=read_rope(config) if rotates else no_rope(config),
        scale=float(config.attention_multiplier),
        residual_scale=residual_scale,
    )
    mlps = [replace(each, residual_scale=residual_scale) for each in mlps]
    return read.model(
        config,
        read.layers(attention, *mlps, windows=read.no_windows(config)),
        embedding_scale=float(config.embedding_multiplier),
        logit_scale=1 / config.logits_scaling,
        aliases=_ALIASES,
    )
