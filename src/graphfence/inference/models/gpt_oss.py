"""gpt-oss, with attention sinks and with experts whose activation is clamped."""

from typing import Any

from graphfence.inference.kernels.linear.ops import Activation
from graphfence.inference.models import read
from graphfence.inference.models.family import family
from graphfence.inference.models.fields import unsupported
from graphfence.inference.models.spec import Spec


@family("gpt_oss")
def gpt_oss(config: Any) -> Spec:
    alpha, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    if not limit > 0:
        raise unsupported("swiglu_limit", limit)
    attention = read.attention(config, bias=config.attention_bias, sinks=True)
    experts = read.experts(
        config,
        activation=Activation("clamped", float(alpha), float(limit)),
        bias=True,
        router_module="mlp.router",
        interleaved=True,
    )
    windows = read.windows_by_layer_type(config)
    return read.model(config, read.layers(attention, experts, windows=windows))
