"""The end of a Gemma 4 layer, which follows its feed-forwards. Every rank computes all of it."""

import sys
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.ops import Activation
from graphfence.inference.layers.base import Sublayer, SublayerModule
from graphfence.inference.layers.linear import RankContext
from graphfence.inference.layers.parameters import Parameters, linear, replicated, vector
from graphfence.inference.layers.shard import ExactChunks, RankLimit, Shard


@dataclass(frozen=True, kw_only=True)
class LayerOutput(Sublayer):
    """Takes three steps, of which the second is only for a model with a `PerLayerEmbedding`.

    1. It normalizes the sum of the feed-forwards' outputs by `norms.after`, and adds it.
    2. It gates the layer's own embedding by the stream, and projects, normalizes and adds that.
    3. It multiplies the whole stream by a learned scalar.
    """

    name: ClassVar[str] = "output"
    # The size of the layer's own embedding, or 0 if it has none.
    embedding_size: int
    activation: Activation

    def rank_limit(self, exact: ExactChunks | None) -> RankLimit:
        return RankLimit(sys.maxsize, "every rank holds all of it")

    def sharding(self, shard: Shard) -> dict[str, range]:
        return {}

    def parameters(self, shard: Shard) -> Parameters:
        found: Parameters = {"scalar": vector("layer_scalar", replicated(1))}
        if not self.embedding_size:
            return found
        hidden, inner = replicated(self.hidden_size), replicated(self.embedding_size)
        return {
            **found,
            **linear("gate", modules=["per_layer_input_gate"], outputs=[inner], inputs=hidden),
            **linear("up", modules=["per_layer_projection"], outputs=[hidden], inputs=inner),
            "embedding_norm": self.norms.weight("post_per_layer_input_norm", self.hidden_size),
        }

    def exact_terms(self, exact: ExactChunks) -> int:
        return 0

    def build(self, shard: Shard, device: torch.device, dtype: torch.dtype) -> nn.Module:
        return LayerOutputModule(self, shard, device, dtype)


class LayerOutputModule(SublayerModule[LayerOutput]):
    output_norm: Tensor
    scalar: Tensor
    # These exist only with an embedding.
    gate: Linear
    up: Linear
    embedding_norm: Tensor

    def forward(
        self, rank: RankContext, hidden: Tensor, summed: Tensor, embedding: Tensor | None
    ) -> Tensor:
        """`hidden` is the stream before the feed-forwards, whose outputs add up to `summed`."""
        ops, eps = rank.ops, self.eps
        if embedding is None:
            return ops.add_norm(hidden, summed, self.output_norm, eps, factor=self.scalar)
        hidden = ops.add_norm(hidden, summed, self.output_norm, eps)
        gated = ops.gate(hidden, None, self.gate, eps, self.spec.activation, up=embedding)
        projected = ops.product(gated, None, self.up, eps)
        return ops.add_norm(hidden, projected, self.embedding_norm, eps, factor=self.scalar)
