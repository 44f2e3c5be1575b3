"""Who holds each page of the cache, and which prefixes the pages still have."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import blake2b


def page_name(before: bytes, tokens: Sequence[int]) -> bytes:
    """Stands for a page's tokens and all that came `before`. Nobody can find two that collide."""
    return blake2b(before + array("i", tokens).tobytes(), digest_size=16).digest()


def scope_name(cache_scope: str) -> bytes:
    """The hash that comes before a sequence's first page, and so sets its scope's pages apart."""
    # `person` makes this another hash function, so no scope can be spelled to equal a page's name.
    return blake2b(cache_scope.encode(), digest_size=16, person=b"scope").digest()


class Pages:
    """Pages 1 to `total`. One that nobody holds keeps its name until it is needed for another."""

    def __init__(self, total: int = 0) -> None:
        self._holders = [0]
        self._blank: list[int] = []
        # Named, and held by nobody. The first was let go longest ago.
        self._resting: OrderedDict[int, None] = OrderedDict()
        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}
        # The full pages that the draft model has filled too.
        self.drafted: set[int] = set()
        self.grow(total)

    @property
    def total(self) -> int:
        return len(self._holders) - 1

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._resting)

    def grow(self, total: int) -> None:
        self._blank += range(total, self.total, -1)
        self._holders += [0] * (total - self.total)

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._resting.popitem(last=False)
            del self._by_name[self._names.pop(page)]
        self._holders[page] = 1
        self.drafted.discard(page)
        return page

    def find(self, names: Iterable[bytes]) -> list[int]:
        """The pages of as many of the first names as are there."""
        found = []
        for name in names:
            if (page := self._by_name.get(name)) is None:
                break
            found.append(page)
        return found

    def unheld(self, pages: Iterable[int]) -> int:
        return sum(page in self._resting for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._resting.pop(page, None)
            self._holders[page] += 1

    def publish(self, page: int, name: bytes) -> None:
        """The page is full, and is never written again while it has this name."""
        if self._by_name.setdefault(name, page) == page:
            self._names[page] = name

    def release(self, pages: Sequence[int]) -> None:
        # From the end, so that a prefix outlasts what follows it.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._names:
                self._resting[page] = None
            else:
                self._blank.append(page)
