"""Where a report's spans and sites go on the page. Positions are in percent of the width."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from graphfence.checker.analysis.findings import Site, Span
from graphfence.checker.analysis.outcome import Report

# In pixels, at the narrowest.
_MARGIN = 60
_SHORTEST_GAP, _GAP_PER_DECADE = 4, 10
_OPEN_END = 40
_MARK_WIDTH = 70
_RESOLUTION_SECONDS = 1e-5


@dataclass(frozen=True, slots=True)
class Bar:
    """`blamed` if the span's launch is a site of a finding."""

    span: Span
    left: float
    width: float
    row: int
    blamed: bool


@dataclass(frozen=True, slots=True)
class Mark:
    """Site number `index` of finding number `finding`."""

    site: Site
    finding: int
    index: int
    left: float
    row: int


@dataclass(slots=True)
class Lane:
    """`ends` has, for each row, the pixel from which it is free."""

    bars: list[Bar] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    ends: list[float] = field(default_factory=list)

    def take_row(self, left: float, right: float) -> int:
        row = next((row for row, end in enumerate(self.ends) if end <= left), len(self.ends))
        self.ends[row : row + 1] = [right]
        return row


@dataclass(frozen=True, slots=True)
class Timeline:
    """`lanes` is by rank, then by name. `start` is in seconds since the epoch."""

    lanes: dict[int, dict[str, Lane]]
    pixels: float
    start: float


def lay_out(report: Report) -> Timeline:
    sites = [
        (site, number, index)
        for number, finding in enumerate(report.findings + report.warnings, 1)
        for index, site in enumerate(finding.sites, 1)
    ]
    times = [time for span in report.timeline for time in (span.start, span.end or span.start)]
    x = _axis([*times, *(site.at for site, _, _ in sites)])
    pixels = max(x.values(), default=0) + _MARGIN + _MARK_WIDTH
    percent = 100 / pixels
    launches = {(site.rank, site.at) for site, _, _ in sites}

    lanes: dict[tuple[int, str], Lane] = defaultdict(Lane)
    for site, number, index in sorted(sites, key=lambda each: each[0].at):
        lane, left = lanes[site.rank, site.lane], x[site.at]
        row = lane.take_row(left, left + _MARK_WIDTH)
        lane.marks.append(Mark(site, number, index, left * percent, row))
    for span in sorted(report.timeline, key=lambda span: span.start):
        lane, left = lanes[span.rank, span.lane], x[span.start]
        right = left + _OPEN_END if span.end is None else x[span.end]
        blamed = (span.rank, span.start) in launches
        row = lane.take_row(left, right)
        lane.bars.append(Bar(span, left * percent, (right - left) * percent, row, blamed))

    by_rank: dict[int, dict[str, Lane]] = defaultdict(dict)
    for (rank, name), lane in sorted(lanes.items(), key=lambda item: item[0][0]):
        by_rank[rank][name] = lane
    return Timeline(by_rank, pixels, min(x, default=0.0))


def _axis(times: Iterable[float]) -> dict[float, float]:
    """Gaps are logarithmic: a compilation takes a million times as long as a launch."""
    ordered = sorted(set(times))
    gaps = (
        _SHORTEST_GAP + _GAP_PER_DECADE * math.log10(1 + (later - earlier) / _RESOLUTION_SECONDS)
        for earlier, later in pairwise(ordered)
    )
    return dict(zip(ordered, accumulate(gaps, initial=float(_MARGIN)), strict=False))
