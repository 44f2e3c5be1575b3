"""Reads what the ranks publish, compares them, and writes the report of the job."""

import time
from collections.abc import Sequence
from dataclasses import replace

from graphfence.checker.analysis.calls import NEW_GROUP, Call
from graphfence.checker.analysis.findings import Finding
from graphfence.checker.analysis.matching import Matcher
from graphfence.checker.analysis.outcome import Coverage, Report
from graphfence.checker.report.merge import merge
from graphfence.checker.runs.channel import Inbox

# How long a fault across ranks must stand before the job is stopped. Meanwhile the other ranks
# arrive at a mismatch, and a rank that left its group on the way out of a crash says so.
_CONFIRM_SECONDS = 1.0


class Watcher:
    def __init__(self, inbox: Inbox) -> None:
        self.matcher = Matcher()
        self.fatal: Finding | None = None
        self._inbox = inbox
        self._since: float | None = None
        self._calls = 0

    @property
    def all_ended(self) -> bool:
        return len(self.matcher.ended) == self._inbox.ranks

    def poll(self) -> bool:
        """Says whether the ranks have a mismatch or a deadlock, and have to be stopped."""
        self._read()
        fault = self._fault()
        if fault is None or fault.silenced:
            self._since = None
        elif self._since is None:
            self._since = time.monotonic()
        elif time.monotonic() - self._since >= _CONFIRM_SECONDS:
            self.fatal = fault
        return self.fatal is not None

    def conclude(self) -> Finding | None:
        """The fault across ranks, once there is nothing more to wait for."""
        while self._read():
            pass
        self.fatal = self.fatal or self._fault()
        return self.fatal

    def report(self, incomplete: Sequence[str] = (), notes: Sequence[str] = ()) -> Report:
        across = (*self.matcher.silenced.values(), *filter(None, [self.fatal]))
        parts = [_without_echo(part, self.fatal) for part in self._inbox.reports()]
        # A rank that was stopped or crashed has launched more than its last report says.
        unreported = self._calls - sum(part.coverage.collectives for part in parts)
        coverage = Coverage(collectives=max(0, unreported))
        own = Report(0, across, coverage, incomplete=tuple(incomplete), notes=tuple(notes))
        return merge([*parts, own], self._inbox.ranks)

    def _read(self) -> int:
        records = list(self._inbox.poll())
        for rank, record in records:
            self._calls += isinstance(record, Call) and record.name != NEW_GROUP
            self.matcher.add(rank, record)
        return len(records)

    def _fault(self) -> Finding | None:
        return self.matcher.mismatch() or self.matcher.deadlock() or self.matcher.unmatched()


def _without_echo(part: Report, fatal: Finding | None) -> Report:
    """A launch that no peer answers has no wait either, and that is one fault."""
    places = {site.location for site in fatal.sites} if fatal else set()
    echoes = [
        f for f in part.findings if f.rule == "never-waited" and f.sites[0].location in places
    ]
    return replace(part, findings=tuple(f for f in part.findings if f not in echoes))
