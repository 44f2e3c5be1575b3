"""One rank's results: its findings, once per variant, and a bounded timeline."""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace

from graphfence.checker.analysis import verdicts
from graphfence.checker.analysis.accesses import Flight
from graphfence.checker.analysis.findings import WARNINGS, Buffer, Finding, Location, Site, Span

SPANS_AT_EACH_END = 150
# There are as many locations as the program has lines, unless it generates code without end.
_WAIT_SITES = 4096
TESTS_NAMED = 20


class Ledger:
    """Collects findings. A run sets the public attributes to what the events cannot tell.

    With `keeps_followers`, findings that only follow from an earlier one are kept too, so that a
    baseline that holds the earlier one does not hide them.
    """

    def __init__(self, on_finding: Callable[[Finding], None]) -> None:
        self.findings: dict[object, Finding] = {}
        self.wait_sites: dict[Location, Site] = {}
        self.ignored: Collection[str] = ()
        self.keeps_followers = False
        self.name_of: Callable[[Buffer], str] = lambda _: ""
        self.test_at: Callable[[float], str] = lambda _: ""
        self.is_checked_at: Callable[[float], bool] = lambda _: True
        self._on_finding = on_finding
        self._blamed: dict[object, Flight] = {}
        self._raced_launches: set[Location] = set()
        self._first: list[Flight | Span] = []
        self._latest: deque[Flight | Span] = deque(maxlen=SPANS_AT_EACH_END)

    def add(self, finding: Finding, flight: Flight | None = None, *, follows: bool = False) -> None:
        """Records a hit. A collective is blamed for one finding, and counts once towards it."""
        if finding.rule in WARNINGS:
            flight = None
        follows |= flight is not None and flight.is_reported
        if follows and not self.keeps_followers:
            return
        moments = [site.at for site in finding.parties]
        if finding.rule in self.ignored or not any(map(self.is_checked_at, moments)):
            return
        key = finding.variant
        known = self.findings.get(key)
        is_new = known is None or known.follows
        follows |= flight is not None and flight.blamed and is_new
        if follows and (known is not None or not self.keeps_followers):
            return
        if flight is not None and not follows:
            self._blame(flight, key, finding)
        tests = tuple(filter(None, [self.test_at(max(moments))]))
        if known is not None and not is_new:
            counts = (known.counts[0] + finding.counts[0],)
            tests = tuple(dict.fromkeys(known.tests + tests))[:TESTS_NAMED]
            self.findings[key] = replace(known, counts=counts, tests=tests)
            return
        if flight is not None and flight.wait is not None:
            finding = _with_wait(finding, flight.wait)
        elif flight is not None and follows:
            flight.causes += (key,)
        finding = self.findings[key] = replace(self._named(finding), tests=tests, follows=follows)
        self._on_finding(finding)

    def _blame(self, flight: Flight, key: object, finding: Finding) -> None:
        if not finding.silenced:
            flight.blamed = flight.is_reported = True
            flight.causes += (key,)
        if self._blamed.setdefault(key, flight) is flight:
            self._raced_launches.add(flight.launch.location)

    def passes_over(self, finding: Finding) -> bool:
        """Whether the finding is silenced or ignored. Such a finding must not hide another."""
        return finding.silenced or finding.rule in self.ignored

    def _named(self, finding: Finding) -> Finding:
        if finding.buffer is None or not (name := self.name_of(finding.buffer)):
            return finding
        label = finding.buffer.label
        return replace(finding, message=finding.message.replace(label, f"{name} ({label})", 1))

    def waited(self, flight: Flight, wait: Site) -> None:
        if len(self.wait_sites) < _WAIT_SITES:
            self.wait_sites[flight.launch.location] = wait
        for key in flight.causes:
            self.findings[key] = _with_wait(self.findings[key], wait)

    def never_waited(self, flight: Flight, count: int, *, follows: bool) -> None:
        """A missing wait that has already shown as a race only follows from that race."""
        follows |= flight.blamed or flight.launch.location in self._raced_launches
        if self.keeps_followers or not follows:
            self.add(verdicts.never_waited(flight.site, flight.launch.owed, count), follows=follows)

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
