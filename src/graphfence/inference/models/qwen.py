"""Qwen2, and Qwen3 with its norm on each head: dense or with experts, alone or inside Qwen3-VL."""

from dataclasses import replace
from typing import Any

from graphfence.inference.models import read
from graphfence.inference.models.family import family
from graphfence.inference.models.fields import require_count
from graphfence.inference.models.spec import Spec


@family("qwen2")
def qwen2(config: Any) -> Spec:
    attention, windows = read.attention(config, qkv_bias=True), read.windows_by_layer_type(config)
    return read.model(config, read.layers(attention, read.mlp(config), windows=windows))


@family("qwen3")
def qwen3(config: Any) -> Spec:
    attention = read.attention(config, bias=config.attention_bias, qk_norm="per_head")
    windows = read.windows_by_layer_type(config)
    return read.model(config, read.layers(attention, read.mlp(config), windows=windows))


@family("qwen3_vl", text_model="qwen3_vl_text")
def qwen3_vl(config: Any) -> Spec:
    # Only the wrapper's config has this field, and its value replaces the one given here.
    config.tie_word_embeddings = False
    attention = read.attention(config, bias=config.attention_bias, qk_norm="per_head")
    windows = read.no_windows(config)
    return read.model(config, read.layers(attention, read.mlp(config), windows=windows))


@family("qwen3_moe")
def qwen3_moe(config: Any) -> Spec:
    return _with_experts(config, read.same_windows(config), renormalizes=config.norm_topk_prob)


@family("qwen3_vl_moe", text_model="qwen3_vl_moe_text")
def qwen3_vl_moe(config: Any) -> Spec:
    return _with_experts(config, read.no_windows(config), renormalizes=True)


def _with_experts(config: Any, windows: list[int], renormalizes: bool) -> Spec:
    attention = read.attention(config, bias=config.attention_bias, qk_norm="per_head")
    layers = read.layers(attention, read.mlp(config), windows=windows)
    step = require_count("decoder_sparse_step", config.decoder_sparse_step)
    for index in range(step - 1, len(layers), step):
        if config.num_experts and index not in config.mlp_only_layers:
            experts = read.experts(
                config, size_field="moe_intermediate_size", renormalizes=renormalizes
            )
            layers[index] = replace(layers[index], feed_forwards=(experts,))
    return read.model(config, layers)
