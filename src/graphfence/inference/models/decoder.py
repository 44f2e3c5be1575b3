"""One rank's shard of a Llama, Mistral, Qwen2, Qwen3 or Granite decoder."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from graphfence.inference.kernels.matrix import Matrix
from graphfence.inference.kernels.ops import SMALL_BATCH, Batch, Ops
from graphfence.inference.models.spec import LayerSpec, Spec
from graphfence.parallel.group import Group
from graphfence.parallel.plan import Shard
from graphfence.parallel.symmetric import sum_buffer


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
        self.window = own.window
        self.attention_norm = _norm(spec.width, **like)
        self.mlp_norm = _norm(spec.width, **like)
        self.query_norm = _norm(spec.head_width, **like) if own.head_norms else None
        self.key_norm = _norm(spec.head_width, **like) if own.head_norms else None
        self.qkv = Matrix(queries + 2 * kvs, spec.width, spec.qkv_bias, **like)
        self.out = Matrix(spec.width, queries, spec.out_bias, **like)
        self.gate_up = Matrix(2 * len(shard.mlp), spec.width, spec.mlp_bias, **like)
        self.down = Matrix(spec.width, len(shard.mlp), spec.mlp_bias, **like)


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
        self.symmetric: Tensor | None
        self.register_buffer("symmetric", symmetric, persistent=False)

        like: dict[str, Any] = {"device": "meta" if deferred else device, "dtype": dtype}
        table = (len(self.shard.vocabulary), spec.width)
        self.embedding = Matrix(*table, **like)
        self.layers = nn.ModuleList(Layer(spec, own, self.shard, **like) for own in spec.layers)
        self.norm = _norm(spec.width, **like)
        self.head = None if spec.tied else Matrix(*table, **like)

    def forward(self, batch: Batch, cache: Cache, trace: list[Tensor] | None = None) -> Tensor:
        """The residual stream after the last layer.

        `trace` collects it after the embedding and after each layer.
        """
        spec, ops = self.spec, self.ops
        embedded = ops.embed(batch.tokens, self.embedding, self.first_token, spec.embedding_scale)
        hidden = self.group.sum_(embedded)
        layer: Any
        for index, layer in enumerate(self.layers):
            if trace is not None:
                trace.append(hidden)
            hidden = self._attend(layer, hidden, batch, cache, index)
            inner = ops.gate_up(hidden, layer.mlp_norm, layer.gate_up, spec.eps)
            hidden = self._add_projection(hidden, layer.down, inner)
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
        spec, keys, values = self.spec, cache.keys[index], cache.values[index]
        head_norms = None if layer.query_norm is None else (layer.query_norm, layer.key_norm)
        queries = self.ops.qkv(
            *(hidden, layer.attention_norm, layer.qkv, head_norms, spec.eps),
            *(cache.rotations[index], batch, keys, values),
        )
        mixed = self.ops.attend(
            *(queries, keys, values, batch, spec.attention_scale, layer.window),
            *(spec.heads // spec.kv_heads, self.skipped_heads),
        )
        return self._add_projection(hidden, layer.out, mixed)

    def _add_projection(self, hidden: Tensor, matrix: Matrix, x: Tensor) -> Tensor:
        # Rank 0 alone adds the bias and the residual, so the sum is the new residual stream.
        residual, scale = hidden if self.group.rank == 0 else None, self.spec.residual_scale
        if self.symmetric is None or self.group.name is None or x.shape[0] > SMALL_BATCH:
            return self.ops.total(self.group.sum_(self.ops.project(x, matrix, residual, scale)))
        self.ops.project_into(x, matrix, residual, scale, self.symmetric)
        return self.ops.total(sum_buffer(self.symmetric, x.shape[0], self.group.name))


def _norm(width: int, **like: Any) -> nn.Parameter:
    return nn.Parameter(torch.empty(width, **like), requires_grad=False)
