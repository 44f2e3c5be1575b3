"""Llama, and the many models that share its architecture, such as SmolLM2."""

from typing import Any

from graphfence.inference.models import read
from graphfence.inference.models.family import family
from graphfence.inference.models.spec import Spec


@family("llama")
def llama(config: Any) -> Spec:
    attention = read.attention(config, bias=config.attention_bias)
    mlp = read.mlp(config, bias=config.mlp_bias)
    return read.model(config, read.layers(attention, mlp, windows=read.no_windows(config)))
