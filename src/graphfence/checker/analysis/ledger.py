"""What one rank has to show for its run: findings, once per cause, and a bounded timeline."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

from graphfence.checker.analysis import verdicts
from graphfence.checker.analysis.accesses import Flight
from graphfence.checker.analysis.findings import Finding, Location, Site, Span

SPANS_AT_EACH_END = 150
# Locations are as many as the lines of the program, unless it generates code without end.
_WAIT_SITES = 4096


class Ledger:
    def __init__(self, on_finding: Callable[[Finding], None]) -> None:
        self.findings: dict[object, Finding] = {}
        self.wait_sites: dict[Location, Site] = {}
        self._on_finding = on_finding
        self._blamed: dict[object, Flight] = {}
        self._first: list[Flight | Span] = []
        self._latest: deque[Flight | Span] = deque(maxlen=SPANS_AT_EACH_END)

    def add(self, finding: Finding, flight: Flight | None = None) -> None:
        """A collective is blamed for one finding at most, and counts once towards it."""
        cause = finding.cause
        known = self.findings.get(cause)
        if flight is not None:
            if flight.cause is not None or (flight.blamed and known is None):
                return
            if not finding.silenced:
                flight.blamed, flight.cause = True, cause
            self._blamed.setdefault(cause, flight)
        if known is not None:
            self.findings[cause] = replace(known, counts=(known.counts[0] + finding.counts[0],))
            return
        if flight is not None and flight.wait is not None:
            finding = _with_wait(finding, flight.wait)
        self.findings[cause] = finding
        self._on_finding(finding)

    def waited(self, flight: Flight, wait: Site) -> None:
        if len(self.wait_sites) < _WAIT_SITES:
            self.wait_sites[flight.launch.location] = wait
        if flight.cause is not None:
            known = self.findings[flight.cause]
            self.findings[flight.cause] = _with_wait(known, wait)

    def never_waited(self, flight: Flight, count: int) -> None:
        """A missing wait that has already shown as a race is not reported again."""
        raced = (blamed.launch.location for blamed in self._blamed.values())
        if not flight.blamed and flight.launch.location not in raced:
            self.add(verdicts.never_waited(flight, count))

    def show(self, item: Flight | Span) -> None:
        (self._first if len(self._first) < SPANS_AT_EACH_END else self._latest).append(item)

    def timeline(self) -> tuple[Span, ...]:
        items = dict.fromkeys([*self._first, *self._latest, *self._blamed.values()])
        spans = (item if isinstance(item, Span) else _span(item) for item in items)
        return tuple(sorted(spans, key=lambda span: span.start))


def _with_wait(finding: Finding, wait: Site) -> Finding:
    if any(site.role == "wait" for site in finding.sites):
        return finding
    return replace(finding, sites=(*finding.sites, wait))


def _span(flight: Flight) -> Span:
    site, launch = flight.site, flight.launch
    end = flight.wait.at if flight.wait is not None else None
    return Span(site.rank, flight.lane.name, launch.name, launch.location, site.at, end)
