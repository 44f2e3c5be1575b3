"""A rank's cache: the state that its layers declare, and the page tables that index it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from graphfence.inference.kernels.batch import PAGE_TOKENS
from graphfence.inference.layers.base import STATE_TABLE, State, StateSpec
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime.page_layout import PageLayout, single_table
from graphfence.inference.runtime.transfers import upload
from graphfence.inference.scheduling.plan import MOST_SNAPSHOTS, TABLE_ROWS, SlotState
from graphfence.inference.scheduling.states import entries_for


class PagedCache:
    """The pool has `pages` pages for each page table, and page 0 for padding.

    Recurrent state is in a second pool, whose size follows the first, and which has an unused entry
    0. Both start empty. Growing them keeps their contents, but moves their tensors.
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
        self._drafts = 0
        # As `DeltaNetState.table` describes it.
        self._state_table = empty.new_zeros((TABLE_ROWS, 1 + MOST_SNAPSHOTS, 2))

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
        self._recurrent: list[tuple[State, str, StateSpec]] = []
        specs = decoder.spec.states(decoder.shard, decoder.dtype)
        for state, owner in zip(self.states, owners, strict=True):
            for name, spec in specs[owner].items():
                borrowed = self.states[owner].get(name)
                state[name] = self._new(spec) if borrowed is None else borrowed
                if spec.paged:
                    key = self.layout.places[owner], name, spec.heads, spec.shape, spec.dtype
                    self._paged[key].append((state, name))
                    self._page_bytes[key] = spec.entry_bytes * PAGE_TOKENS
                else:
                    self._recurrent.append((state, name, spec))
                    state[STATE_TABLE] = self._state_table

    @property
    def page_bytes(self) -> list[int]:
        """For each tensor, a draft model's included: what one more of `pages` adds to it."""
        caches = self, *self._draft_caches
        paged = [size * len(self.tables) for each in caches for size in each._page_bytes.values()]
        return paged + [-(-size // self.layout.pages_per_state) for size in self._entry_bytes()]

    @property
    def fixed_bytes(self) -> int:
        """The recurrent states that a cache of any size has, beside its `page_bytes`."""
        return self._entries(pages=0) * sum(self._entry_bytes())

    def allow_drafts(self, drafts: int) -> None:
        """Makes room for steps with this many drafts for each sequence. Call it before `grow`."""
        self.history, self._drafts = self.tables[0].new_zeros(0), drafts

    def for_draft(self, draft: Decoder) -> "PagedCache":
        """A cache for a draft model, which shares this one's page table and grows with it."""
        layout = replace(single_table(draft.spec), limits=self.layout.limits)
        self._draft_caches.append(cache := PagedCache(draft, layout))
        cache.tables, cache._drafts = self.tables, self._drafts
        return cache

    def grow(self, pages: int) -> None:
        """Replaces one tensor at a time, so that little is held twice. It is safe to interrupt."""
        pool = pages * len(self.tables)
        self.tables[:] = [_extended(table, 1, self._table_length(pool)) for table in self.tables]
        if self.history is not None:
            self.history = _extended(self.history, 0, (pool + 1) * PAGE_TOKENS)
        for cache in (self, *self._draft_caches):
            cache._grow_states(pool)
            cache._grow_recurrent(self._entries(pages))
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

    def assign_states(self, states: Sequence[SlotState]) -> None:
        """Writes `Plan.states` into the table of recurrent states."""
        rows = np.zeros((len(states), *self._state_table.shape[1:]), np.int32)
        for row, each in zip(rows, states, strict=True):
            row[: 1 + len(each.snapshots)] = [(each.entry, each.source), *each.snapshots]
        slots = upload([each.slot for each in states], np.int64, self._device)
        self._state_table[slots] = upload(rows, np.int32, self._device)
        for draft in self._draft_caches:
            if draft._recurrent:
                # A draft model neither writes snapshots nor starts from one.
                draft.assign_states([SlotState(row.slot, row.entry, row.entry) for row in states])

    def _new(self, spec: StateSpec) -> Tensor:
        start = (0, len(spec.heads), PAGE_TOKENS) if spec.paged else (0, len(spec.heads))
        shape = self._with_drafts(spec).shape
        return torch.zeros((*start, *shape), dtype=spec.dtype, device=self._device)

    def _with_drafts(self, spec: StateSpec) -> StateSpec:
        if not spec.grows_with_drafts:
            return spec
        return replace(spec, shape=(spec.shape[0] + self._drafts, *spec.shape[1:]))

    def _entries(self, pages: int) -> int:
        per_state = self.layout.pages_per_state
        return 1 + entries_for(pages, per_state) if per_state else 0

    def _entry_bytes(self) -> list[int]:
        specs = (spec for each in (self, *self._draft_caches) for _, _, spec in each._recurrent)
        return [self._with_drafts(spec).entry_bytes for spec in specs]

    def _grow_recurrent(self, entries: int) -> None:
        for state, name, spec in self._recurrent:
            held = state[name] if len(state[name]) else self._new(spec)
            state[name] = _extended(held, 0, entries)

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
