"""Ministral 3, which is Mistral with queries that grow with their position."""

from typing import Any

from graphfence.inference.layers.attention import QueryScaling
from graphfence.inference.models import read
from graphfence.inference.models.family import family
from graphfence.inference.models.fields import require_count, require_number
from graphfence.inference.models.spec import Spec


@family("mistral3", text_model="ministral3")
@family("ministral3")
def ministral3(config: Any) -> Spec:
    rope = config.rope_parameters
    beta, period = "llama_4_scaling_beta", "original_max_position_embeddings"
    scaling = QueryScaling(
        beta=require_number(f"rope_parameters.{beta}", rope.get(beta)),
        period=require_count(f"rope_parameters.{period}", rope.get(period)),
    )
    attention, windows = read.attention(config, query_scaling=scaling), read.same_windows(config)
    return read.model(config, read.layers(attention, read.mlp(config), windows=windows))
