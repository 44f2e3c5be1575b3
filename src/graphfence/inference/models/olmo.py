"""OLMo 2 and 3. They normalize each sublayer's output, and queries and keys across all heads."""

from typing import Any

from graphfence.inference.layers.rope import Rope
from graphfence.inference.models import read
from graphfence.inference.models.family import family
from graphfence.inference.models.read_rope import read_rope, ropes_by_layer_type
from graphfence.inference.models.spec import Spec


@family("olmo2")
def olmo2(config: Any) -> Spec:
    return _olmo(config, read.no_windows(config), [read_rope(config)] * config.num_hidden_layers)


@family("olmo3")
def olmo3(config: Any) -> Spec:
    return _olmo(config, read.windows_by_layer_type(config), ropes_by_layer_type(config))


def _olmo(config: Any, windows: list[int], ropes: list[Rope]) -> Spec:
    attention = read.attention(
        config,
        bias=config.attention_bias,
        rope=ropes[0],
        qk_norm="across_heads",
        norms=read.norms(config, after="post_attention_layernorm"),
    )
    mlp = read.mlp(config, norms=read.norms(config, after="post_feedforward_layernorm"))
    return read.model(config, read.layers(attention, mlp, windows=windows, ropes=ropes))
