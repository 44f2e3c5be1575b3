"""Reads what the ranks of one job publish, and compares them."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from graphfence.checker.analysis.calls import NEW_GROUP, Call
from graphfence.checker.analysis.findings import Finding
from graphfence.checker.analysis.history import History
from graphfence.checker.analysis.matching import Matcher
from graphfence.checker.analysis.outcome import Coverage, Report
from graphfence.checker.runs.channel import Joined, Message, Testing
from graphfence.checker.runs.settings import Settings
from graphfence.checker.runs.which_test import Tests

_HUNG = "the ranks hung after a {} that is known or ignored, and were stopped"
_FAR_BEHIND = "a rank was so many optimizer steps behind that its replicas could not be compared"


class Source(Protocol):
    ranks: int

    def poll(self) -> Iterator[tuple[int, Message]]: ...


class Watcher:
    def __init__(self, source: Source, settings: Settings) -> None:
        self.matcher = Matcher(settings.excuses)
        self.fatal: Finding | None = None
        self._source, self._settings = source, settings
        self._history = History()
        self._tests: dict[int, Tests] = defaultdict(Tests)
        self._since: float | None = None
        self._hung = self._ran_to_end = False
        self._calls = 0

    @property
    def all_ended(self) -> bool:
        return len(self.matcher.ended) == self._source.ranks

    def poll(self) -> bool:
        """Says whether the ranks have a mismatch or a deadlock, and have to be stopped."""
        self._read()
        fault, waits = self._fault(), self._settings.waits
        if excused := fault is None or self._settings.excuses(fault):
            fault = self._hanging_on(fault)
        if fault is None:
            self._since = None
        elif self._since is None:
            self._since = time.monotonic()
        elif time.monotonic() - self._since >= (waits.hang if excused else waits.confirm):
            self.fatal, self._hung = self.fatal or fault, excused
        return self.fatal is not None

    def conclude(self, cut_short: bool = False) -> Finding | None:
        """Returns the fatal fault across ranks, once no more records will come.

        If the run was `cut_short`, a rank that is missing from a collective proves nothing.
        """
        while self._read():
            pass
        self.fatal = self.fatal or (self.matcher.mismatch() if cut_short else self._fault())
        self._ran_to_end = not cut_short
        return self.fatal

    def across(self) -> Report:
        """Returns the part of the report that no single rank can know."""
        faults = [*self.matcher.findings(), *filter(None, [self.fatal])]
        if self.fatal and self._ran_to_end and self._settings.excuses(self.fatal):
            # A baseline needs every call that had no counterpart, not only the first.
            others = (replace(each, follows=True) for each in self.matcher.all_unmatched())
            faults += [other for other in others if other.variant != self.fatal.variant]
        distinct = {id(fault): fault for fault in faults}.values()
        drifts = self.matcher.drifts
        incomplete = [_HUNG.format(self.fatal.rule)] if self._hung and self.fatal else []
        return Report(
            ranks=0,
            findings=tuple(map(self._explained, distinct)),
            coverage=Coverage(uncompared=drifts.uncompared()),
            incomplete=(*incomplete, *([_FAR_BEHIND] if drifts.lost_history else [])),
        )

    def parts(self, reports: Sequence[Report], incomplete: Sequence[str] = ()) -> list[Report]:
        """Returns the reports to merge: the ranks' own `reports`, and the watcher's."""
        # A rank that was stopped or crashed has launched more than its last report says.
        unreported = self._calls - sum(part.coverage.collectives for part in reports)
        own = Report(0, (), Coverage(collectives=max(0, unreported)), incomplete=tuple(incomplete))
        fatal = [self.fatal] if self.fatal else []
        return [*(without_echo(part, fatal) for part in reports), self.across(), own]

    def _read(self) -> int:
        records = list(self._source.poll())
        for rank, record in records:
            if isinstance(record, Testing):
                self._tests[rank].add(*record)
            elif not isinstance(record, Joined):
                self._calls += isinstance(record, Call) and record.name != NEW_GROUP
                self.matcher.add(rank, record)
                self._history.add(rank, record)
        return len(records)

    def _fault(self) -> Finding | None:
        matcher = self.matcher
        return (
            matcher.mismatch() or matcher.deadlock() or matcher.unmatched() or matcher.cancelled()
        )

    def _hanging_on(self, excused: Finding | None) -> Finding | None:
        """Returns the excused fault that all ranks hang on, unless a comment says they go on."""
        stuck, ended = self.matcher.stuck, self.matcher.ended
        if not stuck or len(stuck.keys() | ended.keys()) < self._source.ranks:
            return None
        faults = filter(None, [excused, *reversed(self.matcher.silenced.values())])
        return next((fault for fault in faults if not fault.silenced), None)

    def _explained(self, fault: Finding) -> Finding:
        tests = dict.fromkeys(self._tests[site.rank].at(site.at) for site in fault.sites)
        return replace(self._history.explain(fault), tests=tuple(filter(None, tests)))


def without_echo(part: Report, fatal: Iterable[Finding]) -> Report:
    """Drops `never-waited` for a launch that no peer answered, which is the same fault."""
    places = {site.location for fault in fatal for site in fault.sites}
    kept = (
        finding
        for finding in part.findings
        if finding.rule != "never-waited" or finding.sites[0].location not in places
    )
    return replace(part, findings=tuple(kept))
