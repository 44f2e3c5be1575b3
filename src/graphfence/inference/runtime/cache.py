"""A rank's pages of keys and values, and the tables of which slot has which."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.inference.kernels.ops import PAGE_TOKENS
from graphfence.inference.models.decoder import Cache, Decoder
from graphfence.inference.models.spec import Rope
from graphfence.inference.runtime.page_layout import PageLayout, whole_pages
from graphfence.inference.runtime.transfers import upload
from graphfence.inference.scheduling.plan import TABLE_ROWS


class PagedCache:
    """It has `pages` pages for each table, and page 0. Growing moves its tensors, and keeps all."""

    def __init__(self, decoder: Decoder, layout: PageLayout | None = None) -> None:
        self._spec, self._device = decoder.spec, decoder.device
        self.layout, self.pages = layout or whole_pages(decoder.spec), 0
        shape = (0, len(decoder.shard.kv), PAGE_TOKENS, decoder.spec.head_width)
        empty = [decoder.norm.new_empty(shape)] * len(decoder.layers)
        self.layers = Cache(list(empty), list(empty), [])
        table = torch.zeros((TABLE_ROWS, 0), dtype=torch.int32, device=self._device)
        self.tables = [table] * len(self.layout.windows)
        # The token of each row in the first table's pages, if drafts need it.
        self.history: Tensor | None = None
        self._drafts: list[PagedCache] = []

    def keep_history(self) -> None:
        self.history = self.tables[0].new_zeros(0)

    def beside(self, draft: Decoder) -> "PagedCache":
        """A draft model's cache, which has the same pages and table, and grows with this one."""
        self._drafts.append(cache := PagedCache(draft))
        cache.tables = self.tables
        return cache

    def fitting(self, plain: int) -> int:
        """How far it can grow, if `whole_pages` with no draft could grow to `plain`."""
        layers, tensors = len(self._spec.layers), len(set(self.layout.tensors))
        plain_page = layers * math.prod(self.layers.keys[0].shape[1:])
        page = len(self.tables) * sum(cache._page_elements() for cache in (self, *self._drafts))
        share = plain_page / page
        # While it grows, one tensor is there twice.
        twice = self.pages * (1 / tensors - share / layers) / 2
        return self.pages + math.floor((plain - self.pages) * share - twice)

    def grow(self, pages: int) -> None:
        """One tensor at a time, so that little is held twice. It may be interrupted."""
        pool = pages * len(self.tables)
        self.tables[:] = [_extended(table, 1, self._longest(pool)) for table in self.tables]
        if self.history is not None:
            self.history = _extended(self.history, 0, (pool + 1) * PAGE_TOKENS)
        for cache in (self, *self._drafts):
            cache._grow_layers(pool)
        self.pages = pages

    def show(self, adopt: Callable[[Tensor, int], None]) -> None:
        """Each tensor, with its dimension that grows."""
        for layers in (cache.layers for cache in (self, *self._drafts)):
            for tensor in (*layers.keys, *layers.values, *layers.rotations):
                adopt(tensor, 0)
        for table in self.tables:
            adopt(table, 1)
        if self.history is not None:
            adopt(self.history, 0)

    def assign(self, entries: Sequence[tuple[int, int, int]]) -> None:
        for number, table in enumerate(self.tables):
            own = [(row % TABLE_ROWS, *at) for row, *at in entries if row // TABLE_ROWS == number]
            if len(own) == 1:
                # A lone decode's next page: one kernel, where a copy and an index take four.
                [(slot, index, page)] = own
                table[slot, index].fill_(page)
            elif own:
                slots, indices, pages = upload(own, np.int32, self._device).T
                table[slots, indices] = pages

    def _page_elements(self) -> int:
        return len(set(self.layout.tensors)) * math.prod(self.layers.keys[0].shape[1:])

    def _longest(self, pool: int) -> int:
        """The pages of a sequence. At least 2, because the compiler takes 1 for a constant."""
        most, keeping = -(-self._spec.context // PAGE_TOKENS), self.layout.windows.count(0)
        return max(2, min(pool // keeping, most) if keeping else most)

    def _grow_layers(self, pool: int) -> None:
        places = self.layout.tensors
        for tensors in (self.layers.keys, self.layers.values):
            for place in set(places):
                longer = _extended(tensors[places.index(place)], 0, pool + 1)
                tensors[:] = [longer if at == place else tensors[n] for n, at in enumerate(places)]
        positions = self._longest(pool) * PAGE_TOKENS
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
