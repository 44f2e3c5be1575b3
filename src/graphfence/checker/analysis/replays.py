"""Checks replays of CUDA graphs against what runs around them, without walking the graphs."""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import accumulate

from graphfence.checker.analysis.accesses import Access, conflict
from graphfence.checker.analysis.events import Space, Use
from graphfence.checker.analysis.findings import Location
from graphfence.checker.analysis.order import Lane

RECENT_PER_STREAM = 8192


class Footprint:
    """Every view that a captured graph reads or writes, searchable by address."""

    def __init__(self, accesses: Iterable[Access]) -> None:
        spaces: dict[Space, list[Access]] = defaultdict(list)
        latest = {(a.use.space, a.use.region, a.use.writes): a for a in accesses}
        self.accesses = sorted(latest.values(), key=lambda access: access.use.region.start)
        for access in self.accesses:
            spaces[access.use.space].append(access)
        self._spaces = {
            space: (held, list(accumulate((access.use.region.end for access in held), max)))
            for space, held in spaces.items()
        }
        self._clashes: dict[int, tuple[Access, Access] | None] = {}

    def hit(self, use: Use) -> Access | None:
        held, reach = self._spaces.get(use.space, ((), ()))
        index = bisect_left(held, use.region.end, key=lambda access: access.use.region.start)
        while index and reach[index - 1] > use.region.start:
            index -= 1
            if conflict(held[index].use, use):
                return held[index]
        return None

    def clash(self, graph: int, other: "Footprint") -> tuple[Access, Access] | None:
        """An access of the other graph and one of this graph that conflict. Searched once."""
        if graph not in self._clashes:
            pairs = ((theirs, self.hit(theirs.use)) for theirs in other.accesses)
            self._clashes[graph] = next(((a, b) for a, b in pairs if b is not None), None)
        return self._clashes[graph]


@dataclass(slots=True)
class Run:
    """The latest replay of a graph on one stream.

    `checked` has, for each other stream's slot, the tick up to which its accesses have been
    compared.
    """

    graph: int
    lane: Lane
    tick: int
    at: float
    location: Location
    checked: dict[int, int] = field(default_factory=dict)

    def performing(self, captured: Access) -> Access:
        return replace(
            captured,
            lane=self.lane,
            tick=self.tick,
            at=self.at,
            flight=None,
            freed=False,
            replay=self.location,
        )


class Replays:
    def __init__(self) -> None:
        self.footprints: dict[int, Footprint] = {}
        self._runs: dict[int, dict[int, Run]] = {}
        self._recent: dict[int, deque[Access]] = {}
        self.lost_history = False

    def touch(self, access: Access) -> list[Access]:
        """Records an access made outside any graph, and returns the replayed ones that it races."""
        lane = access.lane
        if lane.is_stream:
            if lane.slot not in self._recent:
                self._recent[lane.slot] = deque(maxlen=RECENT_PER_STREAM)
            self._recent[lane.slot].append(access)
        if not self._runs:
            return []
        hits = ((run, self.footprints[run.graph].hit(access.use)) for run in self._unordered(lane))
        return [run.performing(hit) for run, hit in hits if hit is not None]

    def replay(self, run: Run) -> list[tuple[Access, Access]]:
        """Records a replay, and returns its races as (earlier, later)."""
        footprint = self.footprints[run.graph]
        races = [
            (other.performing(clash[0]), run.performing(clash[1]))
            for other in self._unordered(run.lane)
            if (clash := footprint.clash(other.graph, self.footprints[other.graph]))
        ]
        runs = self._runs.setdefault(run.lane.slot, {})
        if previous := runs.pop(run.graph, None):
            run.checked = previous.checked
        runs[run.graph] = run
        for slot, recent in self._recent.items():
            known = max(run.lane.clock.get(slot, 0), run.checked.get(slot, 0))
            for earlier in reversed(recent):
                if earlier.tick <= known:
                    break
                if not earlier.void and (hit := footprint.hit(earlier.use)):
                    races.append((earlier, run.performing(hit)))
            else:
                self.lost_history |= len(recent) == RECENT_PER_STREAM
            run.checked[slot] = recent[-1].tick
        return races

    def drop(self, graph: int) -> None:
        self.footprints.pop(graph, None)
        for runs in self._runs.values():
            runs.pop(graph, None)

    def _unordered(self, lane: Lane) -> list[Run]:
        found = []
        for slot, runs in self._runs.items():
            for run in reversed(runs.values()):
                if lane.knows(slot, run.tick):
                    break
                found.append(run)
        return found
