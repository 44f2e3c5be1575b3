"""A rank's cache: the state that its layers declare, and the page tables that index it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from graphfence.inference.kernels.ops import PAGE_TOKENS
from graphfence.inference.layers.base import State, StateSpec
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime.page_layout import PageLayout, single_table
from graphfence.inference.runtime.transfers import upload
from graphfence.inference.scheduling.plan import TABLE_ROWS


class PagedCache:
    """The pool has `pages` pages for each page table, and page 0 for padding.

    It starts empty. Growing it keeps its contents, but moves its tensors.
    """

    def __init__(self, decoder: Decoder, layout: PageLayout | None = None) -> None:
        self._spec, self._device = decoder.spec, decoder.device
        self.layout, self.pages = layout or single_table(decoder.spec), 0
        # [slots, pages of a sequence] each
        empty = torch.zeros((TABLE_ROWS, 0), dtype=torch.int32, device=self._device)
        self.tables = [empty] * len(self.layout.windows)
        # For speculative decoding: the token at each row of the first table's pages.
        self.history: Tensor | None = None
        self._draft_caches: list[PagedCache] = []

        # A layer that reads another's state also uses that layer's page table.
        owners = [
            index if layer.mixer.state_of_layer is None else layer.mixer.state_of_layer
            for index, layer in enumerate(decoder.spec.layers)
        ]
        self.table_of_layer = tuple(self.layout.tables[owner] for owner in owners)
        self.states: list[State] = [{} for _ in owners]
        # Each paged tensor is listed with every (state, name) under which a layer finds it.
        self._paged: dict[Hashable, list[tuple[State, str]]] = defaultdict(list)
        self._page_bytes: dict[Hashable, int] = {}
        specs = decoder.spec.states(decoder.shard, decoder.dtype)
        for state, owner in zip(self.states, owners, strict=True):
            for name, spec in specs[owner].items():
                borrowed = self.states[owner].get(name)
                state[name] = self._new(spec) if borrowed is None else borrowed
                if spec.paged:
                    key = self.layout.places[owner], name, spec.heads, spec.shape, spec.dtype
                    self._paged[key].append((state, name))
                    self._page_bytes[key] = spec.entry_bytes * PAGE_TOKENS

    @property
    def page_bytes(self) -> list[int]:
        """For each paged tensor, a draft model's included: what one more of `pages` adds to it."""
        caches = self, *self._draft_caches
        return [size * len(self.tables) for each in caches for size in each._page_bytes.values()]

    def keep_history(self) -> None:
        self.history = self.tables[0].new_zeros(0)

    def for_draft(self, draft: Decoder) -> "PagedCache":
        """A cache for a draft model, which shares this one's page table and grows with it."""
        self._draft_caches.append(cache := PagedCache(draft))
        cache.tables = self.tables
        return cache

    def grow(self, pages: int) -> None:
        """Replaces one tensor at a time, so that little is held twice. It is safe to interrupt."""
        pool = pages * len(self.tables)
        self.tables[:] = [_extended(table, 1, self._table_length(pool)) for table in self.tables]
        if self.history is not None:
            self.history = _extended(self.history, 0, (pool + 1) * PAGE_TOKENS)
        for cache in (self, *self._draft_caches):
            cache._grow_states(pool)
        self.pages = pages

    def register(self, adopt: Callable[[Tensor, int], None]) -> None:
        """Calls `adopt` with each tensor and its dimension that may grow."""
        for cache in (self, *self._draft_caches):
            for state in cache.states:
                for tensor in state.values():
                    adopt(tensor, 0)
        for table in self.tables:
            adopt(table, 1)
        if self.history is not None:
            adopt(self.history, 0)

    def assign(self, entries: Sequence[tuple[int, int, int]]) -> None:
        """Writes the entries of `Plan.pages` into the page tables."""
        for number, table in enumerate(self.tables):
            own = [(row % TABLE_ROWS, *at) for row, *at in entries if row // TABLE_ROWS == number]
            if len(own) == 1:
                # The usual case at batch 1. This is one kernel, where an upload would take four.
                [(slot, index, page)] = own
                table[slot, index].fill_(page)
            elif own:
                slots, indices, pages = upload(own, np.int32, self._device).T
                table[slots, indices] = pages

    def _new(self, spec: StateSpec) -> Tensor:
        heads = len(spec.heads)
        start = (0, heads, PAGE_TOKENS) if spec.paged else (TABLE_ROWS, heads)
        return torch.zeros((*start, *spec.shape), dtype=spec.dtype, device=self._device)

    def _table_length(self, pool: int) -> int:
        """The most pages of one sequence. It is at least 2, as Dynamo takes 1 for a constant."""
        most, full_tables = -(-self._spec.context // PAGE_TOKENS), self.layout.windows.count(0)
        return max(2, min(pool // full_tables, most) if full_tables else most)

    def _grow_states(self, pool: int) -> None:
        for users in self._paged.values():
            state, name = users[0]
            longer = _extended(state[name], 0, pool + 1)
            for state, name in users:
                state[name] = longer
        positions = self._table_length(pool) * PAGE_TOKENS
        wanted = [layer.mixer.position_tables() for layer in self._spec.layers]
        distinct = {each for tables in wanted for each in tables.values()}
        built = {each: each.table(positions, self._device) for each in distinct}
        for state, tables in zip(self.states, wanted, strict=True):
            state.update({name: built[each] for name, each in tables.items()})


def _extended(tensor: Tensor, dimension: int, size: int) -> Tensor:
    shape = list(tensor.shape)
    if shape[dimension] >= size:
        return tensor
    shape[dimension] = size
    longer = tensor.new_zeros(shape)
    longer.narrow(dimension, 0, tensor.shape[dimension]).copy_(tensor)
    return longer
