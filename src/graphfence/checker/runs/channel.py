"""Carries each rank's records to the watcher through a store, without any collective.

Records are appended to numbered pages, which the watcher deletes once it has read them. An append
is a single write, so what a rank has published survives its crash.
"""

import _thread
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, get_args

from graphfence.checker.analysis.calls import Call, Record
from graphfence.checker.analysis.findings import (
    Buffer,
    Column,
    Finding,
    Frame,
    Location,
    Site,
    Span,
)
from graphfence.checker.analysis.outcome import Coverage, Report
from graphfence.checker.runs.folder import Store
from graphfence.codec import Codec

_PAGE = 128
_PLACES = 2048


class _Place(NamedTuple):
    """Gives a location a number, which later calls send in place of its long stack."""

    number: int
    location: Location


class Joined(NamedTuple):
    """A followed process has made a default group. With no `job`, its ranks cannot be compared."""

    job: str
    rank: int
    ranks: int


class Testing(NamedTuple):
    """The rank's calls from this moment on belong to this test."""

    at: float
    name: str


class Found(NamedTuple):
    """A new finding, sent ahead of the rank's next report, because the fault may kill the rank."""

    finding: Finding


Message = Record | Joined | Testing
_PARTS = (Report, Coverage, Finding, Site, Span, Location, Frame, Buffer, Column)
CODEC = Codec([*get_args(Message), Found, _Place, *_PARTS])


class Outbox:
    def __init__(self, store: Store, rank: int) -> None:
        self._store, self._rank = store, rank
        self._lock = _thread.RLock()
        self._written = 0
        self._places: dict[int, _Place] = {}

    def publish(self, record: Message | Found) -> None:
        with self._lock:
            if isinstance(record, Call):
                number = self._number(record.location)
                record = record._replace(location=number)  # type: ignore[arg-type]
            self._append(record)

    def _number(self, location: Location) -> int:
        if id(location) not in self._places:
            if len(self._places) == _PLACES:
                self._places.clear()
            self._places[id(location)] = _Place(len(self._places), location)
            self._append(self._places[id(location)])
        return self._places[id(location)].number

    def _append(self, record: Message | Found | _Place) -> None:
        line = CODEC.dumps(record)
        append(self._store, _page_key(self._rank, self._written), line)
        self._written += 1

    def share(self, report: Report) -> None:
        """Replaces the rank's part of the report."""
        self._store.set(_report_key(self._rank), CODEC.dumps(report))

    def is_asked_where(self) -> bool:
        return self._store.check(["where"])

    def tell_where(self, words: str) -> None:
        self._store.set(f"where/{self._rank}", CODEC.dumps(words))


class Inbox:
    def __init__(self, store: Store, ranks: int) -> None:
        self._store, self.ranks = store, ranks
        self._read = [0] * ranks
        self._places: dict[tuple[int, object], Location] = {}
        self._found: list[list[Finding]] = [[] for _ in range(ranks)]

    def poll(self) -> Iterator[tuple[int, Message]]:
        """Yields the new records. It reads a page of each rank in turn, so none gets far ahead."""
        behind = list(range(self.ranks))
        for _ in range(16):
            for rank in list(behind):
                key = _page_key(rank, self._read[rank])
                lines = lines_of(self._store, key)
                for line in lines[self._read[rank] % _PAGE :]:
                    self._read[rank] += 1
                    record = CODEC.loads(line)
                    if isinstance(record, _Place):
                        self._places[rank, record.number] = record.location
                    elif isinstance(record, Found):
                        self._found[rank].append(record.finding)
                    elif isinstance(record, Call):
                        yield rank, record._replace(location=self._places[rank, record.location])
                    else:
                        yield rank, record
                if len(lines) == _PAGE:
                    self._store.delete_key(key)
                else:
                    behind.remove(rank)

    def reports(self) -> list[Report]:
        """Each rank's latest report, with the findings that it has made since."""
        reports = []
        for rank, found in enumerate(self._found):
            key = _report_key(rank)
            report = CODEC.loads(self._store.get(key)) if self._store.check([key]) else Report(1)
            reported = {(finding.variant, finding.follows) for finding in report.findings}
            reported |= {(variant, True) for variant, _ in reported}
            later = (each for each in found if (each.variant, each.follows) not in reported)
            reports.append(replace(report, findings=(*report.findings, *later)))
        return reports

    def ask_where(self) -> None:
        self._store.set("where", "")

    def where(self) -> dict[int, str]:
        """The answers so far."""
        keys = {rank: f"where/{rank}" for rank in range(self.ranks)}
        return {
            r: CODEC.loads(self._store.get(k)) for r, k in keys.items() if self._store.check([k])
        }

    def clear(self) -> None:
        for rank, read in enumerate(self._read):
            self._store.delete_key(_page_key(rank, read))
            self._store.delete_key(_report_key(rank))


def append(store: Store, key: str, line: str) -> None:
    store.append(key, line + "\n")  # type: ignore[attr-defined]  # Missing from PyTorch's stubs.


def lines_of(store: Store, key: str) -> list[bytes]:
    """Returns the complete lines under a key. One that is still being written is left out."""
    return store.get(key).split(b"\n")[:-1] if store.check([key]) else []


def _page_key(rank: int, record: int) -> str:
    return f"records/{rank}/{record // _PAGE}"


def _report_key(rank: int) -> str:
    return f"report/{rank}"
