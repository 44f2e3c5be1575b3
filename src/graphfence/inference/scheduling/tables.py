"""The page tables of the running sequences.

Layers with the same sliding window share a page table, and all tables draw on one pool. A table
with a window frees the pages that have left it, so that other tables and sequences can use them.
"""

from typing import Any

from graphfence.inference.scheduling.pages import PagePool, page_hash, scope_hash
from graphfence.inference.scheduling.plan import TABLE_ROWS
from graphfence.inference.scheduling.sequences import RunningSequence, Sequence


class PageTables:
    """A window of 0 keeps every page. `entries` collects the changes to send to the device."""

    def __init__(self, pages: PagePool, page_tokens: int, windows: tuple[int, ...]) -> None:
        self.count, self.windowed = len(windows), any(windows)
        self.entries: list[tuple[int, int, int]] = []
        self._pages, self._size, self._windows = pages, page_tokens, windows

    def needed(self, tokens: int, at_once: int = 1) -> int:
        """The most pages that a sequence holds, if a step computes `at_once` of its tokens."""
        whole, ahead = -(-tokens // self._size), -(-at_once // self._size)
        return sum(
            min(whole, ahead - (1 - window) // self._size) if window else whole
            for window in self._windows
        )

    def find(self, sequence: Sequence[Any], most: int) -> list[list[int]]:
        """Finds the longest cached prefix of up to `most` pages. Returns each table's pages."""
        hashes = self._hashes(sequence, most)
        found: list[list[int]] = []
        while len(found) < self.count:
            table = len(found)
            first = self._passed(table, most * self._size)
            # A table with a window needs only the prefix's last pages, so it is searched backwards.
            indices = range(most - 1, first - 1, -1) if self._windows[table] else range(most)
            pages = self._pages.find(_in_table(hashes[index], table) for index in indices)
            if len(pages) < len(indices):
                found, most = [], indices[len(pages)]
            else:
                found.append([0] * first + pages[:: indices.step])
        return found

    def share(self, running: RunningSequence[Any]) -> None:
        """Takes references to the cached pages with which a sequence starts."""
        for table, pages in enumerate(running.tables):
            row = running.slot + table * TABLE_ROWS
            self.entries += [(row, index, page) for index, page in enumerate(pages) if page]
            self._pages.share(filter(None, pages))

    def missing(self, running: RunningSequence[Any], tokens: int) -> int:
        """How many more pages a sequence needs to hold this many tokens."""
        return max(0, -(-tokens // self._size) - len(running.pages)) * self.count

    def allocate(self, running: RunningSequence[Any], tokens: int) -> int:
        """Takes the missing pages while any are free, and returns how many tokens now have room."""
        for _ in range(min(self.missing(running, tokens), self._pages.free) // self.count):
            for table, pages in enumerate(running.tables):
                pages.append(self._pages.take())
                self.entries.append((running.slot + table * TABLE_ROWS, len(pages) - 1, pages[-1]))
        return min(tokens, len(running.pages) * self._size)

    def free_passed(self, running: RunningSequence[Any]) -> None:
        """Frees the pages that have left the sliding window. They stay in the prefix cache."""
        position = min(running.planned, len(running.sequence.tokens) - 1)
        for table, pages in enumerate(running.tables):
            first = stop = self._passed(table, position)
            while first and pages[first - 1]:
                first -= 1
            self._pages.release(pages[first:stop])
            pages[first:stop] = [0] * (stop - first)

    def publish(self, running: RunningSequence[Any], tokens: int) -> None:
        """Offers the prefix cache the pages that the sequence's first `tokens` fill."""
        full = tokens // self._size
        hashes = self._hashes(running.sequence, full)
        for table, pages in enumerate(running.tables):
            for index in range(running.hashed_pages, full):
                self._pages.publish(pages[index], _in_table(hashes[index], table))
        running.hashed_pages = full

    def release(self, running: RunningSequence[Any]) -> None:
        self._pages.release(held(running.tables))

    def _passed(self, table: int, position: int) -> int:
        """How many of the first pages lie wholly outside the window of a token at `position`."""
        window = self._windows[table]
        return max(0, position - window + 1) // self._size if window else 0

    def _hashes(self, sequence: Sequence[Any], pages: int) -> list[bytes]:
        hashes, size = sequence.hashes, self._size
        for start in range(len(hashes) * size, pages * size, size):
            before = hashes[-1] if hashes else _first_hash(sequence)
            hashes.append(page_hash(before, sequence.tokens[start : start + size]))
        return hashes


def held(tables: list[list[int]]) -> list[int]:
    """All of a sequence's pages, in the order of their positions."""
    return [page for pages in zip(*tables, strict=True) for page in pages if page]


def _first_hash(sequence: Sequence[Any]) -> bytes:
    """Longrope's long sequences start with a page of no tokens, which sets their pages apart."""
    scope = scope_hash(sequence.request.cache_scope)
    return page_hash(scope, ()) if sequence.long_rope else scope


def _in_table(digest: bytes, table: int) -> bytes:
    return digest + bytes([table]) if table else digest
