"""One rank's shard of a model: the embedding, the layers and the output head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from graphfence.distributed.group import Group
from graphfence.inference.kernels.batch import Batch
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.ops import Ops
from graphfence.inference.layers.base import State
from graphfence.inference.layers.layer_output import LayerOutput
from graphfence.inference.layers.linear import RankContext
from graphfence.inference.layers.parameters import allocate
from graphfence.inference.models.spec import Spec


class Decoder(nn.Module):
    """Its parameters start uninitialized, and `load_shard` fills them.

    If `deferred`, they have no memory until then, so a quantized matrix never exists in 16 bits.
    """

    embedding: Linear
    norm: Tensor
    head: Linear | None
    # See `RankContext.symmetric`.
    symmetric: Tensor | None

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
        self.register_buffer("symmetric", symmetric, persistent=False)

        if deferred:
            device = torch.device("meta")
        allocate(self, spec.outer_parameters(self.shard), device, dtype)
        embedding = spec.per_layer_embedding
        self.per_layer_embedding = embedding.build(self.shard, device, dtype) if embedding else None
        self.layers = nn.ModuleList(
            nn.ModuleDict({each.name: each.build(self.shard, device, dtype) for each in layer})
            for layer in spec.layers
        )
        for module in self.modules():
            if isinstance(module, Linear):
                module.exact = spec.exact is not None

    def forward(
        self,
        tokens: Tensor,
        batches: Sequence[Batch],
        states: Sequence[State],
        trace: list[Tensor] | None = None,
    ) -> Tensor:
        """Returns the residual stream after the last layer, as float32 [tokens, hidden size].

        Each layer has a state and a batch, which places the `tokens` in that layer's page table.
        `trace` collects the stream after the embedding and after each layer.
        """
        rank = RankContext(self.ops, self.group, self.symmetric)
        hidden = self.ops.embed(tokens, self.embedding, self.first_token, self.spec.embedding_scale)
        hidden = self.group.sum_(hidden)
        embeddings: Sequence[Tensor | None] = [None] * len(self.layers)
        if self.per_layer_embedding is not None:
            embeddings = self.per_layer_embedding(rank, tokens, hidden).unbind()
        for layer, batch, state, own in zip(self.layers, batches, states, embeddings, strict=True):
            if trace is not None:
                trace.append(hidden)
            hidden = _run_layer(layer, rank, hidden, batch, state, embedding=own)
        if trace is not None:
            trace.append(hidden)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """The float32 logits of this rank's part of the vocabulary."""
        head, spec = self.embedding if self.head is None else self.head, self.spec
        logits = self.ops.head(hidden, self.norm, head, spec.final_norm.eps, spec.logit_scale)
        return logits if spec.logit_cap is None else self.ops.soft_cap(logits, spec.logit_cap)

    def gather(self, logits: Tensor) -> Tensor:
        """Joins the ranks' logits into those of the whole vocabulary."""
        return self.group.concatenate(logits, self.vocabulary_widths)


def _run_layer(
    layer: Any,
    rank: RankContext,
    hidden: Tensor,
    batch: Batch,
    state: State,
    embedding: Tensor | None,
) -> Tensor:
    """`layer` has a module for each part of a `Layer`, in order."""
    parts = dict(layer.items())
    output = parts.pop(LayerOutput.name, None)
    mixer, *feed_forwards = parts.values()
    mixed = mixer(rank, hidden, batch, state)
    summed: Any = mixed if output is None else None
    for feed_forward in feed_forwards:
        summed = feed_forward(rank, mixed, residual=summed)
    return summed if output is None else output(rank, mixed, summed, embedding)
