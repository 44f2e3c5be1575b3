"""Which pages each seat holds.

Layers with the same window share a page table, and all tables draw on one pool. A table with a
window gives back the pages that its seat has passed, so a page moves to where it is needed.
"""

from collections.abc import Sequence as Each
from typing import Any

from graphfence.inference.scheduling.pages import Pages, page_name, scope_name
from graphfence.inference.scheduling.plan import TABLE_ROWS
from graphfence.inference.scheduling.sequences import RunningSequence, Sequence


class Tables:
    """A window of 0 keeps all. `entries` collects what the device has to be told."""

    def __init__(self, pages: Pages, page_tokens: int, windows: Each[int]) -> None:
        self.count, self.windowed = len(windows), any(windows)
        self.entries: list[tuple[int, int, int]] = []
        self._pages, self._size, self._windows = pages, page_tokens, windows

    def needed(self, tokens: int, at_once: int = 1) -> int:
        """The most pages that a sequence holds, if it takes in so many tokens `at_once`."""
        whole, ahead = -(-tokens // self._size), -(-at_once // self._size)
        return sum(
            min(whole, ahead - (1 - window) // self._size) if window else whole
            for window in self._windows
        )

    def find(self, sequence: Sequence[Any], most: int) -> list[list[int]]:
        """For the longest prefix of up to `most` pages, each table's pages that are needed."""
        names = self._names(sequence, most)
        found: list[list[int]] = []
        while len(found) < self.count:
            table = len(found)
            first = self._passed(table, most * self._size)
            # From its end, because a window needs no start.
            indices = range(most - 1, first - 1, -1) if self._windows[table] else range(most)
            pages = self._pages.find(_in_table(names[index], table) for index in indices)
            if len(pages) < len(indices):
                found, most = [], indices[len(pages)]
            else:
                found.append([0] * first + pages[:: indices.step])
        return found

    def share(self, seat: RunningSequence[Any]) -> None:
        """It starts with the pages that were found."""
        for table, pages in enumerate(seat.tables):
            row = seat.slot + table * TABLE_ROWS
            self.entries += [(row, index, page) for index, page in enumerate(pages) if page]
            self._pages.share(filter(None, pages))

    def short(self, seat: RunningSequence[Any], tokens: int) -> int:
        """The pages that it lacks for so many tokens."""
        return max(0, -(-tokens // self._size) - len(seat.pages)) * self.count

    def cover(self, seat: RunningSequence[Any], tokens: int) -> int:
        """Takes those, as far as they are free, and returns how many of the tokens have room."""
        for _ in range(min(self.short(seat, tokens), self._pages.free) // self.count):
            for table, pages in enumerate(seat.tables):
                pages.append(self._pages.take())
                self.entries.append((seat.slot + table * TABLE_ROWS, len(pages) - 1, pages[-1]))
        return min(tokens, len(seat.pages) * self._size)

    def give_back(self, seat: RunningSequence[Any]) -> None:
        """What no step reads that is not yet launched. A prefix can still be found there."""
        position = min(seat.planned, len(seat.sequence.tokens) - 1)
        for table, pages in enumerate(seat.tables):
            first = stop = self._passed(table, position)
            while first and pages[first - 1]:
                first -= 1
            self._pages.release(pages[first:stop])
            pages[first:stop] = [0] * (stop - first)

    def publish(self, seat: RunningSequence[Any], tokens: int) -> None:
        full = tokens // self._size
        names = self._names(seat.sequence, full)
        for table, pages in enumerate(seat.tables):
            for index in range(seat.published, full):
                self._pages.publish(pages[index], _in_table(names[index], table))
        seat.published = full

    def release(self, seat: RunningSequence[Any]) -> None:
        self._pages.release(held(seat.tables))

    def _passed(self, table: int, position: int) -> int:
        """How many first pages a token there does not see."""
        window = self._windows[table]
        return max(0, position - window + 1) // self._size if window else 0

    def _names(self, sequence: Sequence[Any], pages: int) -> list[bytes]:
        names, size = sequence.names, self._size
        for start in range(len(names) * size, pages * size, size):
            before = names[-1] if names else scope_name(sequence.request.cache_scope)
            names.append(page_name(before, sequence.tokens[start : start + size]))
        return names


def held(tables: list[list[int]]) -> list[int]:
    """In the order of their positions."""
    return [page for pages in zip(*tables, strict=True) for page in pages if page]


def _in_table(name: bytes, table: int) -> bytes:
    return name + bytes([table]) if table else name
