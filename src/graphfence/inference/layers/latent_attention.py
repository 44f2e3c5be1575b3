"""Multi-head latent attention, as in DeepSeek-V3. The ranks divide its heads.

A head's key and value are projections of a latent that all heads share. Each key also ends in a
rotated part, which the heads share too. Only the latent and that part are cached, on every rank.
The projections are never applied to the cache: that of the keys is absorbed into the queries, and
that of the values is applied to attention's result.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from graphfence.inference.kernels.batch import Batch
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.layers.base import Mixer, PositionTable, State, StateSpec, SublayerModule
from graphfence.inference.layers.linear import RankContext
from graphfence.inference.layers.parameters import Features, Parameters, linear, replicated
from graphfence.inference.layers.rope import Rope
from graphfence.inference.layers.shard import ExactChunks, RankLimit, Shard


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Mixer):
    name: ClassVar[str] = "attention"
    # The width of the latent of keys and values, and of the queries' own latent if they have one.
    latent_size: int
    query_latent_size: int | None
    # The epsilon in the RMS norms of both latents.
    latent_eps: float
    # A query or a key has this many elements that are not rotated, and then `rope.head_dim`.
    unrotated_dim: int
    value_dim: int
    rope: Rope
    # Whether RoPE pairs neighbouring elements, and not those that are half its width apart.
    interleaved: bool
    # The factor on a query's dot product with a key.
    scale: float
    # Whether the projections to the latents, and the output projection, have biases.
    bias: bool = False

    @property
    def query_dim(self) -> int:
        return self.unrotated_dim + self.rope.head_dim

    def rank_limit(self, exact: ExactChunks | None) -> RankLimit:
        return RankLimit(self.heads, f"this model has {self.heads} attention heads")

    def sharding(self, shard: Shard) -> dict[str, range]:
        return {"query heads": shard.heads(self.heads)}

    def parameters(self, shard: Shard) -> Parameters:
        hidden, latent = replicated(self.hidden_size), replicated(self.latent_size)
        return {
            **self._query_parameters(shard),
            **linear(
                "latent_down",
                modules=["self_attn.kv_a_proj_with_mqa"],
                outputs=[replicated(self.latent_size + self.rope.head_dim)],
                inputs=hidden,
                bias=self.bias,
            ),
            "latent_norm": self.norms.weight("self_attn.kv_a_layernorm", self.latent_size),
            **linear(
                "latent_up",
                modules=["self_attn.kv_b_proj"],
                outputs=[self._features(shard, self.unrotated_dim + self.value_dim)],
                inputs=latent,
                role="absorbed",
            ),
            **linear(
                "out",
                modules=["self_attn.o_proj"],
                outputs=[hidden],
                inputs=self._features(shard, self.value_dim),
                bias=self.bias,
                chunk=shard.exact.of_head(self.value_dim) if shard.exact else 0,
            ),
        }

    def state(self, shard: Shard, dtype: torch.dtype) -> dict[str, StateSpec]:
        width = self.latent_size + self.rope.head_dim
        return {"latents": StateSpec(heads=range(1), shape=(width,), dtype=dtype)}

    def position_tables(self) -> dict[str, PositionTable]:
        return {"rotation": self.rope}

    def exact_terms(self, exact: ExactChunks) -> int:
        return self.heads * self.value_dim // exact.of_head(self.value_dim)

    def build(self, shard: Shard, device: torch.device, dtype: torch.dtype) -> nn.Module:
        return LatentAttentionModule(self, shard, device, dtype)

    def _features(self, shard: Shard, size: int) -> Features:
        held = shard.heads(self.heads)
        return Features(self.heads * size, [range(held.start * size, held.stop * size)])

    def _query_parameters(self, shard: Shard) -> Parameters:
        hidden, queries = replicated(self.hidden_size), self._features(shard, self.query_dim)
        if self.query_latent_size is None:
            whole = linear("query", modules=["self_attn.q_proj"], outputs=[queries], inputs=hidden)
            return {"query_down": None, "query_norm": None, **whole}
        latent = replicated(self.query_latent_size)
        return {
            **linear(
                "query_down",
                modules=["self_attn.q_a_proj"],
                outputs=[latent],
                inputs=hidden,
                bias=self.bias,
            ),
            "query_norm": self.norms.weight("self_attn.q_a_layernorm", self.query_latent_size),
            **linear("query", modules=["self_attn.q_b_proj"], outputs=[queries], inputs=latent),
        }


class LatentAttentionModule(SublayerModule[LatentAttention]):
    query_down: Linear | None
    query_norm: Tensor | None
    query: Linear
    latent_down: Linear
    latent_norm: Tensor
    latent_up: Linear
    out: Linear

    def forward(self, rank: RankContext, hidden: Tensor, batch: Batch, state: State) -> Tensor:
        ops, spec = rank.ops, self.spec
        compressed = ops.product(hidden, self.norm, self.latent_down, self.eps)
        if self.query_down is None:
            queries = ops.product(hidden, self.norm, self.query, self.eps)
        else:
            latent = ops.product(hidden, self.norm, self.query_down, self.eps)
            queries = ops.product(latent, self.query_norm, self.query, spec.latent_eps)
        mixed = ops.attend_latents(
            queries.unflatten(1, (-1, spec.query_dim)),
            compressed,
            self.latent_norm,
            self.latent_up,
            state["rotation"],
            batch,
            state["latents"],
            eps=spec.latent_eps,
            scale=spec.scale,
            interleaved=spec.interleaved,
        )
        return self.add_output(rank, mixed, self.out, residual=hidden)
