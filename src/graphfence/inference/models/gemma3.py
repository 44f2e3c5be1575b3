"""Gemma 3, which normalizes both the input and the output of each sublayer."""

from dataclasses import replace
from typing import Any

from graphfence.inference.kernels.linear.ops import GELU, SILU, Activation
from graphfence.inference.models import read
from graphfence.inference.models.family import family
from graphfence.inference.models.fields import require_among, require_count, unsupported
from graphfence.inference.models.read_rope import ropes_by_layer_type
from graphfence.inference.models.spec import Spec

_ACTIVATIONS = {"gelu_pytorch_tanh": GELU, "gelu_new": GELU, "silu": SILU, "swish": SILU}


def activation_of(config: Any) -> Activation:
    require_among("hidden_activation", config.hidden_activation, _ACTIVATIONS)
    return _ACTIVATIONS[config.hidden_activation]


@family("gemma3", text_model="gemma3_text")
@family("gemma3_text")
def gemma3(config: Any) -> Spec:
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        if getattr(config, name) is not None:
            raise unsupported(name, getattr(config, name))
    if config.use_bidirectional_attention:
        raise unsupported("use_bidirectional_attention", True)
    windows, ropes = read.windows_by_layer_type(config), ropes_by_layer_type(config)
    norm = read.norms(config, offset=1.0)
    attention = read.attention(
        config,
        bias=config.attention_bias,
        rope=ropes[0],
        scale=require_count("query_pre_attn_scalar", config.query_pre_attn_scalar) ** -0.5,
        qk_norm="per_head",
        norms=replace(norm, before="input_layernorm", after="post_attention_layernorm"),
    )
    mlp = read.mlp(
        config,
        activation=activation_of(config),
        norms=replace(norm, before="pre_feedforward_layernorm", after="post_feedforward_layernorm"),
    )
    layers = read.layers(attention, mlp, windows=windows, ropes=ropes)
    scale = config.hidden_size**0.5
    return read.model(config, layers, final_norm=norm, embedding_scale=scale)
