"""One rank's shard of a model: the embedding, the layers and the output head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from graphfence.distributed.group import Group
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.ops import Batch, Ops
from graphfence.inference.layers.base import State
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
        layer: Any
        for layer, batch, state in zip(self.layers, batches, states, strict=True):
            if trace is not None:
                trace.append(hidden)
            mixer, *feed_forwards = layer.values()
            hidden = mixed = mixer(rank, hidden, batch, state)
            for feed_forward in feed_forwards:
                hidden = feed_forward(rank, mixed, residual=hidden)
        if trace is not None:
            trace.append(hidden)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """The float32 logits of this rank's part of the vocabulary."""
        head, spec = self.embedding if self.head is None else self.head, self.spec
        return self.ops.head(hidden, self.norm, head, spec.final_norm.eps, spec.logit_scale)

    def gather(self, logits: Tensor) -> Tensor:
        """Joins the ranks' logits into those of the whole vocabulary."""
        return self.group.concatenate(logits, self.vocabulary_widths)
