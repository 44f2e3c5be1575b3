"""Happens-before, as vector clocks over lanes."""

from collections import deque
from dataclasses import dataclass
from itertools import count

from graphfence.checker.analysis.events import shown

# For each slot, the latest tick that is known to be over. The key `~slot` has the latest tick that
# is only assumed to be, because the missing edge has been reported as a race.
Clock = dict[int, int]
_SPARE_LANES = 4096


def join(clock: Clock, other: Clock) -> None:
    for slot, tick in other.items():
        if clock.get(slot, 0) < tick:
            clock[slot] = tick


@dataclass(slots=True, eq=False)
class Lane:
    """Something that does its work in order: a thread, a stream, or one Gloo collective."""

    name: str
    slot: int
    clock: Clock
    is_stream: bool = False
    ended: bool = False

    @property
    def now(self) -> int:
        return self.clock.get(self.slot, 0)

    def advance(self) -> None:
        self.clock[self.slot] = self.now + 1

    def knows(self, slot: int, tick: int) -> bool:
        return self.clock.get(slot, 0) >= tick

    def assume_after(self, other: "Lane") -> None:
        """Notes that a missing edge from `other` has been reported, without adding that edge."""
        for slot, tick in list(other.clock.items()):
            key = min(slot, ~slot)
            self.clock[key] = max(self.clock.get(key, 0), tick)

    def assumes(self, slot: int, tick: int) -> bool:
        return self.knows(~slot, tick)


class Order:
    """The lanes that are running.

    A new lane takes over the slot of an ended one that it is ordered after. The two then act as
    one lane, so clocks stay as small as the program's concurrency, however long it runs.
    """

    def __init__(self) -> None:
        self.threads: dict[str, Lane] = {}
        self.streams: dict[str, Lane] = {}
        self._slots = count()
        self._ended: deque[Lane] = deque(maxlen=_SPARE_LANES)
        self._queues: dict[str, tuple[Clock, deque[Lane]]] = {}

    def lane(self, thread: str, stream: str | None) -> Lane:
        """Returns an event's lane. A stream is ordered after all that its enqueuing thread did."""
        host = self.threads.get(thread)
        if host is None:
            host = self.threads[thread] = self.fork(thread, {})
        if stream is None:
            return host
        lane = self.stream(stream)
        join(lane.clock, host.clock)
        return lane

    def stream(self, name: str) -> Lane:
        if name not in self.streams:
            self.streams[name] = Lane(name, next(self._slots), {}, is_stream=True)
        return self.streams[name]

    def fork(self, name: str, past: Clock) -> Lane:
        for ended in self._ended:
            if past.get(ended.slot, 0) >= ended.now:
                self._ended.remove(ended)
                return Lane(shown(name), ended.slot, dict(past))
        return Lane(shown(name), next(self._slots), dict(past))

    def enqueue(self, queue: str, lane: Lane, drains: bool) -> None:
        """Adds the lane's latest step to a queue. If it `drains`, it comes after all the others."""
        past, members = self._queues.setdefault(queue, ({}, deque(maxlen=_SPARE_LANES)))
        if drains:
            join(lane.clock, past)
            while members:
                self.end(members.popleft())
        join(past, lane.clock)
        if not lane.is_stream:
            members.append(lane)

    def end(self, lane: Lane) -> None:
        if not lane.ended:
            lane.ended = True
            self._ended.append(lane)
