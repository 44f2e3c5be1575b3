"""The history of memory: for each allocation, the accesses that a later one could race with."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter

from graphfence.checker.analysis.accesses import Access, conflict
from graphfence.checker.analysis.events import Space, Use
from graphfence.checker.analysis.order import Lane
from graphfence.checker.analysis.regions import Region

# Limits for one allocation, which keep memory flat. What they cost is reported.
VIEWS_PER_LANE = 1024
LANES = 1024


@dataclass(slots=True, eq=False)
class Block:
    """One allocation. Each slot's accesses are oldest first, and only the latest of each view."""

    base: int
    end: int
    home: str | None = None
    slots: dict[int, dict[tuple[Region, bool], Access]] = field(default_factory=dict)
    recorded: set[Lane] = field(default_factory=set)
    forgotten: dict[int, int] = field(default_factory=dict)

    def accesses(self) -> Iterator[Access]:
        return chain.from_iterable(views.values() for views in self.slots.values())

    def add(self, access: Access) -> None:
        slot, view = access.lane.slot, (access.use.region, access.use.writes)
        views = self.slots.setdefault(slot, {})
        views.pop(view, None)
        views[view] = access
        if len(views) > VIEWS_PER_LANE:
            self.forgotten[slot] = views.pop(next(iter(views))).tick
        if len(self.slots) > LANES:
            del self.slots[next(iter(self.slots))]
            self.forgotten[-1] = 1

    def inherit(self, accesses: list[Access]) -> None:
        for access in sorted(accesses, key=attrgetter("tick")):
            region = access.use.region
            if region.start < self.end and self.base < region.end and not access.void:
                self.add(access)


class Memory:
    """Blocks by address, so that a new allocation inherits the past of the bytes that it reuses."""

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
            block.slots.clear()
            block.forgotten.clear()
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
        if block.forgotten and not all(lane.knows(*lost) for lost in block.forgotten.items()):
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
    """`new`, with the past of the blocks under it, between what is left of them on either side."""
    # Memory only moves to another stream's pool through cudaFree, which waits for the device.
    kept = [block for block in old if new.home is None or block.home in (None, new.home)]
    new.inherit([access for block in kept for access in block.accesses()])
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
    part.inherit(list(block.accesses()))
    return part
