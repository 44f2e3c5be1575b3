"""Finds writes to a view of a DTensor that land in a gathered copy, and so never reach the DTensor.

To slice a sharded dimension, DTensor gathers the tensor and returns a view of the gathered copy.
Writing to that view is harmless if the program then uses only the view. It is a fault if the
program goes on to read the DTensor, or if no rank ever reads what was written.
"""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from weakref import WeakSet

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.accesses import Access, site_of
from graphfence.checker.analysis.calls import Record, Unused, Used
from graphfence.checker.analysis.findings import Finding, Site
from graphfence.checker.analysis.replays import Footprint
from graphfence.checker.analysis.results import path_to


@dataclass(eq=False)
class _Copy:
    # None once the shard is freed, because another tensor may then get its address.
    shard: ev.Allocation | None
    view: Site
    # The first write that nothing has read yet.
    unread: Access | None = None


class Gathers:
    """One rank's side. The watcher drops an unread write if any rank reads one from its line."""

    def __init__(self, publish: Callable[[Record], None]) -> None:
        self._publish = publish
        self.copies: dict[ev.Allocation, _Copy] = {}
        # For each shard, the writes that have missed it, by their call stacks.
        self.originals: dict[ev.Allocation, dict[int, tuple[Site, Access]]] = {}
        self._of_shard: dict[ev.Allocation, WeakSet[_Copy]] = {}
        self._gathering: set[ev.Allocation] = set()
        self._told: set[tuple[str, int]] = set()

    def gathering(self, event: ev.Gathering) -> None:
        self._gathering.add(event.shard)

    def gathered(self, event: ev.Gathered, rank: int) -> None:
        self._gathering.discard(event.shard)
        if (use := event.copy) is not None:
            lane = ev.shown(event.thread)
            view = Site("view", use.location, rank, lane, time.time(), op=event.op)
            copy = self.copies[use.allocation] = _Copy(shard=event.shard, view=view)
            self._of_shard.setdefault(event.shard, WeakSet()).add(copy)

    def touch(self, access: Access) -> None:
        use = access.use
        if (copy := self.copies.get(use.allocation)) is not None:
            if use.writes:
                copy.unread = copy.unread or access
                missed = self.originals.setdefault(copy.shard, {}) if copy.shard else {}
                missed[path_to(use.location)] = copy.view, access
            else:
                self._read(copy)
        # Taking another view is not yet a read: it may be of a part that was not written.
        if use.allocation not in self.originals or use.allocation in self._gathering:
            return
        if access.updates or not use.writes:
            for path, (view, write) in self.originals.pop(use.allocation).items():
                if self._is_news("missed", path):
                    self._publish(Unused(None, _lost(view, write)))
        elif use.region.covers(use.whole):
            # The program has written the values back, or has replaced them all.
            del self.originals[use.allocation]

    def replay(self, footprint: Footprint) -> None:
        for copy in self.copies.values():
            if copy.unread is not None and footprint.hit(copy.unread.use):
                self._read(copy)

    def deallocate(self, allocation: ev.Allocation) -> None:
        self.originals.pop(allocation, None)
        for each in self._of_shard.pop(allocation, ()):
            each.shard = None
        if (copy := self.copies.pop(allocation, None)) and copy.unread:
            path = path_to(copy.unread.use.location)
            if self._is_news("unread", path):
                self._publish(Unused(path, _lost(copy.view, copy.unread)))

    def unread(self) -> list[ev.Allocation]:
        return [allocation for allocation, copy in self.copies.items() if copy.unread]

    def finish(self, held: Collection[ev.Allocation]) -> None:
        """Judges the unread copies that are not `held` as dropped, and forgets all writes."""
        for allocation in self.unread():
            if allocation in held:
                self.copies[allocation].unread = None
            else:
                self.deallocate(allocation)
        self.originals.clear()

    def _read(self, copy: _Copy) -> None:
        if copy.unread is not None:
            path, copy.unread = path_to(copy.unread.use.location), None
            if self._is_news("read", path):
                self._publish(Used(path))

    def _is_news(self, what: str, path: int) -> bool:
        is_news = (what, path) not in self._told
        self._told.add((what, path))
        return is_news


def _lost(view: Site, write: Access) -> Finding:
    return Finding(
        rule="lost-write",
        ranks=(view.rank,),
        counts=(1,),
        message=f"{write.name} writes {write.use.label} in a copy that DTensor made for "
        f"{view.op}, so the DTensor keeps its old values",
        sites=(view, site_of("write", write, view.rank)),
        help="write to this rank's part of to_local(), or compute a new tensor and copy_ all of it "
        "into the DTensor",
    )
