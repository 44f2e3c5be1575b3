"""What one rank has to show for its run: findings, once per cause, and a bounded timeline."""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace

from graphfence.checker.analysis import verdicts
from graphfence.checker.analysis.accesses import Flight
from graphfence.checker.analysis.findings import WARNINGS, Buffer, Finding, Location, Site, Span

SPANS_AT_EACH_END = 150
# Locations are as many as the lines of the program, unless it generates code without end.
_WAIT_SITES = 4096
TESTS_NAMED = 20


class Ledger:
    """A run may set the `ignored` rules, and the functions that know what the events do not."""

    def __init__(self, on_finding: Callable[[Finding], None]) -> None:
        self.findings: dict[object, Finding] = {}
        self.wait_sites: dict[Location, Site] = {}
        self.ignored: Collection[str] = ()
        self.name_of: Callable[[Buffer], str] = lambda _: ""
        self.test_at: Callable[[float], str] = lambda _: ""
        self.is_checked_at: Callable[[float], bool] = lambda _: True
        self._on_finding = on_finding
        self._blamed: dict[object, Flight] = {}
        self._first: list[Flight | Span] = []
        self._latest: deque[Flight | Span] = deque(maxlen=SPANS_AT_EACH_END)

    def add(self, finding: Finding, flight: Flight | None = None) -> None:
        """A collective is blamed for one finding at most, and counts once towards it."""
        moments = [site.at for site in finding.parties]
        if finding.rule in self.ignored or not any(map(self.is_checked_at, moments)):
            return
        cause = finding.cause
        known = self.findings.get(cause)
        if flight is not None and finding.rule not in WARNINGS:
            if flight.cause is not None or (flight.blamed and known is None):
                return
            if not finding.silenced:
                flight.blamed, flight.cause = True, cause
            self._blamed.setdefault(cause, flight)
        tests = tuple(filter(None, [self.test_at(max(moments))]))
        if known is not None:
            counts = (known.counts[0] + finding.counts[0],)
            tests = tuple(dict.fromkeys(known.tests + tests))[:TESTS_NAMED]
            self.findings[cause] = replace(known, counts=counts, tests=tests)
            return
        if flight is not None and flight.wait is not None:
            finding = _with_wait(finding, flight.wait)
        finding = self.findings[cause] = replace(self._named(finding), tests=tests)
        self._on_finding(finding)

    def passes_over(self, finding: Finding) -> bool:
        """Whether the user will not hear of it, so that it must hide no other finding."""
        return finding.silenced or finding.rule in self.ignored

    def _named(self, finding: Finding) -> Finding:
        if finding.buffer is None or not (name := self.name_of(finding.buffer)):
            return finding
        label = finding.buffer.label
        return replace(finding, message=finding.message.replace(label, f"{name} ({label})", 1))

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
        # A rank sends its timeline several times a second, and no page shows a span's stack.
        spans = (replace(span, location=replace(span.location, stack=())) for span in spans)
        return tuple(sorted(spans, key=lambda span: span.start))


def _with_wait(finding: Finding, wait: Site) -> Finding:
    if any(site.role == "wait" for site in finding.sites):
        return finding
    return replace(finding, sites=(*finding.sites, wait))


def _span(flight: Flight) -> Span:
    site, launch = flight.site, flight.launch
    end = flight.wait.at if flight.wait is not None else None
    return Span(site.rank, flight.lane.name, launch.name, launch.location, site.at, end)
