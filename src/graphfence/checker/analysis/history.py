"""Keeps each rank's latest launches, to show how the ranks came to a mismatch or a deadlock."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import replace

from graphfence.checker.analysis.calls import Call, Made, Record
from graphfence.checker.analysis.findings import Column, Finding
from graphfence.checker.analysis.phrases import place

_KEPT = 512
_ROWS = 6
# By the number of the launch on the groups in question.
Launches = Mapping[int, Call]


class History:
    def __init__(self) -> None:
        self._latest: dict[int, deque[Call]] = defaultdict(lambda: deque(maxlen=_KEPT))
        self._counts: Counter[tuple[int, str]] = Counter()

    def add(self, rank: int, record: Record) -> None:
        if isinstance(record, Made):
            record = record.call._replace(group=f"{record.group}/made")
        if isinstance(record, Call):
            self._latest[rank].append(record)
            self._counts[rank, record.group] += 1

    def explain(self, fault: Finding) -> Finding:
        """Adds the launches on the fault's groups, from the last one that the ranks agreed on."""
        moments = {(site.rank, site.at) for site in fault.sites}
        blamed = [
            call
            for rank in fault.ranks
            for call in self._latest[rank]
            if (rank, call.at) in moments
        ]
        groups = {call.group for call in blamed}
        ranks = {rank: self._launches(rank, groups) for rank in fault.ranks}
        at = [n for calls in ranks.values() for n, call in calls.items() if call in blamed]
        if not at:
            return fault

        def cell(call: Call | None) -> str:
            if call is None:
                return ""
            group = f" on group {call.group.partition('@')[0]}" * (len(groups) > 1)
            return f"{call.described}{group} at {place(call.location)}"

        def agree(number: int) -> bool:
            calls = [launches.get(number) for launches in ranks.values()]
            return len({call and (cell(call), call.location.origin) for call in calls}) == 1

        alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
        oldest = max(min(launches, default=1) for launches in ranks.values())
        numbers = _rows(min(oldest, *at), min(at), max(at), agree)
        for rank, launches in ranks.items():
            kept = min(launches, default=1)
            rows = (_row(n, cell(launches.get(n))) if n >= kept else "..." for n in numbers)
            alike[tuple(rows)].append(rank)
        return replace(fault, history=tuple(Column(tuple(r), rows) for rows, r in alike.items()))

    def _launches(self, rank: int, groups: set[str]) -> Launches:
        kept = [call for call in self._latest[rank] if call.group in groups]
        total = sum(self._counts[rank, group] for group in groups)
        return dict(enumerate(kept, total - len(kept) + 1))


def _rows(oldest: int, first: int, last: int, agree: Callable[[int], bool]) -> list[int]:
    """The numbers of the launches to show, with 0 for a gap."""
    start = next((n for n in range(first - 1, oldest - 1, -1) if agree(n)), None)
    start = start or max(oldest, first - _ROWS // 2)
    numbers = list(range(start, last + 1))
    half = _ROWS // 2
    return numbers if len(numbers) <= _ROWS + 1 else [*numbers[:half], 0, *numbers[-half:]]


def _row(number: int, cell: str) -> str:
    return f"{number}. {cell or 'nothing'}"
