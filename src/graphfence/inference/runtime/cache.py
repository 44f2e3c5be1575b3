"""A rank's pages of keys and values, and the table of which slot has which."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.inference.kernels.ops import PAGE_TOKENS
from graphfence.inference.models.decoder import Cache, Decoder
from graphfence.inference.models.spec import Rope
from graphfence.inference.runtime.transfers import upload
from graphfence.inference.scheduling.plan import SLOTS


class PagedCache:
    """It has `pages` pages besides page 0. Growing moves its tensors, and keeps what they hold.

    A draft model's cache lies `beside` its target's, grows with it, and shares its table.
    """

    def __init__(self, decoder: Decoder, beside: "PagedCache | None" = None) -> None:
        self._spec, self._device = decoder.spec, decoder.device
        self.pages = 0
        shape = (0, len(decoder.shard.kv), PAGE_TOKENS, decoder.spec.head_width)
        empty = [decoder.norm.new_empty(shape)] * len(decoder.layers)
        self.layers = Cache(list(empty), list(empty), [])
        self.table = torch.zeros((SLOTS + 1, 0), dtype=torch.int32, device=self._device)
        # The token of each row, if drafts need it.
        self.history: Tensor | None = None
        self._others: list[PagedCache] = []
        if beside is not None:
            beside._others.append(self)

    @property
    def share(self) -> float:
        """Of a page's memory, the part that the target's keys and values take."""
        caches = (self, *self._others)
        sizes = [sum(math.prod(keys.shape[1:]) for keys in each.layers.keys) for each in caches]
        return sizes[0] / sum(sizes)

    def keep_history(self) -> None:
        self.history = self.table.new_zeros(0)

    def grow(self, pages: int) -> None:
        """One tensor at a time, so that little is held twice. It may be interrupted."""
        self.table = _extended(self.table, 1, self._longest(pages))
        if self.history is not None:
            self.history = _extended(self.history, 0, (pages + 1) * PAGE_TOKENS)
        for cache in (self, *self._others):
            cache._grow_layers(pages)
            cache.table = self.table
        self.pages = pages

    def show(self, adopt: Callable[[Tensor, int], None]) -> None:
        """Each tensor, with its dimension that grows."""
        for layers in (cache.layers for cache in (self, *self._others)):
            for tensor in (*layers.keys, *layers.values, *layers.rotations):
                adopt(tensor, 0)
        adopt(self.table, 1)
        if self.history is not None:
            adopt(self.history, 0)

    def assign(self, entries: Sequence[tuple[int, int, int]]) -> None:
        if len(entries) == 1:
            # A lone decode's next page: one kernel, where a copy and an index take four.
            [(slot, index, page)] = entries
            self.table[slot, index].fill_(page)
            return
        slots, indices, pages = upload(entries, np.int32, self._device).T
        self.table[slots, indices] = pages

    def _longest(self, pages: int) -> int:
        # At least 2, because the compiler takes a size of 1 for a constant.
        return max(2, min(pages, -(-self._spec.context // PAGE_TOKENS)))

    def _grow_layers(self, pages: int) -> None:
        for tensors in (self.layers.keys, self.layers.values):
            for index in range(len(tensors)):
                tensors[index] = _extended(tensors[index], 0, pages + 1)
        positions = self._longest(pages) * PAGE_TOKENS
        ropes = [layer.rope for layer in self._spec.layers]
        rotations = {rope: self._rotation(rope, positions) for rope in set(ropes)}
        self.layers.rotations[:] = [rotations[rope] for rope in ropes]

    def _rotation(self, rope: Rope, positions: int) -> Tensor:
        frequencies = torch.tensor(rope.frequencies, dtype=torch.float32, device=self._device)
        angles = torch.arange(positions, device=self._device)[:, None] * frequencies
        still = (0, self._spec.head_width // 2 - len(frequencies))
        cos, sin = angles.cos() * rope.scale, angles.sin() * rope.scale
        return torch.cat([F.pad(cos, still, value=1.0), F.pad(sin, still)], dim=1)


def _extended(tensor: Tensor, dimension: int, size: int) -> Tensor:
    shape = list(tensor.shape)
    if shape[dimension] >= size:
        return tensor
    shape[dimension] = size
    longer = tensor.new_zeros(shape)
    longer.narrow(dimension, 0, tensor.shape[dimension]).copy_(tensor)
    return longer
