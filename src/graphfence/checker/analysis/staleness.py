"""Finds what has changed under a CUDA graph since its capture.

A graph records addresses and host values, and keeps no tensor alive. Memory outside its pool must
go on belonging to the same tensor. Inside a pool the same bytes belong to a different tensor in
each graph, so what matters there is which graph wrote them last. CUDA graph trees check all of this
themselves, and are left alone.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.accesses import Access, site_of
from graphfence.checker.analysis.findings import UNKNOWN, Finding, Site
from graphfence.checker.analysis.replays import Footprint

_RECAPTURE = "or capture the graph again"


@dataclass(frozen=True, slots=True)
class _Change:
    """Captured memory that was freed, or a parameter that was replaced by `successor`."""

    captured: Access
    site: Site
    successor: ev.Allocation | None = None


@dataclass(slots=True, eq=False)
class _Graph:
    """`inputs` are the tensors of other graphs' captures that this one reads before it writes."""

    footprint: Footprint | None = None
    outside: dict[ev.Allocation, Access] = field(default_factory=dict)
    inputs: dict["_Pooled", Access] = field(default_factory=dict)
    changes: dict[ev.Allocation, _Change] = field(default_factory=dict)
    outdated: list[ev.Outdated] = field(default_factory=list)
    replayed: int = 0
    replay: Site | None = None
    dropped: bool = False
    blamed_by: set["_Graph"] = field(default_factory=set)


@dataclass(slots=True, eq=False)
class _Pooled:
    """A tensor that was made in a capture. Its `rivals` are graphs that reuse its bytes."""

    owner: _Graph
    writers: set[_Graph]
    first: Access | None = None
    written: int = 0
    freed: Site | None = None
    rivals: list[tuple[_Graph, Footprint]] = field(default_factory=list)
    rivals_at: int = -1


class Staleness:
    def __init__(self, on_finding: Callable[[Finding], None]) -> None:
        self._on_finding = on_finding
        self._graphs: dict[int, _Graph] = {}
        self._users: dict[ev.Allocation, set[_Graph]] = {}
        self._pooled: dict[ev.Allocation, _Pooled] = {}
        self._frozen: dict[ev.Space, Access | None] = {}
        self._rebound: set[ev.Allocation] = set()
        self._moments = count(1)
        self._generation = 0

    @property
    def is_watching(self) -> bool:
        return bool(self._graphs)

    def holds(self, allocation: ev.Allocation) -> bool:
        """Whether a graph has this address, so that the line which frees it is worth knowing."""
        return allocation in self._users

    def begin(self, graph: int) -> None:
        self._graphs[graph] = _Graph()

    def end(self, graph: int, footprint: Footprint) -> None:
        if graph in self._graphs:
            self._graphs[graph].footprint = footprint
            self._generation += 1

    def drop(self, number: int) -> None:
        if (graph := self._graphs.pop(number, None)) is None:
            return
        for allocation in graph.outside:
            self._users.get(allocation, set()).discard(graph)
            if not self._users.get(allocation):
                self._users.pop(allocation, None)
        graph.dropped, graph.footprint, graph.outside, graph.inputs = True, None, {}, {}
        self._generation += 1

    def allocate(self, allocation: ev.Allocation, number: int | None) -> None:
        if number in self._graphs:
            self._pooled[allocation] = _Pooled(self._graphs[number], {self._graphs[number]})
        else:
            self._pooled.pop(allocation, None)

    def deallocate(self, event: ev.Deallocate, rank: int) -> None:
        allocation = event.space, event.base
        self._frozen.pop(event.space, None)
        self._rebound.discard(allocation)
        users, pooled = self._users.pop(allocation, None), self._pooled.pop(allocation, None)
        if users is None:
            return
        site = Site("free", event.location, rank, ev.shown(event.thread), time.time())
        if pooled is not None:
            pooled.freed = site
            return
        for graph in users:
            # PyTorch keeps the pinned memory that a capture makes and drops for itself.
            if graph.footprint is not None or isinstance(event.space, str):
                graph.changes[allocation] = _Change(graph.outside[allocation], site)

    def rebind(self, event: ev.Rebind, rank: int) -> None:
        self._restore(event.new.allocation, lambda allocation, _: allocation)
        old = event.old.allocation
        site = Site("rebind", event.old.location, rank, ev.shown(event.thread), time.time())
        for graph in self._users.get(old, ()):
            if graph.footprint is not None and old in graph.outside:
                graph.changes[old] = _Change(graph.outside[old], site, event.new.allocation)
                self._rebound |= {old, event.new.allocation}

    def freeze(self, event: ev.Frozen) -> None:
        self._frozen[event.space] = None

    def outdate(self, event: ev.Outdated) -> None:
        if event.graph in self._graphs:
            self._graphs[event.graph].outdated.append(event)

    def lose_track(self) -> None:
        """Accesses have gone unseen, and may have filled any tensor."""
        moment = next(self._moments)
        for pooled in self._pooled.values():
            pooled.written = moment

    def capture(self, number: int, access: Access) -> None:
        use = access.use
        if (graph := self._graphs.get(number)) is None or not use.size:
            return
        # A set of weights that gets a graph of its own was not meant for the earlier graph.
        self._restore(use.allocation, lambda _, change: change.successor)
        if (pooled := self._pooled.get(use.allocation)) is None:
            graph.outside.setdefault(use.allocation, access)
            self._users.setdefault(use.allocation, set()).add(graph)
            return
        pooled.first = pooled.first or access
        if graph not in pooled.writers and (access.updates or not use.writes):
            graph.inputs.setdefault(pooled, access)
            self._users.setdefault(use.allocation, set())
        if use.writes:
            pooled.writers.add(graph)

    def touch(self, access: Access, rank: int) -> None:
        use = access.use
        if use.writes and use.space in self._frozen:
            self._frozen[use.space] = access
        pooled = self._pooled.get(use.allocation)
        # A tensor made from a raw pointer may have the address of another.
        if pooled is None or (pooled.first is not None and pooled.first.use.size != use.size):
            return
        if access.updates or not use.writes:
            self._read(pooled, access, rank)
        if use.writes:
            pooled.written = next(self._moments)

    def replay(self, number: int, site: Site) -> None:
        if (graph := self._graphs.get(number)) is None:
            return
        for pooled, access in list(graph.inputs.items()):
            if pooled.freed and all(each.dropped or each is graph for each in pooled.writers):
                graph.changes[access.use.allocation] = _Change(access, pooled.freed)
                del graph.inputs[pooled]
            else:
                self._read(pooled, access, site.rank, site)
        if graph.changes:
            # One line may replace every weight of a model.
            by_line = {each.site.location: each for each in reversed(graph.changes.values())}
            graph.changes.clear()
            for change in by_line.values():
                self._on_finding(_moved(change, site))
        while graph.outdated:
            event = graph.outdated.pop()
            write = None if event.space is None else self._frozen.get(event.space)
            self._on_finding(_outdated(event, write, site))
        graph.replayed, graph.replay = next(self._moments), site

    def _restore(
        self,
        allocation: ev.Allocation,
        side: Callable[[ev.Allocation, _Change], ev.Allocation | None],
    ) -> None:
        """Takes back the rebindings that have this allocation on the given side."""
        if allocation in self._rebound:
            for graph in self._graphs.values():
                graph.changes = {
                    old: change
                    for old, change in graph.changes.items()
                    if change.successor is None or side(old, change) != allocation
                }

    def _read(self, pooled: _Pooled, access: Access, rank: int, replay: Site | None = None) -> None:
        use = access.use
        if pooled.rivals_at != self._generation:
            whole = use._replace(region=use.whole, writes=False)
            pooled.rivals_at = self._generation
            pooled.rivals = [
                (graph, graph.footprint)
                for graph in self._graphs.values()
                if graph not in pooled.writers and graph.footprint and graph.footprint.hit(whole)
            ]
        if not pooled.rivals:
            return
        filled = max(pooled.written, *(graph.replayed for graph in pooled.writers))
        for rival, footprint in pooled.rivals:
            if not 0 < filled < rival.replayed or pooled.owner in rival.blamed_by:
                continue
            if write := footprint.hit(use._replace(writes=False)):
                rival.blamed_by.add(pooled.owner)
                made = site_of("capture", pooled.first or access, rank)
                change = site_of("write", write, rank), rival.replay
                sites = filter(None, (made, *change, site_of("read", access, rank), replay))
                self._on_finding(_overwritten(use.label, tuple(sites)))
                return


def _moved(change: _Change, replay: Site) -> Finding:
    use = change.captured.use
    verb = "writes" if use.writes else "reads"
    message = f"the replay {verb} the memory of {use.label}, which was freed since its capture"
    remedy = f"keep the captured tensor alive and copy_ new values into it, {_RECAPTURE}"
    if change.successor is not None:
        message = f"the replay {verb} {use.label}, a parameter that was replaced since its capture"
        remedy = f"load the new values in place, with copy_ or without assign=True, {_RECAPTURE}"
    known = [change.site] if change.site.location != UNKNOWN else []
    sites = (site_of("capture", change.captured, replay.rank), *known, replay)
    return Finding("stale-graph", (replay.rank,), (1,), message, sites, remedy)


def _overwritten(label: str, sites: tuple[Site, ...]) -> Finding:
    return Finding(
        "stale-graph",
        (sites[0].rank,),
        (1,),
        f"{label} is read after the replay of another graph of its pool has overwritten it",
        sites,
        "clone a graph's output before another graph of its pool is replayed, replay the graphs "
        "in the order of their captures, or give each a pool",
    )


def _outdated(event: ev.Outdated, write: Access | None, replay: Site) -> Finding:
    capture = replace(replay, role="capture", location=event.location, op=event.op)
    changed = [site_of("write", write, replay.rank)] if write else []
    return Finding(
        "stale-graph",
        (replay.rank,),
        (1,),
        f"the replay uses the value that its capture took from the host: {event.what}",
        (capture, *changed, replay),
        f"keep the value in a tensor on the GPU and update that in place, {_RECAPTURE}",
    )
