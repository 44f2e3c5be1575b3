"""The `random:NAME` models: real shapes with seeded weights, the same on every device and rank."""

import math
import zlib
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from graphfence.inference.checkpoints.config import read_config
from graphfence.inference.checkpoints.layout import EMBEDDING
from graphfence.inference.checkpoints.rope import default_frequencies
from graphfence.inference.checkpoints.seeded.configs import seeded_config
from graphfence.inference.kernels.sampling import noise
from graphfence.inference.models.spec import LayerSpec, Rope, Spec


def seeded_spec(model: str) -> Spec:
    fields = seeded_config(model)
    if fields["model_type"] != "llama":
        return read_config(fields)[1]
    # Without transformers, which takes longer to import than a small model takes to run.
    rope = Rope(default_frequencies(fields["rope_theta"], fields["head_dim"]))
    return Spec(
        vocabulary=fields["vocab_size"],
        width=fields["hidden_size"],
        mlp=fields["intermediate_size"],
        heads=fields["num_attention_heads"],
        kv_heads=fields["num_key_value_heads"],
        head_width=fields["head_dim"],
        context=fields["max_position_embeddings"],
        layers=(LayerSpec(rope),) * fields["num_hidden_layers"],
        attention_scale=fields["head_dim"] ** -0.5,
        eps=fields["rms_norm_eps"],
        tied=fields["tie_word_embeddings"],
    )


@dataclass(frozen=True, slots=True)
class SeededWeights:
    """A matrix has a variance of 1 / fan-in, which keeps activations and logits near 1."""

    embedding_gain: float = 1.0
    # Whether the experts have only values that MXFP4 holds.
    coarse_experts: bool = False

    @classmethod
    def of(cls, spec: Spec) -> Self:
        if spec.experts is None:
            return cls()
        # Random attention adds much the same to every token, and all would take the same experts.
        # So a token's own embedding is made to outweigh what the layers add.
        return cls(spec.width**0.5 * len(spec.layers) / 3, spec.family == "gpt_oss")

    def read_into(
        self, out: Tensor, name: str, shape: tuple[int, ...], block: tuple[range, ...]
    ) -> None:
        rows, *columns = (torch.arange(part.start, part.stop, device=out.device) for part in block)
        key = noise.mix(noise.mix(rows) + zlib.crc32(name.encode()))
        if not columns:
            drawn = noise.uniform(key, rows)
            values = (drawn - 0.5) * 0.04 if name.endswith("bias") else drawn * 0.5 + 0.75
        else:
            drawn = noise.uniform(key[:, None], columns[0]) - 0.5
            spread = (12 / shape[1]) ** 0.5 * (self.embedding_gain if name == EMBEDDING else 1)
            if self.coarse_experts and ".experts." in name:
                values = (drawn * 8).round_() * 2.0 ** round(math.log2(spread / 8))
            else:
                values = drawn * spread
        # Rounded, so that float32 and bfloat16 hold the same model.
        out.copy_(values.bfloat16())
