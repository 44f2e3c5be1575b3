"""Qwen3.5 and Qwen3-Next, in which most layers are gated delta nets and the rest attention."""

from dataclasses import replace
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.layers.base import FeedForward, Mixer
from graphfence.inference.layers.delta_net import DeltaNet
from graphfence.inference.layers.experts import Experts, SharedExpert
from graphfence.inference.layers.norm import Norms
from graphfence.inference.models import read
from graphfence.inference.models.family import family
from graphfence.inference.models.fields import require_among, require_count
from graphfence.inference.models.read_rope import FULL, read_rope
from graphfence.inference.models.spec import Layer, Spec

_LINEAR = "linear_attention"


@family("qwen3_5", text_model="qwen3_5_text")
@family("qwen3_5_text")
def qwen3_5(config: Any) -> Spec:
    return _model(config, [read.mlp(config)] * config.num_hidden_layers)


@family("qwen3_5_moe", text_model="qwen3_5_moe_text")
@family("qwen3_5_moe_text")
def qwen3_5_moe(config: Any) -> Spec:
    return _model(config, [_experts(config, renormalizes=True)] * config.num_hidden_layers)


@family("qwen3_next")
def qwen3_next(config: Any) -> Spec:
    feed_forwards: list[FeedForward] = [read.mlp(config)] * config.num_hidden_layers
    step = require_count("decoder_sparse_step", config.decoder_sparse_step)
    for index in range(step - 1, len(feed_forwards), step):
        if config.num_experts and index not in config.mlp_only_layers:
            feed_forwards[index] = _experts(config, renormalizes=config.norm_topk_prob)
    return _model(config, feed_forwards, grouped_rows=True)


def _model(config: Any, feed_forwards: list[FeedForward], grouped_rows: bool = False) -> Spec:
    norm = read.norms(config, offset=1.0)
    before_mixer = replace(norm, before="input_layernorm")
    before_feed_forward = replace(norm, before="post_attention_layernorm")
    mixers: dict[str, Mixer] = {
        FULL: read.attention(
            config,
            bias=config.attention_bias,
            rope=read_rope(config, partial=True),
            qk_norm="per_head",
            output_gate=True,
            norms=before_mixer,
        ),
        _LINEAR: _delta_net(config, before_mixer, grouped_rows),
    }
    layers = []
    for kind, feed_forward in zip(config.layer_types, feed_forwards, strict=True):
        require_among("in layer_types,", kind, mixers)
        layers.append(Layer(mixers[kind], (replace(feed_forward, norms=before_feed_forward),)))
    return read.model(config, layers, final_norm=norm)


def _delta_net(config: Any, norms: Norms, grouped_rows: bool) -> DeltaNet:
    def count(name: str) -> int:
        return require_count(name, getattr(config, name))

    heads, key_heads = count("linear_num_value_heads"), count("linear_num_key_heads")
    if heads % key_heads:
        raise InputError(
            f"config.json has {heads} value heads, which {key_heads} key heads do not divide: "
            "see linear_num_value_heads and linear_num_key_heads"
        )
    return DeltaNet(
        hidden_size=config.hidden_size,
        norms=norms,
        heads=heads,
        key_heads=key_heads,
        key_size=count("linear_key_head_dim"),
        value_size=count("linear_value_head_dim"),
        taps=count("linear_conv_kernel_dim"),
        grouped_rows=grouped_rows,
    )


def _experts(config: Any, renormalizes: bool) -> Experts:
    field = "shared_expert_intermediate_size"
    shared = SharedExpert(
        intermediate_size=require_count(field, getattr(config, field)),
        module="mlp.shared_expert",
        gate_module="mlp.shared_expert_gate",
    )
    return read.experts(
        config,
        size_field="moe_intermediate_size",
        count_field="num_experts",
        renormalizes=renormalizes,
        shared=shared,
    )
