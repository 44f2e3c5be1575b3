"""Mistral, Ministral with its windows by layer, and Mixtral with its experts."""

from typing import Any

from graphfence.inference.models import read
from graphfence.inference.models.family import family
from graphfence.inference.models.spec import Spec


@family("mistral3", text_model="mistral")
@family("mistral")
def mistral(config: Any) -> Spec:
    attention, windows = read.attention(config), read.same_windows(config)
    return read.model(config, read.layers(attention, read.mlp(config), windows=windows))


@family("mistral3", text_model="ministral")
@family("ministral")
def ministral(config: Any) -> Spec:
    attention, windows = read.attention(config), read.windows_by_layer_type(config)
    return read.model(config, read.layers(attention, read.mlp(config), windows=windows))


@family("mixtral")
def mixtral(config: Any) -> Spec:
    expert = "block_sparse_moe.experts.{expert}"
    experts = read.experts(
        config,
        router_module="block_sparse_moe.gate",
        gate_up_modules=(f"{expert}.w1", f"{expert}.w3"),
        down_module=f"{expert}.w2",
    )
    layers = read.layers(read.attention(config), experts, windows=read.same_windows(config))
    return read.model(config, layers, aliases=((".mlp.", ".block_sparse_moe."),))
