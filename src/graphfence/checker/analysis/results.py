"""Finds results that land in a temporary copy while the program goes on with the original.

A result that only one rank prints, or that is logged only now and then, is not lost. So each rank
reports what it saw for each call stack, and the watcher judges once it has heard all ranks.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from zlib import crc32

from graphfence.checker.analysis.accesses import Access, Flight, site_of
from graphfence.checker.analysis.calls import Call, Record, Unused, Used
from graphfence.checker.analysis.events import Allocation, Copied
from graphfence.checker.analysis.findings import Finding, Location
from graphfence.checker.analysis.replays import Footprint


def path_to(location: Location) -> int:
    """Returns a number that is the same on every rank that came through the same lines."""
    lines = [(frame.function, frame.line) for frame in location.stack if frame.kind != "base"]
    return crc32(repr((location.line, lines)).encode())


@dataclass(slots=True, eq=False)
class _Fill:
    """A copy that a collective has filled. `stale` is a later read of its original."""

    path: int
    copied: Copied
    flight: Flight
    stale: Access | None = None
    dropped: bool = False

    @property
    def line(self) -> int:
        return self.copied.copy.location.line


class Results:
    def __init__(self, publish: Callable[[Record], None]) -> None:
        self._publish = publish
        self._announced: dict[Allocation, Copied] = {}
        self.copies: dict[Allocation, _Fill] = {}
        self.originals: dict[Allocation, dict[int, _Fill]] = {}
        self._used: set[int] = set()
        self._lost: set[int] = set()

    def copied(self, event: Copied) -> None:
        self._announced[event.copy.allocation] = event

    def launch(self, flight: Flight) -> None:
        if not self._announced:
            return
        path = path_to(flight.launch.location)
        for use in flight.launch.uses:
            copied = self._announced.pop(use.allocation, None)
            if copied is not None and path not in self._used:
                fill = self.copies[use.allocation] = _Fill(path, copied, flight)
                for original in copied.originals if path not in self._lost else ():
                    self.originals.setdefault(original, {})[path] = fill

    def touch(self, access: Access) -> None:
        allocation = access.use.allocation
        if access.use.writes:
            if access.flight is not None:
                # The original gets a collective of its own, as after a warm-up on a clone.
                self.originals.pop(allocation, None)
            return
        if allocation in self.copies:
            self._use(self.copies[allocation].path)
        fills = self.originals.pop(allocation, {})
        for fill in fills.values():
            # To copy it again is not yet to use it.
            if (access.name, access.use.location.line) == (fill.copied.op, fill.line):
                self.originals.setdefault(allocation, {})[fill.path] = fill
            else:
                fill.stale = fill.stale or access
                self._judge(fill)

    def replay(self, footprint: Footprint) -> None:
        for fill in list(self.copies.values()):
            if footprint.hit(fill.copied.copy):
                self._use(fill.path)

    def deallocate(self, allocation: Allocation) -> None:
        self._announced.pop(allocation, None)
        self.originals.pop(allocation, None)
        if fill := self.copies.pop(allocation, None):
            fill.dropped = True
            self._judge(fill)

    def finish(self, held: Collection[Allocation]) -> None:
        """Takes the `held` copies for used, as the program may still read them. Drops the rest."""
        for allocation in held:
            if allocation in self.copies:
                self._use(self.copies[allocation].path)
        for allocation in list(self.copies):
            self.deallocate(allocation)
        self.originals.clear()

    def _use(self, path: int) -> None:
        if path not in self._used:
            self._used.add(path)
            self._publish(Used(path))
        self.copies = {key: fill for key, fill in self.copies.items() if fill.path != path}
        for original, fills in list(self.originals.items()):
            if fills.pop(path, None) and not fills:
                del self.originals[original]

    def _judge(self, fill: _Fill) -> None:
        if not fill.dropped or fill.stale is None or fill.path in self._lost:
            return
        self._lost.add(fill.path)
        launch, copy = fill.flight.site, fill.copied.copy
        made = replace(launch, role="copy", location=copy.location, op=fill.copied.op)
        finding = Finding(
            "lost-result",
            (launch.rank,),
            (1,),
            f"{launch.op} fills {copy.label}, a copy that is dropped unread, and the program goes "
            "on with the tensor that it was copied from",
            (launch, made, site_of("read", fill.stale, launch.rank)),
            "keep the copy and use it from here on, or write it back with copy_ after the wait",
        )
        self._publish(Unused(fill.path, finding))


class Losses:
    """The watcher's side, which hears all ranks before it calls a result or a write lost."""

    def __init__(self) -> None:
        self._used: set[int] = set()
        self._unused: list[Unused] = []

    def add(self, record: Used | Unused) -> None:
        if isinstance(record, Used):
            self._used.add(record.path)
        else:
            self._unused.append(record)

    def met(self, one: Call, other: Call) -> None:
        """Excuses a rank that joins a collective from a different line, only to serve its peers."""
        if one.name.startswith("all_") and one.location.stack != other.location.stack:
            paths = {path_to(one.location), path_to(other.location)}
            self._used |= paths if len(paths) > 1 else set()

    def findings(self) -> list[Finding]:
        standing = (each.finding for each in self._unused if each.path not in self._used)
        return list({(each.ranks, each.variant): each for each in standing}.values())
