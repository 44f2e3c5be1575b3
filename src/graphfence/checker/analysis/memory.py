"""The history of memory: for each allocation, the accesses that a later one could race with."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from graphfence.checker.analysis.accesses import Access, conflict
from graphfence.checker.analysis.events import Space, Use
from graphfence.checker.analysis.order import Lane
from graphfence.checker.analysis.regions import Region

# Limits for one allocation, which keep the checker's memory bounded. If an access could have raced
# with one that was dropped, the run gets no verdict.
VIEWS_PER_LANE = 1024
LANES = 1024
WAITED_COLLECTIVES = 4096
UNWAITED_COLLECTIVES = 65536
# How many collectives on one view are checked again after they have already raced with something.
_RECHECKED = 4

# A region, and whether it is written.
View = tuple[Region, bool]


class _Dropped(NamedTuple):
    """A summary of one lane's dropped accesses: the latest tick, and the bytes that they span."""

    tick: int
    start: int
    end: int
    writes: bool


class _HostCollectives:
    """The accesses to one allocation by collectives that run on a lane each, as Gloo's do.

    Thousands may be in flight on one buffer, so they are indexed by address and not by lane.
    """

    def __init__(self) -> None:
        self._by_view: dict[View, dict[int, Access]] = {}
        self._sorted: list[View] = []
        self._longest = 0
        self._count, self._limit = 0, WAITED_COLLECTIVES

    def __iter__(self) -> Iterator[Access]:
        return chain.from_iterable(by_slot.values() for by_slot in self._by_view.values())

    def add(self, access: Access) -> None:
        view = region, _ = access.use.region, access.use.writes
        if view not in self._by_view:
            self._by_view[view] = {}
            insort(self._sorted, view)
            self._longest = max(self._longest, region.end - region.start)
        by_slot = self._by_view[view]
        self._count += by_slot.pop(access.lane.slot, None) is None
        by_slot[access.lane.slot] = access

    def races(self, use: Use, lane: Lane) -> Iterator[Access]:
        first = bisect_right(self._sorted, use.region.start - self._longest, key=_start)
        last = bisect_left(self._sorted, use.region.end, key=_start)
        for view in self._sorted[first:last]:
            region, writes = view
            if not ((writes or use.writes) and region.overlaps(use.region)):
                continue
            rechecked = 0
            for earlier in reversed(self._by_view[view].values()):
                if not (earlier.void or lane.knows(earlier.lane.slot, earlier.tick)):
                    rechecked += earlier.raced
                    earlier.raced = True
                    yield earlier
                    # The older ones have raced as well. To name them again takes quadratic time.
                    if rechecked == _RECHECKED:
                        break

    def trim(self) -> list[Access]:
        """Once there are too many, drops and returns the oldest, the waited ones first."""
        if self._count <= self._limit:
            return []
        accesses = sorted(self, key=attrgetter("at"))
        waited = [each for each in accesses if each.flight and each.flight.wait]
        unwaited = [each for each in accesses if not (each.flight and each.flight.wait)]
        dropped = waited[: -WAITED_COLLECTIVES // 2] + unwaited[:-UNWAITED_COLLECTIVES]
        for access in dropped:
            view = access.use.region, access.use.writes
            del self._by_view[view][access.lane.slot]
            if not self._by_view[view]:
                del self._by_view[view]
        self._sorted = sorted(self._by_view)
        self._count -= len(dropped)
        self._limit = max(WAITED_COLLECTIVES, 2 * self._count)
        return dropped


def _start(view: View) -> int:
    return view[0].start


@dataclass(slots=True, eq=False)
class Block:
    """One allocation.

    `slots` has the accesses of threads and streams, oldest first, and only the latest of each view.
    `home` is the stream whose pool the block came from, and `recorded` has the streams that were
    passed to `record_stream`.
    """

    base: int
    end: int
    home: str | None = None
    slots: dict[int, dict[View, Access]] = field(default_factory=dict)
    collectives: _HostCollectives | None = None
    recorded: set[Lane] = field(default_factory=set)
    dropped: dict[int, _Dropped] = field(default_factory=dict)

    def accesses(self) -> Iterator[Access]:
        by_lane = (views.values() for views in self.slots.values())
        return chain(*by_lane, self.collectives or ())

    def add(self, access: Access) -> None:
        if access.flight is not None and not access.lane.is_stream:
            self.collectives = self.collectives or _HostCollectives()
            self.collectives.add(access)
            self._drop(self.collectives.trim())
            return
        view = access.use.region, access.use.writes
        views = self.slots.setdefault(access.lane.slot, {})
        views.pop(view, None)
        views[view] = access
        if len(views) > VIEWS_PER_LANE:
            self._drop([views.pop(next(iter(views)))])
        if len(self.slots) > LANES:
            self._drop(self.slots.pop(next(iter(self.slots))).values())

    def clear(self) -> None:
        self.slots.clear()
        self.dropped.clear()
        self.collectives = None

    def may_race_with_dropped(self, use: Use, lane: Lane) -> bool:
        return any(
            (dropped.writes or use.writes)
            and dropped.start < use.region.end
            and use.region.start < dropped.end
            and not lane.knows(slot, dropped.tick)
            for slot, dropped in self.dropped.items()
        )

    def inherit(self, blocks: Iterable["Block"]) -> None:
        """Takes over the history that other blocks have of this block's bytes."""
        accesses: list[Access] = []
        for block in blocks:
            accesses += block.accesses()
            for slot, dropped in block.dropped.items():
                if dropped.start < self.end and self.base < dropped.end:
                    self._summarize(slot, dropped)
        for access in sorted(accesses, key=attrgetter("tick")):
            region = access.use.region
            if region.start < self.end and self.base < region.end and not access.void:
                self.add(access)

    def _drop(self, accesses: Iterable[Access]) -> None:
        for access in accesses:
            region = access.use.region
            dropped = _Dropped(access.tick, region.start, region.end, access.use.writes)
            self._summarize(access.lane.slot, dropped)

    def _summarize(self, slot: int, new: _Dropped) -> None:
        old = self.dropped.get(slot, new)
        self.dropped[slot] = _Dropped(
            tick=max(old.tick, new.tick),
            start=min(old.start, new.start),
            end=max(old.end, new.end),
            writes=old.writes or new.writes,
        )


class Memory:
    """Keeps blocks by address, so a new allocation inherits the history of the bytes it reuses."""

    def __init__(self) -> None:
        self._spaces: dict[Space, list[Block]] = {}
        self._allocated: dict[tuple[Space, int], str] = {}
        self.lost_history = False

    def touch(self, access: Access) -> list[Access]:
        """Records the access, and returns the earlier ones that it races with."""
        use = access.use
        block = self.block(use)
        races = self.races(block, use, access.lane)
        region = use.region
        if use.writes and not races and region.run >= block.end - block.base:
            # Whatever would race with the older accesses also races with this one.
            block.clear()
        block.add(access)
        return races

    def races(self, block: Block, use: Use, lane: Lane) -> list[Access]:
        found = []
        for slot, views in block.slots.items():
            known = lane.clock.get(slot, 0)
            for earlier in reversed(views.values()):
                if earlier.tick <= known:
                    break
                if not earlier.void and conflict(earlier.use, use):
                    found.append(earlier)
        if block.collectives is not None:
            found += block.collectives.races(use, lane)
        if block.dropped and block.may_race_with_dropped(use, lane):
            self.lost_history = True
        return found

    def block(self, use: Use) -> Block:
        blocks = self._spaces.setdefault(use.space, [])
        end = use.base + max(use.size, 1)
        first = bisect_right(blocks, use.base, key=attrgetter("end"))
        home = self._allocated.pop((use.space, use.base), None)
        if first < len(blocks):
            block = blocks[first]
            if block.base == use.base and block.end == end and home in (None, block.home):
                return block
        last = bisect_left(blocks, end, key=attrgetter("base"))
        block = Block(use.base, end, home)
        blocks[first:last] = _replaced(blocks[first:last], block)
        return block

    def allocate(self, space: Space, base: int, stream: str) -> None:
        self._allocated[space, base] = stream

    def deallocate(self, space: Space, base: int) -> None:
        if isinstance(space, int):
            self._spaces.pop(space, None)
            return
        self._allocated.pop((space, base), None)
        blocks = self._spaces.get(space, [])
        index = bisect_left(blocks, base, key=attrgetter("base"))
        if index == len(blocks) or blocks[index].base != base:
            return
        block = blocks[index]
        for access in block.accesses():
            # NCCL holds its tensors until a wait, or else until the collective is over.
            held = access.flight is not None and access.flight.wait is None
            recorded = any(lane.knows(access.lane.slot, access.tick) for lane in block.recorded)
            access.freed = True
            access.void |= held or recorded or access.guarded
        block.recorded.clear()


def _replaced(old: list[Block], new: Block) -> list[Block]:
    """Returns `new` with the history of the `old` blocks, between what is left of them."""
    # Memory only moves to another stream's pool through cudaFree, which waits for the device.
    kept = [block for block in old if new.home is None or block.home in (None, new.home)]
    new.inherit(kept)
    if new.home is None and old:
        new.home = old[0].home
    result = [new]
    if old and old[0].base < new.base:
        result.insert(0, _part(old[0], old[0].base, new.base))
    if old and old[-1].end > new.end:
        result.append(_part(old[-1], new.end, old[-1].end))
    return result


def _part(block: Block, base: int, end: int) -> Block:
    part = Block(base, end, block.home)
    part.inherit([block])
    return part
