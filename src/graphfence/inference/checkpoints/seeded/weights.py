"""The `random:NAME` models: real shapes with seeded weights, the same on every device and rank."""

import math
import zlib
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Self

import torch
from torch import Tensor

from graphfence.inference.checkpoints.config import read_config
from graphfence.inference.checkpoints.seeded.configs import seeded_config
from graphfence.inference.kernels.sampling import noise
from graphfence.inference.models.llama import llama
from graphfence.inference.models.spec import EMBEDDING, Spec


def seeded_spec(model: str) -> Spec:
    fields = seeded_config(model)
    if fields["model_type"] != "llama":
        return read_config(fields)[1]
    # This avoids transformers, which takes longer to import than a small model takes to run.
    rope = {"rope_type": "default", "rope_theta": fields["rope_theta"]}
    defaults = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
    return llama(SimpleNamespace(**fields, **defaults, rope_parameters=rope))


@dataclass(frozen=True, slots=True)
class SeededWeights:
    """A matrix has a variance of 1 / fan-in, which keeps activations and logits near 1."""

    embedding_gain: float = 1.0
    # Whether the experts' weights are limited to values that MXFP4 holds exactly.
    coarse_experts: bool = False

    @classmethod
    def of(cls, spec: Spec) -> Self:
        # Gemma scales its own embedding. A larger one would drive its logits into their soft cap.
        if spec.experts is None or spec.logit_cap is not None:
            return cls()
        # Random attention adds nearly the same vector to every token, so all tokens would choose
        # the same experts. A large embedding outweighs that, and keeps the routing varied.
        return cls(spec.hidden_size**0.5 * len(spec.layers) / 3, spec.model_type == "gpt_oss")

    def read_into(
        self, out: Tensor, name: str, shape: tuple[int, ...], block: tuple[range, ...]
    ) -> None:
        rows, *columns = (torch.arange(part.start, part.stop, device=out.device) for part in block)
        key = noise.mix(noise.mix(rows) + zlib.crc32(name.encode()))
        if not columns:
            drawn = noise.uniform(key, rows)
            values = (drawn - 0.5) * 0.04 if name.endswith("bias") else drawn * 0.5 + 0.75
        else:
            # A convolution's weight is [channels, 1, taps].
            drawn = noise.uniform(key[:, None], columns[-1]).view(out.shape) - 0.5
            spread = (12 / shape[-1]) ** 0.5 * (self.embedding_gain if name == EMBEDDING else 1)
            if self.coarse_experts and ".experts." in name:
                values = (drawn * 8).round_() * 2.0 ** round(math.log2(spread / 8))
            else:
                values = drawn * spread
        # Rounded, so that float32 and bfloat16 hold the same model.
        out.copy_(values.bfloat16())
