"""One rank's shard of the decoder that a `Spec` describes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from graphfence.distributed.group import Group
from graphfence.distributed.plan import Shard
from graphfence.distributed.symmetric import sum_buffer
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.ops import SMALL_BATCH, Batch, HeadTable, Ops, Routing
from graphfence.inference.models.spec import LayerSpec, Spec


@dataclass(frozen=True, slots=True)
class Cache:
    """For each layer, its pages of keys and of values, and its rotation of each position."""

    keys: list[Tensor]
    values: list[Tensor]
    rotations: list[Tensor]


class Layer(nn.Module):
    """The parameters of one layer."""

    def __init__(self, spec: Spec, own: LayerSpec, shard: Shard, **like: Any) -> None:
        super().__init__()
        queries, kvs = len(shard.query) * spec.head_width, len(shard.kv) * spec.head_width
        self.window, self.activation, self.experts = own.window, own.activation, own.experts
        self.norms_across_heads = own.norms_across_heads

        def vector(wanted: bool, size: int = spec.width) -> nn.Parameter | None:
            return _vector(size, **like) if wanted else None

        self.attention_norm, self.mlp_norm = vector(own.norms_before), vector(own.norms_before)
        self.attention_out_norm = vector(own.norms_after)
        self.mlp_out_norm = vector(own.norms_after)
        sizes = (queries, kvs) if own.norms_across_heads else (spec.head_width,) * 2
        self.query_norm, self.key_norm = (
            vector(own.norms_across_heads or own.head_norms, size) for size in sizes
        )
        self.sinks = vector(own.sinks, len(shard.query))
        self.qkv = Linear(queries + 2 * kvs, spec.width, spec.qkv_bias, **like)
        self.out = Linear(spec.width, queries, spec.out_bias, **like)
        self.dense = own.dense
        if own.dense:
            self.gate_up = Linear(2 * len(shard.mlp), spec.width, spec.mlp_bias, **like)
            self.down = Linear(spec.width, len(shard.mlp), spec.mlp_bias, **like)
        if own.experts is not None:
            count, bias, columns = own.experts.count, own.experts.bias, len(shard.experts)
            self.router = Linear(count, spec.width, bias, **like)
            self.experts_gate_up = Linear(count * 2 * columns, spec.width, bias, **like)
            self.experts_down = Linear(count * spec.width, columns, bias, **like)


class Decoder(nn.Module):
    """The parameters start uninitialized, and if `deferred` with no memory: `load_shard` gives it.

    With a `symmetric` buffer, a small batch's projections are summed there and not by the group.
    """

    def __init__(
        self,
        spec: Spec,
        group: Group,
        ops: Ops,
        device: torch.device,
        dtype: torch.dtype,
        symmetric: Tensor | None = None,
        deferred: bool = False,
    ) -> None:
        super().__init__()
        shards = spec.shards(group.size)
        self.spec, self.group, self.ops, self.shard = spec, group, ops, shards[group.rank]
        self.device, self.dtype = device, dtype
        self.vocabulary_widths = tuple(len(shard.vocabulary) for shard in shards)
        self.first_token = self.shard.vocabulary.start
        self.skipped_heads = self.shard.query.start % (spec.heads // spec.kv_heads)
        query, kv = self.shard.query, self.shard.kv
        self.head_table = HeadTable(
            *(spec.head_width, spec.heads, spec.kv_heads),
            *(query.start, len(query), kv.start, len(kv), min(1, self.skipped_heads)),
        )
        self.symmetric: Tensor | None
        self.register_buffer("symmetric", symmetric, persistent=False)

        like: dict[str, Any] = {"device": "meta" if deferred else device, "dtype": dtype}
        table = (len(self.shard.vocabulary), spec.width)
        self.embedding = Linear(*table, **like)
        self.layers = nn.ModuleList(Layer(spec, own, self.shard, **like) for own in spec.layers)
        self.norm = _vector(spec.width, **like)
        self.head = None if spec.tied else Linear(*table, **like)

    def forward(
        self,
        batch: Batch,
        cache: Cache,
        trace: list[Tensor] | None = None,
        by_layer: list[Batch] | None = None,
    ) -> Tensor:
        """The residual stream after the last layer.

        `trace` collects it after the embedding and after each layer. `by_layer` has the batch
        on each layer's own pages.
        """
        spec, ops = self.spec, self.ops
        embedded = ops.embed(batch.tokens, self.embedding, self.first_token, spec.embedding_scale)
        hidden = self.group.sum_(embedded)
        layer: Any
        for index, layer in enumerate(self.layers):
            if trace is not None:
                trace.append(hidden)
            hidden = self._attend(
                layer, hidden, by_layer[index] if by_layer else batch, cache, index
            )
            hidden = self._feed_forward(layer, hidden)
        if trace is not None:
            trace.append(hidden)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """float32, for this rank's part of the vocabulary."""
        head = self.embedding if self.head is None else self.head
        return self.ops.head(hidden, self.norm, head, self.spec.eps, self.spec.logit_scale)

    def gather(self, logits: Tensor) -> Tensor:
        return self.group.concatenate(logits, self.vocabulary_widths)

    def _attend(self, layer: Any, hidden: Tensor, batch: Batch, cache: Cache, index: int) -> Tensor:
        spec, ops, keys, values = self.spec, self.ops, cache.keys[index], cache.values[index]
        norms: Any = None if layer.query_norm is None else (layer.query_norm, layer.key_norm)
        rest = spec.eps, cache.rotations[index], batch, keys, values
        if layer.norms_across_heads:
            inputs = hidden, layer.attention_norm, layer.qkv, spec.eps, self.head_table
            projected, squares = ops.qkv_squares(*inputs)
            squares = self.group.sum_(squares)
            queries = ops.qkv_normed(projected, squares, self.head_table, norms, *rest)
        else:
            queries = ops.qkv(hidden, layer.attention_norm, layer.qkv, norms, *rest)
        mixed = ops.attend(
            *(queries, keys, values, batch, spec.attention_scale, layer.window),
            *(spec.heads // spec.kv_heads, self.skipped_heads, layer.sinks),
        )
        return self._add(hidden, mixed, layer.out, layer.attention_out_norm)

    def _feed_forward(self, layer: Any, hidden: Tensor) -> Tensor:
        ops, eps, norm, result = self.ops, self.spec.eps, layer.mlp_norm, hidden
        if layer.dense:
            inner = ops.gate_up(hidden, norm, layer.gate_up, eps, layer.activation)
            result = self._add(result, inner, layer.down, layer.mlp_out_norm)
        if layer.experts is not None:
            how = layer.experts.chosen, layer.experts.renormalizes
            routing = ops.route(hidden, norm, layer.router, eps, *how)
            matrix = layer.experts_gate_up
            inner = ops.experts_gate_up(hidden, norm, matrix, eps, layer.activation, routing)
            result = self._sum(inner, layer.experts_down, result, routing)
        return result

    def _add(self, hidden: Tensor, x: Tensor, matrix: Linear, norm: Tensor | None) -> Tensor:
        if norm is None:
            return self._sum(x, matrix, hidden)
        # A bias is added only along with a residual.
        summed = self._sum(x, matrix, None if matrix.bias is None else torch.zeros_like(hidden))
        return self.ops.add_norm(hidden, summed, norm, self.spec.eps)

    def _sum(
        self, x: Tensor, matrix: Linear, residual: Tensor | None, routing: Routing | None = None
    ) -> Tensor:
        # Rank 0 alone adds the bias and the residual, so the sum is the new residual stream.
        ops, buffer = self.ops, self.symmetric
        terms = x, matrix, residual if self.group.rank == 0 else None, self.spec.residual_scale
        if buffer is None or self.group.name is None or x.shape[0] > SMALL_BATCH:
            part = ops.project(*terms) if routing is None else ops.experts_project(*terms, routing)
            return ops.total(self.group.sum_(part))
        if routing is None:
            ops.project_into(*terms, buffer)
        else:
            ops.experts_project_into(*terms, routing, buffer)
        return ops.total(sum_buffer(buffer, x.shape[0], self.group.name))


def _vector(width: int, **like: Any) -> nn.Parameter:
    return nn.Parameter(torch.empty(width, **like), requires_grad=False)
