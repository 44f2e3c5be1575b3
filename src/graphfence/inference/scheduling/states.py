"""The recurrent state of running sequences, and the snapshots of it in the prefix cache.

A recurrent layer sums up all earlier tokens in one state, which cannot be cut back as pages can.
So a cached prefix is of use only up to a page at whose end there is a snapshot of that state.

States and snapshots share one pool of entries. A snapshot is written by the step that fills its
page, is found under that page's hash, and leaves the prefix cache with that page at the latest.
"""

from typing import Any

from graphfence.inference.scheduling.pages import PagePool
from graphfence.inference.scheduling.plan import MOST_SNAPSHOTS, SlotState
from graphfence.inference.scheduling.sequences import RecurrentState, RunningSequence, Sequence
from graphfence.inference.scheduling.tables import PageTables

# Even the smallest cache has this many entries, so that one conversation can keep its snapshots.
_LEAST_ENTRIES = 6
# A running sequence has use for its state, and a snapshot each of its prompt and its answer.
_ENTRIES_A_SEQUENCE = 3
# In case another prompt begins alike, a prompt leaves snapshots after these numbers of pages, and
# after every multiple of the last.
_GRID_PAGES = (16, 32, 64, 128)


def entries_for(pages: int, pages_per_state: int) -> int:
    """How many states and snapshots a cache of this many pages holds."""
    return _LEAST_ENTRIES + pages // pages_per_state


class StateTables:
    """Hands out the entries of the pool, which has one for each `pages_per_state` pages."""

    def __init__(
        self, pages: PagePool, tables: PageTables, page_tokens: int, pages_per_state: int
    ) -> None:
        self.pool = PagePool()
        self._pages, self._tables = pages, tables
        self._size, self._pages_per_state = page_tokens, pages_per_state
        self._changed: dict[int, SlotState] = {}
        # The sequences of a step run side by side, so a snapshot that one of them reads or writes
        # is held until the step is planned. One that is being written cannot be read yet.
        self._read: list[int] = []
        self._written: list[int] = []
        pages.on_evict = self.pool.forget
        self.follow_pages()

    def follow_pages(self) -> None:
        """Grows the pool to the size that goes with the KV cache's."""
        pages = self._pages.total // self._tables.count
        self.pool.grow(entries_for(pages, self._pages_per_state))

    def pages_for(self, sequences: int) -> int:
        """The size of a KV cache that comes with enough entries for this many running sequences."""
        entries = max(0, _ENTRIES_A_SEQUENCE * sequences - _LEAST_ENTRIES)
        return entries * self._pages_per_state * self._tables.count

    def cut_back(self, sequence: Sequence[Any], found: list[list[int]]) -> list[list[int]]:
        """Shortens a cached prefix, as `PageTables.find` gives it, until it ends at a snapshot."""
        while (pages := len(found[0])) and not self._snapshot(sequence, pages):
            earlier = (each for each in range(pages - 1, 0, -1) if self._snapshot(sequence, each))
            found = self._tables.find(sequence, next(earlier, 0))
        return found

    def take(self, sequence: Sequence[Any], reused: int, matched: int) -> RecurrentState | None:
        """The state for a sequence that starts after `reused` of its `matched` cached pages.

        Returns None if the sequence has to wait for a later step.
        """
        source = self._snapshot(sequence, reused)
        if source in self._written or self.pool.free <= self.pool.count_free([source]):
            return None
        if source:
            self.pool.share([source])
        # A template may rewrite the prompt's last few tokens in the next turn, so leave a margin.
        prompt_end = len(sequence.request.prompt) // self._size - 1
        # Where a prompt parts from a cached one, a third is likely to do so too.
        branch = [matched] if matched > reused + 1 else []
        return RecurrentState(self.pool.take(), source, wanted=[prompt_end, *branch])

    def prefill(self, running: RunningSequence[Any], start: int) -> None:
        """Plans the state and the snapshots of a chunk, once its pages have been published."""
        state, sequence = _state_of(running), running.sequence
        filled = range(start // self._size + 1, running.planned // self._size + 1)
        grid = [each for each in filled if each in _GRID_PAGES or each % _GRID_PAGES[-1] == 0]
        snapshots: list[tuple[int, int]] = []
        # The most useful come first, in case entries are short.
        for pages in (*state.wanted, *reversed(grid)):
            has_room = self.pool.free and len(snapshots) < MOST_SNAPSHOTS
            if has_room and pages in filled and not self._snapshot(sequence, pages):
                self._written.append(entry := self.pool.take())
                self.pool.publish(entry, sequence.hashes[pages - 1])
                snapshots.append((pages * self._size, entry))
        source = state.source or state.entry
        self._changed[running.slot] = SlotState(running.slot, state.entry, source, tuple(snapshots))
        if state.source:
            self._read.append(state.source)
            state.source = 0

    def decode(self, running: RunningSequence[Any], start: int, batch: int) -> None:
        """Orders a snapshot for each page that a step may fill, as any token may end the answer.

        `batch` counts the running sequences. If they are many, this would evict every other
        snapshot within a few steps, and is left out.
        """
        state, size = _state_of(running), self._size
        if _ENTRIES_A_SEQUENCE * batch > self.pool.total:
            return
        for position in range(start - start % size + size, running.planned + 1, size):
            has_room = self.pool.free and len(state.pending) < MOST_SNAPSHOTS
            if has_room and position not in state.pending:
                state.pending[position] = self.pool.take()
                snapshots = tuple(state.pending.items())
                self._changed[running.slot] = SlotState(
                    running.slot, state.entry, state.entry, snapshots
                )

    def confirm(self, running: RunningSequence[Any]) -> None:
        """Publishes the snapshot of the page that was just published, in place of the one before.

        Until now it could have held a draft that was rejected, as the page's last rows could.
        """
        state, sequence, pages = _state_of(running), running.sequence, running.hashed_pages
        if (entry := state.pending.pop(pages * self._size, None)) is None:
            return
        if not self._snapshot(sequence, pages):
            self.pool.publish(entry, sequence.hashes[pages - 1])
            if state.answer_end:
                self.pool.forget(sequence.hashes[state.answer_end - 1])
            state.answer_end = pages
        self.pool.release([entry])

    def release(self, running: RunningSequence[Any]) -> None:
        """Frees a sequence's entries. Snapshots that its next turn needs count as just used."""
        state, sequence = _state_of(running), running.sequence
        ends = (each for each in (*state.wanted, state.answer_end) if each <= running.hashed_pages)
        snapshots = list(filter(None, (self._snapshot(sequence, pages) for pages in ends)))
        self.pool.share(snapshots)
        held = (*snapshots, state.entry, state.source, *state.pending.values())
        self.pool.release(list(filter(None, held)))

    def changes(self) -> tuple[SlotState, ...]:
        """Ends the planning of a step, and returns its new rows of the device's table."""
        self.pool.release([*self._written, *self._read])
        changed, self._changed, self._read, self._written = self._changed, {}, [], []
        return tuple(changed.values())

    def _snapshot(self, sequence: Sequence[Any], pages: int) -> int:
        """The entry of the snapshot after this many of a sequence's pages, or 0."""
        found = self.pool.find([sequence.hashes[pages - 1]]) if pages > 0 else []
        return found[0] if found else 0


def _state_of(running: RunningSequence[Any]) -> RecurrentState:
    assert running.state is not None
    return running.state
