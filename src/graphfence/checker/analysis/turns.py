"""Launches on one group from threads that take no fixed turns.

Ranks pair their launches by count, so two such threads may pair up crosswise.
"""

from collections import defaultdict
from typing import NamedTuple

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.findings import Finding, Site
from graphfence.checker.analysis.order import Clock, Lane

# A program may use a new tag for every message.
_CHANNELS = 1024


class _Turn(NamedTuple):
    thread: str
    slot: int
    tick: int
    locks: frozenset[int]
    site: Site


class Turns:
    """Remembers the latest launch on each channel.

    A lock around two launches does not order them here, because either thread may get it first.
    """

    def __init__(self) -> None:
        self._latest: dict[str, _Turn] = {}
        # The latest dropped turn for each operation and peer, whatever its tag was.
        self._dropped: dict[str, _Turn] = {}
        self.lost_history = False
        # For each lock that a thread holds, what the thread knew before it took the lock.
        self._before: dict[str, dict[int, Clock]] = defaultdict(dict)

    def acquire(self, event: ev.Acquire, lane: Lane) -> None:
        if event.is_lock:
            self._before[event.thread].setdefault(event.token, dict(lane.clock))
        else:
            self.forget(event.thread)

    def release(self, event: ev.Release) -> None:
        if event.thread in self._before:
            self._before[event.thread].pop(event.token, None)

    def forget(self, thread: str) -> None:
        self._before.pop(thread, None)

    def launch(self, channel: str, thread: str, lane: Lane, site: Site) -> Finding | None:
        lane.advance()
        held = self._before.get(thread, {})
        last = self._latest.pop(channel, None)
        self._latest[channel] = _Turn(thread, lane.slot, lane.now, frozenset(held), site)
        if len(self._latest) > _CHANNELS:
            oldest = next(iter(self._latest))
            self._dropped[_without_tag(oldest)] = self._latest.pop(oldest)
        if last is None and (dropped := self._dropped.get(_without_tag(channel))):
            self.lost_history |= not lane.knows(dropped.slot, dropped.tick)
        if last is None or last.thread == thread:
            return None
        past = next((past for lock, past in held.items() if lock in last.locks), lane.clock)
        if past.get(last.slot, 0) >= last.tick:
            return None
        remedy = "give each thread a group of its own, or make one thread wait for the other"
        if past is not lane.clock:
            remedy += ": a lock does not say which goes first"
        message = (
            f"{last.site.lane} launches {last.site.op} and {site.lane} launches {site.op} on one "
            "group, in an order that may differ from rank to rank"
        )
        return Finding("unordered-launch", (site.rank,), (1,), message, (last.site, site), remedy)


def _without_tag(channel: str) -> str:
    return channel.rpartition(" ")[0] or channel
