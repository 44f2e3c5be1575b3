"""One rank's shard of a Llama, Mistral, Qwen2, Qwen3 or Granite decoder."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from graphfence.inference.models.spec import Spec, features
from graphfence.parallel.group import Group
from graphfence.parallel.layers import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from graphfence.parallel.plan import Shard
from graphfence.parallel.symmetric import sum_buffer


@dataclass(frozen=True, slots=True)
class Cache:
    """`keys` and `values` have a [batch, KV heads, capacity, head width] tensor for each layer.

    `rotation` is [capacity, head width]: each position's cosines, then its sines.
    """

    keys: list[Tensor]
    values: list[Tensor]
    rotation: Tensor


class Layer(nn.Module):
    """The parameters of one layer."""

    def __init__(self, spec: Spec, shard: Shard, group: Group, **like: Any) -> None:
        super().__init__()
        queries, kvs = spec.heads * spec.head_width, spec.kv_heads * spec.head_width
        query, kv = features(shard.query, spec), features(shard.kv, spec)
        self.attention_gain = _gain(spec.width, **like)
        self.mlp_gain = _gain(spec.width, **like)
        self.query_gain = _gain(spec.head_width, **like) if spec.head_norms else None
        self.key_gain = _gain(spec.head_width, **like) if spec.head_norms else None
        like["group"] = group
        parts = [query, _shifted(kv, queries), _shifted(kv, queries + kvs)]
        self.qkv = ColumnParallelLinear(
            spec.width, queries + 2 * kvs, spec.qkv_bias, parts=parts, **like
        )
        self.out = RowParallelLinear(queries, spec.width, spec.out_bias, part=query, **like)
        parts = [shard.mlp, _shifted(shard.mlp, spec.mlp)]
        self.gate_up = ColumnParallelLinear(
            spec.width, 2 * spec.mlp, spec.mlp_bias, parts=parts, **like
        )
        self.down = RowParallelLinear(spec.mlp, spec.width, spec.mlp_bias, part=shard.mlp, **like)


class Decoder(nn.Module):
    """`ops` is `kernels.reference` or `kernels.tuned`. The parameters start uninitialized.

    With a `symmetric` buffer, a decode step's projections are summed there and not by the group.
    """

    def __init__(
        self,
        spec: Spec,
        group: Group,
        ops: ModuleType,
        device: torch.device,
        dtype: torch.dtype,
        symmetric: Tensor | None = None,
    ) -> None:
        super().__init__()
        shards = spec.shards(group.size)
        self.spec, self.group, self.ops, self.shard = spec, group, ops, shards[group.rank]
        self.device, self.dtype = device, dtype
        self.vocabulary_widths = tuple(len(shard.vocabulary) for shard in shards)
        self.first_token = self.shard.vocabulary.start
        self.skipped_heads = self.shard.query.start % (spec.heads // spec.kv_heads)
        self.symmetric: Tensor | None
        self.register_buffer("symmetric", symmetric, persistent=False)

        like: dict[str, Any] = {"device": device, "dtype": dtype}
        rows = self.shard.vocabulary
        self.embedding = VocabParallelEmbedding(
            spec.vocabulary, spec.width, part=rows, group=group, **like
        )
        self.layers = nn.ModuleList(Layer(spec, self.shard, group, **like) for _ in spec.windows)
        self.gain = _gain(spec.width, **like)
        self.head = None
        if not spec.tied:
            self.head = ColumnParallelLinear(
                spec.width, spec.vocabulary, False, parts=[rows], group=group, **like
            )
        self.requires_grad_(False)

    def forward(
        self, tokens: Tensor, positions: Tensor, cache: Cache, trace: list[Tensor] | None = None
    ) -> Tensor:
        """The residual stream after the last layer, for [batch, tokens] that start at `positions`.

        `trace` collects it after the embedding and after each layer.
        """
        spec, ops = self.spec, self.ops
        table = self.embedding.weight
        hidden = self.group.sum_(ops.embed(tokens, table, self.first_token, spec.embedding_scale))
        layer: Any
        for index, layer in enumerate(self.layers):
            if trace is not None:
                trace.append(hidden)
            hidden = self._attend(layer, hidden, positions, cache, index)
            gate_up = layer.gate_up
            inner = ops.gate_up(hidden, layer.mlp_gain, gate_up.weight, gate_up.bias, spec.eps)
            hidden = self._add_projection(hidden, layer.down, inner)
        if trace is not None:
            trace.append(hidden)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """float32, for this rank's part of the vocabulary."""
        weight = self.embedding.weight if self.head is None else self.head.weight
        return self.ops.head(hidden, self.gain, weight, self.spec.eps, self.spec.logit_scale)

    def gather(self, logits: Tensor) -> Tensor:
        return self.group.concatenate(logits, self.vocabulary_widths)

    def _attend(
        self, layer: Any, hidden: Tensor, positions: Tensor, cache: Cache, index: int
    ) -> Tensor:
        spec, keys, values = self.spec, cache.keys[index], cache.values[index]
        query = self.ops.qkv(
            *(hidden, layer.attention_gain, layer.qkv.weight, layer.qkv.bias),
            *(layer.query_gain, layer.key_gain, spec.eps, cache.rotation, positions, keys, values),
        )
        mixed = self.ops.attend(
            *(query, keys, values, positions, spec.attention_scale, spec.windows[index]),
            *(spec.heads // spec.kv_heads, self.skipped_heads),
        )
        return self._add_projection(hidden, layer.out, mixed)

    def _add_projection(self, hidden: Tensor, layer: RowParallelLinear, x: Tensor) -> Tensor:
        scale = self.spec.residual_scale
        if x.shape[1] > 1:
            return torch.add(hidden, layer(x), alpha=scale)
        # Rank 0 alone adds the bias and the residual, so the sum is the new residual stream.
        bias, residual = (layer.bias, hidden) if self.group.rank == 0 else (None, None)
        if self.symmetric is None or self.group.name is None:
            return self.group.sum_(self.ops.project(x, layer.weight, bias, residual, scale))
        self.ops.project_into(x, layer.weight, bias, residual, scale, self.symmetric)
        return sum_buffer(self.symmetric, x.shape[0], self.group.name)


def _gain(width: int, **like: Any) -> nn.Parameter:
    return nn.Parameter(torch.empty(width, **like))


def _shifted(part: range, by: int) -> range:
    return range(part.start + by, part.stop + by)
