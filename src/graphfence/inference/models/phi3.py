"""Phi-3 and Phi-4, which store their projections fused and may rotate a part of each head."""

from typing import Any

from graphfence.inference.models import read
from graphfence.inference.models.family import family
from graphfence.inference.models.read_rope import read_rope
from graphfence.inference.models.spec import Spec


@family("phi3")
def phi3(config: Any) -> Spec:
    rope = read_rope(config, partial=True, kinds=("default", "longrope"))
    attention = read.attention(config, rope=rope, qkv_modules=("self_attn.qkv_proj",))
    mlp = read.mlp(config, gate_up_modules=("mlp.gate_up_proj",))
    layers = read.layers(attention, mlp, windows=read.same_windows(config))
    return read.model(config, layers, rope_switch=rope.switch)
