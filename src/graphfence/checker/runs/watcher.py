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

# How long a fault across ranks must stand before the job is stopped. Meanwhile the other ranks
# arrive at a mismatch, and a rank that left its group on the way out of a crash says so.
_CONFIRM_SECONDS = 1.0
# And how long the ranks may hang after a fault that is known or ignored.
_HANG_SECONDS = 5.0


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
        self._hung = False
        self._calls = 0

    @property
    def all_ended(self) -> bool:
        return len(self.matcher.ended) == self._source.ranks

    def poll(self) -> bool:
        """Says whether the ranks have a mismatch or a deadlock, and have to be stopped."""
        self._read()
        fault = self._fault()
        if excused := fault is None or self._settings.excuses(fault):
            fault = self._hanging_on(fault)
        if fault is None:
            self._since = None
        elif self._since is None:
            self._since = time.monotonic()
        elif time.monotonic() - self._since >= (_HANG_SECONDS if excused else _CONFIRM_SECONDS):
            self.fatal, self._hung = self.fatal or fault, excused
        return self.fatal is not None

    def conclude(self, cut_short: bool = False) -> Finding | None:
        """The fault across ranks, once there is nothing more to wait for.

        In a run that was `cut_short`, a rank that is missing somewhere proves nothing.
        """
        while self._read():
            pass
        self.fatal = self.fatal or (self.matcher.mismatch() if cut_short else self._fault())
        return self.fatal

    def across(self) -> Report:
        """What no single rank can know."""
        passed = [f for f in self.matcher.findings() if f is not self.fatal]
        findings = tuple(map(self._explained, filter(None, [*passed, self.fatal])))
        rule = self.fatal and self.fatal.rule
        hung = (f"the ranks hung after a {rule} that is known or ignored, and were stopped",)
        return Report(0, findings, incomplete=hung * self._hung)

    def parts(self, reports: Sequence[Report], incomplete: Sequence[str] = ()) -> list[Report]:
        """What there is to merge, given the ranks' own `reports`."""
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
        return self.matcher.mismatch() or self.matcher.deadlock() or self.matcher.unmatched()

    def _hanging_on(self, excused: Finding | None) -> Finding | None:
        """A comment's word is taken that the ranks will go on. A baseline makes no such claim."""
        stuck, ended = self.matcher.stuck, self.matcher.ended
        if not stuck or len(stuck.keys() | ended.keys()) < self._source.ranks:
            return None
        faults = filter(None, [excused, *reversed(self.matcher.silenced.values())])
        return next((fault for fault in faults if not fault.silenced), None)

    def _explained(self, fault: Finding) -> Finding:
        tests = dict.fromkeys(self._tests[site.rank].at(site.at) for site in fault.sites)
        return replace(self._history.explain(fault), tests=tuple(filter(None, tests)))


def without_echo(part: Report, fatal: Iterable[Finding]) -> Report:
    """A launch that no peer answers has no wait either, and that is one fault."""
    places = {site.location for fault in fatal for site in fault.sites}
    echoes = [
        f for f in part.findings if f.rule == "never-waited" and f.sites[0].location in places
    ]
    return replace(part, findings=tuple(f for f in part.findings if f not in echoes))
