"""DeepSeek-V3, and the GLM models that took over its experts or its latent attention."""

import math
from collections.abc import Sequence
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.kernels.experts.routing import SigmoidRouting
from graphfence.inference.layers.base import Mixer
from graphfence.inference.layers.experts import Experts, SharedExpert
from graphfence.inference.layers.latent_attention import LatentAttention
from graphfence.inference.models import read
from graphfence.inference.models.family import family
from graphfence.inference.models.fields import (
    require_among,
    require_count,
    require_number,
    unsupported,
)
from graphfence.inference.models.read_rope import read_rope
from graphfence.inference.models.spec import Layer, Spec

# More layers for next-token prediction than any model has.
_MOST_PREDICTION_LAYERS = 64


@family("deepseek_v3")
def deepseek_v3(config: Any) -> Spec:
    return _model(config, _latent_attention(config), _sparse_after_the_first(config))


@family("glm4_moe")
def glm4_moe(config: Any) -> Spec:
    attention = read.attention(
        config,
        qkv_bias=bool(config.attention_bias),
        qk_norm="per_head" if config.use_qk_norm else None,
        rope=read_rope(config, partial=True),
    )
    return _model(config, attention, _sparse_after_the_first(config))


@family("glm4_moe_lite")
def glm4_moe_lite(config: Any) -> Spec:
    kinds = config.mlp_layer_types
    if len(kinds) != config.num_hidden_layers:
        raise InputError(
            f"config.json has {len(kinds)} mlp_layer_types, "
            f"but num_hidden_layers = {config.num_hidden_layers}"
        )
    for kind in kinds:
        require_among("in mlp_layer_types,", kind, ("dense", "sparse"))
    return _model(config, _latent_attention(config), [kind == "sparse" for kind in kinds])


def _sparse_after_the_first(config: Any) -> list[bool]:
    dense = require_number("first_k_dense_replace", config.first_k_dense_replace)
    return [index >= dense for index in range(config.num_hidden_layers)]


def _model(config: Any, mixer: Mixer, sparse: Sequence[bool]) -> Spec:
    layers = [Layer(mixer, (_experts(config) if each else read.mlp(config),)) for each in sparse]
    # The layers that predict further tokens are stored as if they followed the last one.
    extra = require_number(
        "num_nextn_predict_layers", getattr(config, "num_nextn_predict_layers", 0)
    )
    after = range(len(layers), len(layers) + min(int(extra), _MOST_PREDICTION_LAYERS))
    return read.model(config, layers, unused=tuple(f"model.layers.{index}." for index in after))


def _latent_attention(config: Any) -> LatentAttention:
    if config.num_key_value_heads != config.num_attention_heads:
        raise InputError(
            f"config.json has num_key_value_heads = {config.num_key_value_heads}, but latent "
            f"attention needs as many as num_attention_heads, which is {config.num_attention_heads}"
        )
    rotated = require_count("qk_rope_head_dim", config.qk_rope_head_dim)
    if config.head_dim != rotated or rotated % 2:
        raise InputError(
            f"config.json has qk_rope_head_dim = {rotated} and head_dim = {config.head_dim}: "
            "both must be the same even number"
        )
    unrotated = require_count("qk_nope_head_dim", config.qk_nope_head_dim)
    scale, rope = (unrotated + rotated) ** -0.5, config.rope_parameters
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        # YaRN's factor is applied to whole queries and keys here, not only to their rotated parts.
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2
    query_latent = config.q_lora_rank
    return LatentAttention(
        hidden_size=config.hidden_size,
        norms=read.norms(config, before="input_layernorm"),
        heads=config.num_attention_heads,
        latent_size=require_count("kv_lora_rank", config.kv_lora_rank),
        query_latent_size=None
        if query_latent is None
        else require_count("q_lora_rank", query_latent),
        # transformers does not apply rms_norm_eps to these norms.
        latent_eps=1e-6,
        unrotated_dim=unrotated,
        value_dim=require_count("v_head_dim", config.v_head_dim),
        rope=read_rope(config),
        interleaved=bool(config.rope_interleave),
        scale=scale,
        bias=bool(config.attention_bias),
    )


def _experts(config: Any) -> Experts:
    # The makers' own code reads these two fields, and transformers ignores them.
    for name, only in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")):
        if (stated := getattr(config, name, only)) != only:
            raise unsupported(name, stated)
    count = require_count("n_routed_experts", config.n_routed_experts)
    groups = require_count("n_group", config.n_group)
    chosen_groups = require_count("topk_group", config.topk_group)
    chosen = require_count("num_experts_per_tok", config.num_experts_per_tok)
    if count % groups or count < 2 * groups:
        raise InputError(
            f"config.json has n_routed_experts = {count} and n_group = {groups}: "
            "the groups must be of one size, with 2 or more experts in each"
        )
    if chosen_groups > groups or chosen > chosen_groups * count // groups:
        raise InputError(
            f"config.json has num_experts_per_tok = {chosen} and topk_group = {chosen_groups}, "
            f"but only n_group = {groups} groups of {count // groups} experts"
        )
    scale = require_number("routed_scaling_factor", config.routed_scaling_factor)
    size = require_count("moe_intermediate_size", config.moe_intermediate_size)
    # Several shared experts are stored as one MLP.
    shared_size = size * require_count("n_shared_experts", config.n_shared_experts)
    return read.experts(
        config,
        size_field="moe_intermediate_size",
        renormalizes=bool(config.norm_topk_prob),
        sigmoid=SigmoidRouting(groups=groups, chosen_groups=chosen_groups, scale=scale),
        correction_bias="mlp.gate.e_score_correction_bias",
        shared=SharedExpert(intermediate_size=shared_size, module="mlp.shared_experts"),
    )
