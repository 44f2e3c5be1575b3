"""The pool of KV cache pages, with their reference counts and the prefix cache."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b


def page_hash(before: bytes, tokens: Sequence[int]) -> bytes:
    """A collision-resistant hash of a page's tokens, chained to that of the page `before`."""
    return blake2b(before + array("i", tokens).tobytes(), digest_size=16).digest()


def scope_hash(cache_scope: str) -> bytes:
    """The hash that comes before a sequence's first page, and so sets its scope's pages apart."""
    # `person` makes this another hash function, so no scope can be spelled to equal a page's hash.
    return blake2b(cache_scope.encode(), digest_size=16, person=b"scope").digest()


class PagePool:
    """Pages 1 to `total`. A free page stays in the prefix cache until it is needed again.

    `StateTables` has a second pool, whose pages are recurrent states and their snapshots.
    """

    def __init__(self, total: int = 0) -> None:
        self._references = [0]
        self._empty: list[int] = []
        # Free pages that are still in the prefix cache, least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        # The full pages that the draft model has filled too.
        self.drafted: set[int] = set()
        # This is told the hash of each page that is evicted.
        self.on_evict: Callable[[bytes], None] = lambda _: None
        self.grow(total)

    @property
    def total(self) -> int:
        return len(self._references) - 1

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def grow(self, total: int) -> None:
        self._empty += range(total, self.total, -1)
        self._references += [0] * (total - self.total)

    def take(self) -> int:
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._by_hash[digest := self._hashes.pop(page)]
            self.on_evict(digest)
        self._references[page] = 1
        self.drafted.discard(page)
        return page

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached pages with these hashes, up to the first that is missing."""
        found = []
        for digest in hashes:
            if (page := self._by_hash.get(digest)) is None:
                break
            found.append(page)
        return found

    def count_free(self, pages: Iterable[int]) -> int:
        return sum(page in self._evictable for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._evictable.pop(page, None)
            self._references[page] += 1

    def publish(self, page: int, digest: bytes) -> None:
        """Adds a full page to the prefix cache. It is never written while it stays there.

        It replaces a free copy, whose eviction would hide all the pages that follow this one.
        """
        if self._by_hash.get(digest) in self._evictable:
            self.forget(digest)
        if self._by_hash.setdefault(digest, page) == page:
            self._hashes[page] = digest

    def forget(self, digest: bytes) -> None:
        """Takes the page with this hash out of the prefix cache, if it is there."""
        if (page := self._by_hash.pop(digest, None)) is not None:
            del self._hashes[page]
            if page in self._evictable:
                del self._evictable[page]
                self._empty.append(page)

    def release(self, pages: Sequence[int]) -> None:
        # The last page goes first, so that a prefix is evicted after what follows it.
        for page in reversed(pages):
            self._references[page] -= 1
            if self._references[page]:
                continue
            if page in self._hashes:
                self._evictable[page] = None
            else:
                self._empty.append(page)
