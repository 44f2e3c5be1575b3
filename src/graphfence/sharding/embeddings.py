"""Which embeddings of a transformers model can be sharded, and their shards."""

import inspect
import re
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphfence.distributed.group import Group
from graphfence.sharding.layers import VocabParallelEmbedding
from graphfence.sharding.shards import Rule, Sharded, shard_of


class ScaledEmbedding(VocabParallelEmbedding):
    """An embedding that scales the rows that it looks up, as Gemma's does."""

    embed_scale: Tensor

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens) * self.embed_scale.to(self.weight)


def why_whole(model: nn.Module, name: str) -> str | None:
    table, parts = model.get_submodule(name), name.split(".")
    if type(table).forward is not nn.Embedding.forward and not is_scaled(table):
        return f"a {type(table).__name__} does more than look up and scale"
    # Such code may run only for images, which the trial has none of.
    reads = re.compile(rf"\.{parts[-1]}\.weight\b(?!\.(device|dtype))")
    for depth in range(len(parts)):
        above = type(model.get_submodule(".".join(parts[:depth])))
        with suppress(OSError, TypeError):
            if reads.search(inspect.getsource(above.forward)):
                return f"{above.__name__} reads the embedding's weight itself"
    return None


@torch.no_grad()
def is_scaled(table: Any) -> bool:
    if not isinstance(table, nn.Embedding) or not hasattr(table, "embed_scale"):
        return False
    tokens = torch.arange(table.num_embeddings, device=table.weight.device)
    scale = torch.as_tensor(table.embed_scale).to(table.weight)
    # Every row is compared, since some embeddings treat a few tokens specially.
    return all(
        torch.equal(table.forward(some), F.embedding(some, table.weight) * scale)
        for some in tokens.split(4096)
    )


def shard_table(whole: Any, rule: Rule, group: Group) -> Sharded:
    if type(whole).forward is nn.Embedding.forward:
        return shard_of(whole, rule, group)
    shard = shard_of(whole, rule, group, ScaledEmbedding)
    scale = torch.as_tensor(whole.embed_scale).to(whole.weight)
    shard.register_buffer("embed_scale", scale, persistent=False)
    return shard
