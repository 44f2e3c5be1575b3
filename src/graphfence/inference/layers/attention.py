"""Grouped-query attention over a paged KV cache. The ranks divide its query heads."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from graphfence.inference.kernels.attention.ops import UNSCALED, CacheScales, HeadTable
from graphfence.inference.kernels.attention.scale_queries import scale_queries
from graphfence.inference.kernels.batch import Batch
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.ops import SIGMOID
from graphfence.inference.layers.base import Mixer, PositionTable, State, StateSpec, SublayerModule
from graphfence.inference.layers.linear import RankContext
from graphfence.inference.layers.parameters import (
    Features,
    Parameters,
    ParameterSpec,
    linear,
    replicated,
    vector,
)
from graphfence.inference.layers.rope import Rope
from graphfence.inference.layers.shard import ExactChunks, RankLimit, Shard


@dataclass(frozen=True, slots=True)
class QueryScaling:
    """Multiplies a query by `1 + beta * ln(1 + position // period)`, as Llama 4 introduced."""

    beta: float
    period: int

    def table(self, positions: int, device: torch.device) -> Tensor:
        periods = range(-(-positions // self.period))
        factors = [1 + self.beta * math.log1p(period) for period in periods]
        index = torch.arange(positions, device=device) // self.period
        return torch.tensor(factors, dtype=torch.float32, device=device)[index]


@dataclass(frozen=True, kw_only=True)
class Attention(Mixer):
    name: ClassVar[str] = "attention"
    kv_heads: int
    head_dim: int
    rope: Rope
    # The factor on a query's dot product with a key.
    scale: float
    query_scaling: QueryScaling | None = None
    # How many of the latest tokens a query sees, or 0 for all.
    window: int = 0
    # Whether queries and keys get an RMS norm, and over which of their elements.
    qk_norm: Literal["per_head", "across_heads"] | None = None
    # Whether each head's values get an RMS norm, which has no weight.
    value_norm: bool = False
    # Whether each head has a learned score that takes part in its softmax.
    sinks: bool = False
    # Whether the query projection holds, for each head, its query and then a gate of the same
    # size. The head's output is multiplied by the sigmoid of that gate.
    output_gate: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    # With these scales, keys and values are cached in fp8.
    fp8_cache: CacheScales | None = None
    # The checkpoint's modules for queries, keys and values, or one module that holds all three.
    qkv_modules: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")

    def __post_init__(self) -> None:
        # The ops have these two only along with norms by head.
        assert self.qk_norm == "per_head" or (not self.value_norm and self.state_of_layer is None)

    def heads_of(self, shard: Shard) -> tuple[range, range]:
        """A rank's query heads, and the KV heads that they use. Two ranks may share a KV head."""
        query, group = shard.heads(self.heads), self.heads // self.kv_heads
        return query, range(query[0] // group, query[-1] // group + 1)

    def rank_limit(self, exact: ExactChunks | None) -> RankLimit:
        return RankLimit(self.heads, f"this model has {self.heads} attention heads")

    def sharding(self, shard: Shard) -> dict[str, range]:
        return dict(zip(("query heads", "KV heads"), self.heads_of(shard), strict=True))

    def parameters(self, shard: Shard) -> Parameters:
        query_heads, kv_heads = self.heads_of(shard)
        queries = self._features(self.heads, query_heads)
        kvs, hidden = self._features(self.kv_heads, kv_heads), replicated(self.hidden_size)
        query_rows, gate_rows = self._query_rows(query_heads)
        rotated = [
            Features(total, [part for rows in held for part in self.rope.row_order(rows)])
            for total, held in (query_rows, kvs)
        ]
        query_norm = key_norm = None
        if self.qk_norm == "per_head":
            query_norm = self._norm("q_norm", replicated(self.head_dim))
            key_norm = self._norm("k_norm", replicated(self.head_dim))
        elif self.qk_norm == "across_heads":
            query_norm, key_norm = self._norm("q_norm", queries), self._norm("k_norm", kvs)
        # A projection of which no rows are held still counts, for the rows of a fused module.
        no_kvs = [Features(kvs.total, [])] * 2
        projections = [*rotated, kvs]
        if self.state_of_layer is not None:
            projections, key_norm = [rotated[0], *no_kvs], None
        gate: Parameters = {"gate": None}
        if self.output_gate:
            outputs = [gate_rows, *no_kvs]
            gate = linear(
                "gate", modules=self.qkv_modules, outputs=outputs, inputs=hidden, bias=self.qkv_bias
            )
        sinks = vector("self_attn.sinks", Features(self.heads, [query_heads]))
        return {
            "query_norm": query_norm,
            "key_norm": key_norm,
            "sinks": sinks if self.sinks else None,
            **linear(
                "qkv",
                modules=self.qkv_modules,
                outputs=projections,
                inputs=hidden,
                bias=self.qkv_bias,
            ),
            **gate,
            **linear(
                "out",
                modules=["self_attn.o_proj"],
                outputs=[hidden],
                inputs=queries,
                bias=self.out_bias,
                chunk=shard.exact.of_head(self.head_dim) if shard.exact else 0,
            ),
        }

    def state(self, shard: Shard, dtype: torch.dtype) -> dict[str, StateSpec]:
        if self.state_of_layer is not None:
            return {}
        _, kv_heads = self.heads_of(shard)
        dtype = dtype if self.fp8_cache is None else torch.float8_e4m3fn
        pages = StateSpec(heads=kv_heads, shape=(self.head_dim,), dtype=dtype, window=self.window)
        return {"keys": pages, "values": pages}

    def position_tables(self) -> dict[str, PositionTable]:
        if self.query_scaling is None:
            return {"rotation": self.rope}
        return {"rotation": self.rope, "query_factors": self.query_scaling}

    def exact_terms(self, exact: ExactChunks) -> int:
        return self.heads * self.head_dim // exact.of_head(self.head_dim)

    def build(self, shard: Shard, device: torch.device, dtype: torch.dtype) -> nn.Module:
        return AttentionModule(self, shard, device, dtype)

    def _features(self, count: int, held: range) -> Features:
        size = self.head_dim
        return Features(count * size, [range(held.start * size, held.stop * size)])

    def _query_rows(self, held: range) -> tuple[Features, Features]:
        """The query projection's rows for the queries of the `held` heads, and for their gates."""
        size, total = self.head_dim, self.heads * self.head_dim
        if not self.output_gate:
            return self._features(self.heads, held), Features(total, [])
        starts = [2 * size * head for head in held]
        return (
            Features(2 * total, [range(start, start + size) for start in starts]),
            Features(2 * total, [range(start + size, start + 2 * size) for start in starts]),
        )

    def _norm(self, module: str, features: Features) -> ParameterSpec:
        """A norm of queries or keys, whose weights are reordered as their projection's rows are."""
        [rows] = features.held
        ordered = Features(features.total, self.rope.row_order(rows))
        return vector(f"self_attn.{module}.weight", ordered, self.norms.offset)


class AttentionModule(SublayerModule[Attention]):
    qkv: Linear
    gate: Linear | None
    out: Linear
    query_norm: Tensor | None
    key_norm: Tensor | None
    sinks: Tensor | None

    def __init__(
        self, spec: Attention, shard: Shard, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(spec, shard, device, dtype)
        query, kv = spec.heads_of(shard)
        self.group_size = spec.heads // spec.kv_heads
        # A shard may begin within a group. This many of the group's heads are on earlier ranks.
        self.skipped_heads = query.start % self.group_size
        self.head_table = HeadTable(
            width=spec.head_dim,
            all_queries=spec.heads,
            all_keys=spec.kv_heads,
            first_query=query.start,
            queries=len(query),
            first_key=kv.start,
            keys=len(kv),
            shared=min(1, self.skipped_heads),
        )

    def forward(self, rank: RankContext, hidden: Tensor, batch: Batch, state: State) -> Tensor:
        ops, spec, eps = rank.ops, self.spec, self.eps
        keys, values, rotation = state["keys"], state["values"], state["rotation"]
        scales = spec.fp8_cache or UNSCALED
        norms: Any = (self.query_norm, self.key_norm) if spec.qk_norm else None
        if spec.qk_norm == "across_heads":
            # This norm needs the sum of squares over all heads, and other ranks hold some of them.
            table = self.head_table
            projected, squares = ops.qkv_squares(hidden, self.norm, self.qkv, eps, table)
            squares = rank.group.sum_(squares)
            queries = ops.qkv_normed(
                projected, squares, table, norms, eps, rotation, batch, keys, values, scales
            )
        elif spec.state_of_layer is not None:
            queries = ops.queries(hidden, self.norm, self.qkv, norms[0], eps, rotation, batch)
        else:
            queries = ops.qkv(
                hidden,
                self.norm,
                self.qkv,
                norms,
                eps,
                rotation,
                batch,
                keys,
                values,
                scales,
                value_norm=spec.value_norm,
            )
        if spec.query_scaling is not None:
            queries = scale_queries(queries, state["query_factors"], batch.positions)
        mixed = ops.attend(
            queries,
            keys,
            values,
            batch,
            scale=spec.scale,
            window=spec.window,
            group=self.group_size,
            skipped=self.skipped_heads,
            sinks=self.sinks,
            exact=self.out.exact,
            cache_scales=scales,
        )
        if self.gate is not None:
            mixed = ops.gate(hidden, self.norm, self.gate, eps, SIGMOID, up=mixed)
        return self.add_output(rank, mixed, self.out, residual=hidden)
