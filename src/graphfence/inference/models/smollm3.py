"""SmolLM3, in which some layers have no RoPE."""

from typing import Any

from graphfence.errors import InputError
from graphfence.inference.models import read
from graphfence.inference.models.family import family
from graphfence.inference.models.read_rope import no_rope
from graphfence.inference.models.spec import Spec


@family("smollm3")
def smollm3(config: Any) -> Spec:
    attention = read.attention(config, bias=config.attention_bias)
    mlp, windows = read.mlp(config, bias=config.mlp_bias), read.windows_by_layer_type(config)
    if len(config.no_rope_layers) < len(windows):
        raise InputError("config.json has fewer no_rope_layers than num_hidden_layers")
    # Despite its name, the list has a 1 for each layer that does have RoPE.
    ropes = [attention.rope if rotates else no_rope(config) for rotates in config.no_rope_layers]
    return read.model(config, read.layers(attention, mlp, windows=windows, ropes=ropes))
