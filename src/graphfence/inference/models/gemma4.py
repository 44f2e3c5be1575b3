"""Gemma 4, whose full and sliding layers have different heads.

The small models have per-layer embeddings, and their last layers read earlier layers' keys and
values. The large ones use keys as values in full layers, and may have experts beside each MLP.
"""

from dataclasses import replace
from typing import Any

from graphfence.errors import InputError, one_line
from graphfence.inference.kernels.linear.ops import Activation
from graphfence.inference.layers.attention import Attention
from graphfence.inference.layers.base import FeedForward
from graphfence.inference.layers.experts import Experts, ScaledRouter
from graphfence.inference.layers.layer_output import LayerOutput
from graphfence.inference.layers.per_layer_embedding import PerLayerEmbedding
from graphfence.inference.models import read
from graphfence.inference.models.family import family
from graphfence.inference.models.fields import require_count, require_number, unsupported
from graphfence.inference.models.gemma3 import activation_of
from graphfence.inference.models.read_rope import FULL, ROPE_TYPES, read_rope
from graphfence.inference.models.spec import Layer, Spec

_QUERIES, _KEYS, _VALUES = (f"self_attn.{name}_proj" for name in "qkv")


@family("gemma4", text_model="gemma4_text", per_layer=("head_dim", "num_key_value_heads"))
@family("gemma4_text", per_layer=("head_dim", "num_key_value_heads"))
def gemma4(config: Any) -> Spec:
    if hasattr(config, "global_head_dim"):
        raise InputError("this transformers has no per_layer_config for Gemma 4: upgrade it")
    if config.use_bidirectional_attention == "all":
        raise unsupported("use_bidirectional_attention", "all")
    windows, activation = read.windows_by_layer_type(config), activation_of(config)
    attention = {kind: _attention(config, kind) for kind in dict.fromkeys(config.layer_types)}
    embedding, owners = _per_layer_embedding(config), _owners_of_caches(config)
    output = LayerOutput(
        hidden_size=config.hidden_size,
        norms=read.norms(config, after="post_feedforward_layernorm"),
        embedding_size=embedding.size if embedding else 0,
        activation=activation,
    )
    layers, unused = [], []
    for index, (kind, owner) in enumerate(zip(config.layer_types, owners, strict=True)):
        mixer = replace(attention[kind], window=windows[index], state_of_layer=owner)
        doubled = config.use_double_wide_mlp and owner is not None
        layers.append(Layer(mixer, _feed_forwards(config, activation, doubled), output))
        if owner is not None:
            # Published checkpoints hold these, although nothing reads them.
            unused += [f"model.layers.{index}.self_attn.{start}" for start in ("k_", "v_")]
    return read.model(
        config,
        layers,
        embedding_scale=config.hidden_size**0.5,
        per_layer_embedding=embedding,
        logit_cap=_logit_cap(config),
        unused=tuple(unused),
    )


def _attention(config: Any, layer_type: str) -> Attention:
    if not isinstance(config.rope_parameters.get(layer_type), dict):
        raise InputError(
            f"config.json has no entry for {layer_type} in rope_parameters or rope_scaling"
        )
    try:
        own = config.per_layer_config[layer_type]
    except ValueError as error:
        raise InputError(
            f"per_layer_config does not suit layer_types: {one_line(error)}"
        ) from error
    keys_are_values = config.attention_k_eq_v and layer_type == FULL
    return read.attention(
        own,
        bias=config.attention_bias,
        rope=read_rope(own, layer_type, kinds=(*ROPE_TYPES, "proportional")),
        scale=1.0,
        qk_norm="per_head",
        value_norm=True,
        norms=read.norms(config, before="input_layernorm", after="post_attention_layernorm"),
        qkv_modules=(_QUERIES, _KEYS, _KEYS if keys_are_values else _VALUES),
    )


def _owners_of_caches(config: Any) -> list[int | None]:
    """For each layer: the earlier one whose keys and values it reads, or None if it has its own."""
    kinds, shared = config.layer_types, config.num_kv_shared_layers
    first = len(kinds) - shared
    last_owner = {kind: index for index, kind in enumerate(kinds[: max(first, 0)])}
    if shared < 0 or last_owner.keys() != set(kinds):
        raise InputError(
            f"config.json has num_kv_shared_layers = {shared}: it must be 0 or more, and leave a "
            "layer of each type in layer_types its own keys and values"
        )
    return [None if index < first else last_owner[kind] for index, kind in enumerate(kinds)]


def _feed_forwards(config: Any, activation: Activation, doubled: bool) -> tuple[FeedForward, ...]:
    norms = read.norms(config, before="pre_feedforward_layernorm")
    mlp = read.mlp(config, activation=activation, norms=norms)
    if doubled:
        mlp = replace(mlp, intermediate_size=2 * mlp.intermediate_size)
    if not config.enable_moe_block:
        return (mlp,)
    mlp = replace(mlp, norms=replace(norms, after="post_feedforward_layernorm_1"))
    return mlp, _experts(config, activation)


def _experts(config: Any, activation: Activation) -> Experts:
    return read.experts(
        config,
        size_field="moe_intermediate_size",
        count_field="num_experts",
        chosen_field="top_k_experts",
        activation=activation,
        norms=read.norms(
            config, before="pre_feedforward_layernorm_2", after="post_feedforward_layernorm_2"
        ),
        router_module="router.proj",
        scaled_router=ScaledRouter(
            norm_weight="router.scale",
            logit_scale=config.hidden_size**-0.5,
            expert_scales="router.per_expert_scale",
        ),
        gate_up_modules=("experts.{expert}.gate_proj", "experts.{expert}.up_proj"),
        down_module="experts.{expert}.down_proj",
    )


def _per_layer_embedding(config: Any) -> PerLayerEmbedding | None:
    if not config.hidden_size_per_layer_input:
        return None
    if config.vocab_size_per_layer_input < config.vocab_size:
        raise InputError(
            f"config.json has vocab_size_per_layer_input = {config.vocab_size_per_layer_input}, "
            f"which leaves some of the {config.vocab_size} tokens of vocab_size with no embedding"
        )
    return PerLayerEmbedding(
        vocabulary=config.vocab_size_per_layer_input,
        layers=config.num_hidden_layers,
        size=require_count("hidden_size_per_layer_input", config.hidden_size_per_layer_input),
        hidden_size=config.hidden_size,
        norms=read.norms(config),
    )


def _logit_cap(config: Any) -> float | None:
    name, cap = "final_logit_softcapping", config.final_logit_softcapping
    if cap is not None and require_number(name, cap) <= 0:
        raise unsupported(name, cap)
    return cap
