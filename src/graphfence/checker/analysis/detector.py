"""The race detector of one rank. It takes events in the order in which they happened."""

import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis import verdicts
from graphfence.checker.analysis.accesses import Access, Flight, share_bytes
from graphfence.checker.analysis.calls import Dropped, Record
from graphfence.checker.analysis.escapes import Escapes
from graphfence.checker.analysis.findings import Finding, Location, Site, Span
from graphfence.checker.analysis.gathers import Gathers
from graphfence.checker.analysis.ledger import Ledger
from graphfence.checker.analysis.leftovers import Leftovers
from graphfence.checker.analysis.memory import Memory
from graphfence.checker.analysis.order import Clock, Lane, Order, join
from graphfence.checker.analysis.replays import Footprint, Replays, Run
from graphfence.checker.analysis.results import Results
from graphfence.checker.analysis.staleness import Staleness
from graphfence.checker.analysis.turns import Turns


@dataclass(slots=True, eq=False)
class Scope:
    """The running program, or one capture. Work is only ordered against work in its own scope."""

    graph: int | None = None
    # The stream and the thread that began the capture.
    origin: str = ""
    thread: str = ""
    escapes: Escapes = field(default_factory=Escapes)
    order: Order = field(default_factory=Order)
    memory: Memory = field(default_factory=Memory)
    accesses: list[Access] = field(default_factory=list)
    flights: list[Flight] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Watched:
    """The union of some host storages, without the cost of building it after every event."""

    spaces: set[ev.Space]
    tables: list[Any]

    def __contains__(self, space: object) -> bool:
        return space in self.spaces or any((space, 0) in table for table in self.tables)


class Detector:
    """Reports two overlapping accesses as a race if one is a write and nothing orders them."""

    def __init__(
        self,
        rank: int,
        on_finding: Callable[[Finding], None] = lambda _: None,
        publish: Callable[[Record], None] = lambda _: None,
    ) -> None:
        self.rank = rank
        self.ledger = Ledger(on_finding)
        self.graphs = Staleness(self.ledger.add)
        self.results, self.gathers = Results(publish), Gathers(publish)
        self._publish = publish
        self._capture_lost_history = False
        self._leftovers, self._turns = Leftovers(), Turns()
        self._live = Scope()
        self._captures: dict[int, Scope] = {}
        self._capturing: dict[str | None, Scope] = {}
        self._replays = Replays()
        self._tokens: dict[int, tuple[Scope, Clock]] = {}
        self._flights: dict[int, Flight] = {}
        self._abandoned: dict[object, tuple[Flight, int]] = {}
        self._unsettled: Clock = {}
        self._lent: set[ev.Space] = set()
        self._enqueued: deque[tuple[int, int, int]] = deque(maxlen=1024)
        self._handlers: dict[type, Callable[[Any], None]] = {
            ev.Op: self._op,
            ev.Launch: self._launch,
            ev.Wait: self._wait,
            ev.Release: self._release,
            ev.Acquire: self._acquire,
            ev.Forget: self._forget,
            ev.Start: self._start,
            ev.Exit: self._exit,
            ev.Synchronize: self._synchronize,
            ev.Allocate: self._allocate,
            ev.Deallocate: self._deallocate,
            ev.RecordStream: self._record_stream,
            ev.Resize: self._resize,
            ev.BeginCapture: self._begin_capture,
            ev.EndCapture: self._end_capture,
            ev.Replay: self._replay,
            ev.DropGraph: self._drop_graph,
            ev.Copied: self.results.copied,
            ev.Gathering: self.gathers.gathering,
            ev.Gathered: lambda event: self.gathers.gathered(event, self.rank),
            ev.Rebind: lambda event: self.graphs.rebind(event, self.rank),
            ev.Frozen: self.graphs.freeze,
            ev.Outdated: self.graphs.outdate,
            ev.Gap: self._gap,
        }

    def feed(self, event: ev.Event) -> None:
        self._handlers[type(event)](event)

    def unwaited(self) -> list[ev.Launch]:
        """Returns the launches that have had no wait and whose handles still exist."""
        return [flight.launch for flight in self._flights.values() if flight.wait is None]

    def finish(self, excused: Collection[int] = ()) -> None:
        """Reports the missing waits, once the program has ended normally.

        After a checked block the program goes on, and may still wait for the `excused` tokens.
        """
        tokens = (launch.token for launch in self.unwaited() if launch.token not in excused)
        pending = [(self._flights[token], 1) for token in tokens]
        lanes = [*self._live.order.threads.values(), *self._live.order.streams.values()]
        for flight, count in [*self._abandoned.values(), *pending]:
            others = [lane for lane in lanes if lane is not flight.lane]
            end = flight.lane.slot, flight.tick
            # On a stream, anything that is ordered after the collective is as good as a wait.
            needs_wait = flight.launch.owed == "wait" or not flight.lane.is_stream
            is_ordered = flight.capture is not None or any(lane.knows(*end) for lane in others)
            if needs_wait or not is_ordered:
                follows = not needs_wait and any(lane.assumes(*end) for lane in others)
                self.ledger.never_waited(flight, count, follows=follows)

    @property
    def lost_history(self) -> bool:
        """Whether something could have raced with history that had been dropped for its size."""
        parts = (self._live.memory, self._replays, self._turns)
        return self._capture_lost_history or any(part.lost_history for part in parts)

    def at_stake(self, thread: str) -> "set[ev.Space] | _Watched":
        """With only this thread and no stream: the host storages whose accesses still matter."""
        lane = self._live.order.lane(thread, None)
        while self._unsettled:
            slot, tick = self._unsettled.popitem()
            if not lane.knows(slot, tick):
                self._unsettled[slot] = tick
                break
        else:
            self._lent = set()
        results, gathers = self.results, self.gathers
        tables = (results.copies, results.originals, gathers.copies, gathers.originals)
        watched = [table for table in (*tables, self._leftovers.watched) if table]
        return _Watched(self._lent, watched) if watched else self._lent

    def unread(self) -> set[ev.Allocation]:
        """The copies whose new values nothing has read yet."""
        return {*self.results.copies, *self.gathers.unread()}

    def settle_unread(self, held: Collection[ev.Allocation]) -> None:
        """Later reads will not be seen. The program may still read the copies that are `held`."""
        self.results.finish(held)
        self.gathers.finish(held)

    def capture_on(self, stream: str) -> int | None:
        return self._capturing.get(stream, self._live).graph

    def ahead_of(self, event: ev.Synchronize | ev.Acquire, most: int = 1024) -> tuple[int, ...]:
        """Returns the tokens of the latest launches and replays that `event` would wait for."""
        past: Clock = {}
        if isinstance(event, ev.Synchronize):
            for stream in event.streams:
                join(past, self._live.order.stream(stream).clock)
        elif event.token in self._tokens:
            past = self._tokens[event.token][1]
        tokens: list[int] = []
        for token, slot, tick in reversed(self._enqueued):
            if past.get(slot, 0) >= tick:
                tokens.append(token)
                if len(tokens) == most:
                    break
        return tuple(tokens)

    def _add(self, finding: Finding | None) -> None:
        if finding is not None:
            self.ledger.add(finding)

    def _enter(self, thread: str, stream: str | None) -> tuple[Scope, Lane]:
        scope = self._capturing.get(stream, self._live)
        return scope, scope.order.lane(thread, stream)

    def _site(self, role: str, location: Location, lane: Lane, op: str = "") -> Site:
        return Site(role, location, self.rank, lane.name, time.time(), op=op)

    def _op(self, event: ev.Op) -> None:
        scope, lane = self._enter(event.thread, event.stream)
        lane.advance()
        tick, at = lane.now, time.time()
        accesses = [
            Access(use, event.name, lane, tick, at, guarded=event.guarded) for use in event.uses
        ]
        self._run_kernel(scope, event.thread, lane, accesses)

    def _run_kernel(self, scope: Scope, thread: str, lane: Lane, accesses: list[Access]) -> None:
        for access in accesses:
            self._touch(scope, access)
        if self._captures and scope is self._live and lane.is_stream:
            for capture in self._captures.values():
                if capture.thread == thread:
                    capture.escapes.add(accesses)

    def _touch(self, scope: Scope, access: Access) -> None:
        races = scope.memory.touch(access)
        if scope is self._live:
            races += self._replays.touch(access)
            if self.graphs.is_watching:
                self.graphs.touch(access, self.rank)
        elif scope.graph is not None:
            scope.accesses.append(access)
            self.graphs.capture(scope.graph, access)
        if self.results.copies or self.results.originals:
            self.results.touch(access)
        if self.gathers.copies or self.gathers.originals:
            self.gathers.touch(access)
        if self._leftovers.watched:
            self._add(self._leftovers.touch(access))
        for earlier in races:
            self._race(earlier, access)

    def _race(self, earlier: Access, later: Access) -> None:
        if later.lane.knows(earlier.lane.slot, earlier.tick):
            return
        verdict = verdicts.race(earlier, later, self.rank)
        if verdict is None:
            return
        finding, flight = verdict
        follows = later.lane.assumes(earlier.lane.slot, earlier.tick)
        self.ledger.add(finding, flight, follows=follows)
        if self.ledger.passes_over(finding):
            return
        if flight is not None:
            if later.flight is not None:
                later.flight.blamed = True
        elif self.ledger.keeps_followers:
            later.lane.assume_after(earlier.lane)
        else:
            # Go on as if the missing edge were there, so that it is reported once.
            join(later.lane.clock, earlier.lane.clock)

    def _launch(self, event: ev.Launch) -> None:
        scope, lane = self._enter(event.thread, event.stream)
        host = self._live.order.lane(event.thread, None)
        site = self._site("launch", event.location, host, event.name)
        if event.channel is not None:
            self._add(self._turns.launch(event.channel, event.thread, host, site))
        if event.backend is not None:
            lane = scope.order.fork(event.backend, lane.clock)
        lane.advance()
        flight = Flight(event, lane, lane.now, site, scope.graph)
        if event.queue is not None:
            scope.order.enqueue(event.queue, lane, event.drains)
        if event.owed == "nothing":
            flight.wait, flight.waited_on_stream = site, True
        accesses = [
            Access(use, event.name, lane, lane.now, site.at, flight=flight, guarded=event.guarded)
            for use in event.uses
        ]
        self._run_kernel(scope, event.thread, lane, accesses)
        if self.ledger.findings and lane.is_stream:
            # It follows a blamed collective onto the same buffer, with no race between the two.
            flight.blamed |= any(
                other.blamed and other.wait is None and share_bytes(other, flight)
                for other in islice(reversed(self._flights.values()), 16)
            )
        self.results.launch(flight)
        if event.spoils:
            self._leftovers.leave(flight)
        self._flights[event.token] = flight
        # A collective's own lane takes no further step, so its clock needs no copy.
        self._tokens[event.token] = scope, lane.clock if event.backend else dict(lane.clock)
        self.ledger.show(flight)
        if scope is not self._live:
            scope.flights.append(flight)
        elif lane.is_stream:
            self._enqueued.append((event.token, lane.slot, lane.now))
        else:
            self._unsettled[lane.slot] = lane.now
            self._lent.update(use.space for use in event.uses)

    def _wait(self, event: ev.Wait) -> None:
        flight = self._flights[event.token]
        scope, lane = self._enter(event.thread, event.stream)
        site = self._site("wait", event.location, lane)
        if flight.wait is None:
            flight.wait, flight.waited_on_stream = site, flight.lane.is_stream
            self.ledger.waited(flight, site)
            if flight.launch.backend is not None:
                self._tokens[event.token][0].order.end(flight.lane)
        home, past = self._tokens[event.token]
        if home is scope:
            join(lane.clock, past)
        elif event.stream is not None:
            self.ledger.add(verdicts.crosses_capture(flight, site), flight)

    def _release(self, event: ev.Release) -> None:
        scope, lane = self._enter(event.thread, event.stream)
        self._turns.release(event)
        if event.stream is None and event.token in self._tokens:
            join(self._tokens[event.token][1], lane.clock)
        else:
            self._tokens[event.token] = scope, dict(lane.clock)

    def _acquire(self, event: ev.Acquire) -> None:
        if event.stream is None:
            self._turns.acquire(event, self._live.order.lane(event.thread, None))
        if event.token not in self._tokens:
            return
        home, past = self._tokens[event.token]
        if event.stream is not None and home.graph in self._captures:
            # A stream that waits for an event of a capture becomes part of that capture.
            self._capturing.setdefault(event.stream, home)
        scope, lane = self._enter(event.thread, event.stream)
        if home is scope:
            join(lane.clock, past)

    def _forget(self, event: ev.Forget) -> None:
        self._tokens.pop(event.token, None)
        flight = self._flights.pop(event.token, None)
        if flight is not None and flight.wait is None:
            launch = flight.launch
            if launch.name in ("send", "recv") and launch.backend is not None:
                self._publish(Dropped(launch.token))
            key = launch.location, launch.location.stack, flight.lane.name
            self._abandoned[key] = flight, self._abandoned.get(key, (flight, 0))[1] + 1

    def _start(self, event: ev.Start) -> None:
        _, past = self._tokens.get(event.token, (self._live, {}))
        self._live.order.threads[event.thread] = self._live.order.fork(event.thread, past)

    def _exit(self, event: ev.Exit) -> None:
        self._turns.forget(event.thread)
        if lane := self._live.order.threads.pop(event.thread, None):
            self._live.order.end(lane)

    def _synchronize(self, event: ev.Synchronize) -> None:
        lane = self._live.order.lane(event.thread, None)
        for stream in event.streams:
            join(lane.clock, self._live.order.stream(stream).clock)

    def _allocate(self, event: ev.Allocate) -> None:
        for scope in (self._live, *self._captures.values()):
            scope.memory.allocate(event.space, event.base, event.stream)
        self.graphs.allocate((event.space, event.base), self.capture_on(event.stream))

    def _deallocate(self, event: ev.Deallocate) -> None:
        for scope in (self._live, *self._captures.values()):
            scope.memory.deallocate(event.space, event.base)
        for capture in self._captures.values():
            capture.escapes.deallocate((event.space, event.base), len(capture.accesses))
        self._lent.discard(event.space)
        self.graphs.deallocate(event, self.rank)
        self.results.deallocate((event.space, event.base))
        self.gathers.deallocate((event.space, event.base))
        self._leftovers.watched.pop((event.space, event.base), None)

    def _gap(self, _: ev.Gap) -> None:
        self.graphs.lose_track()
        self._leftovers.watched.clear()

    def _record_stream(self, event: ev.RecordStream) -> None:
        for scope in (self._live, *self._captures.values()):
            scope.memory.block(event.use).recorded.add(scope.order.stream(event.stream))

    def _resize(self, event: ev.Resize) -> None:
        scope, lane = self._enter(event.thread, event.stream)
        block = scope.memory.block(event.use)
        # Device memory goes back to the pool of its stream, whose order is the one that counts.
        keepers = [*block.recorded, *([scope.order.stream(block.home)] if block.home else [])]
        for access in scope.memory.races(block, event.use, lane):
            flight = access.flight
            kept = any(keeper.knows(access.lane.slot, access.tick) for keeper in keepers)
            if flight is not None and not (kept or flight.waited_on_stream):
                free = self._site("free", event.use.location, lane)
                self.ledger.add(verdicts.freed(flight, access.use, free), flight)

    def _begin_capture(self, event: ev.BeginCapture) -> None:
        scope = Scope(graph=event.graph, origin=event.stream, thread=event.thread)
        self._captures[event.graph] = self._capturing[event.stream] = scope
        if event.by_hand:
            self.graphs.begin(event.graph)

    def _end_capture(self, event: ev.EndCapture) -> None:
        scope = self._captures.pop(event.graph)
        self._capturing = {s: other for s, other in self._capturing.items() if other is not scope}
        origin = scope.order.stream(scope.origin)
        for flight in scope.flights:
            if flight.wait is None and not origin.knows(flight.lane.slot, flight.tick):
                # Its wait comes too late to be seen: CUDA fails the capture. Warm-up showed it.
                wait = self.ledger.wait_sites.get(flight.launch.location)
                sites = [self._site("capture", event.location, origin), *([wait] if wait else [])]
                flight.blamed = False
                self.ledger.add(verdicts.crosses_capture(flight, *sites), flight)
        for finding in scope.escapes.findings(scope.accesses, self.rank):
            self.ledger.add(finding)
        self._replays.footprints[event.graph] = Footprint(scope.accesses)
        self.graphs.end(event.graph, self._replays.footprints[event.graph])
        self._capture_lost_history |= scope.memory.lost_history
        scope.accesses, scope.flights, scope.memory = [], [], Memory()
        scope.escapes = Escapes()

    def _drop_graph(self, event: ev.DropGraph) -> None:
        self._replays.drop(event.graph)
        self.graphs.drop(event.graph)

    def _replay(self, event: ev.Replay) -> None:
        _, lane = self._enter(event.thread, event.stream)
        lane.advance()
        at = time.time()
        self._enqueued.append((event.token, lane.slot, lane.now))
        self.ledger.show(Span(self.rank, lane.name, "replay", event.location, at, at))
        for earlier, later in self._replays.replay(
            Run(event.graph, lane, lane.now, at, event.location)
        ):
            self._race(earlier, later)
        self.graphs.replay(event.graph, self._site("replay", event.location, lane, "replay"))
        self.results.replay(self._replays.footprints[event.graph])
        self.gathers.replay(self._replays.footprints[event.graph])
