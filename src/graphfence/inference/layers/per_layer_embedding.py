"""Gemma 4's second embedding, which gives each layer a small input of its own for each token.

The ranks divide its table by tokens, as they do the main embedding.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.layers.linear import RankContext
from graphfence.inference.layers.norm import Norms
from graphfence.inference.layers.parameters import (
    Parameters,
    ParameterSpec,
    TensorSlice,
    allocate,
    linear,
    replicated,
)
from graphfence.inference.layers.shard import Shard

PER_LAYER_TABLE = "model.embed_tokens_per_layer.weight"


@dataclass(frozen=True, slots=True, kw_only=True)
class PerLayerEmbedding:
    """A row of its table, plus a normalized projection of the token's main embedding."""

    # The number of the table's rows, which may exceed the model's vocabulary.
    vocabulary: int
    layers: int
    # The size of one layer's input.
    size: int
    hidden_size: int
    norms: Norms

    def parameters(self, shard: Shard) -> Parameters:
        width = self.layers * self.size
        rows = TensorSlice(
            PER_LAYER_TABLE, (self.vocabulary, width), (shard.vocabulary, range(width))
        )
        return {
            "table.weight": ParameterSpec((rows,), role="vocabulary", read_probability=0.0),
            **linear(
                "projection",
                modules=["model.per_layer_model_projection"],
                outputs=[replicated(width)],
                inputs=replicated(self.hidden_size),
            ),
            "norm": self.norms.weight("model.per_layer_projection_norm", self.size),
        }

    def activation_bytes(self) -> int:
        """An upper bound on the memory that one token needs: five rows in float32."""
        return 20 * self.layers * self.size

    def build(self, shard: Shard, device: torch.device, dtype: torch.dtype) -> nn.Module:
        return PerLayerEmbeddingModule(self, shard, device, dtype)


class PerLayerEmbeddingModule(nn.Module):
    table: Linear
    projection: Linear
    norm: Tensor

    def __init__(
        self, spec: PerLayerEmbedding, shard: Shard, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.spec, self.first_token = spec, shard.vocabulary.start
        allocate(self, spec.parameters(shard), device, dtype)

    def forward(self, rank: RankContext, tokens: Tensor, embedded: Tensor) -> Tensor:
        """float32 [layers, tokens, size], given the tokens' main embedding."""
        ops, spec, eps = rank.ops, self.spec, self.spec.norms.eps
        rows = rank.group.sum_(ops.embed(tokens, self.table, self.first_token, spec.size**0.5))
        projected = ops.product(embedded, None, self.projection, eps, scale=spec.hidden_size**-0.5)
        by_layer = (spec.layers, spec.size)
        summed = ops.add_norm(
            rows.unflatten(1, by_layer), projected.unflatten(1, by_layer), self.norm, eps
        )
        return (summed * 0.5**0.5).transpose(0, 1).contiguous()
