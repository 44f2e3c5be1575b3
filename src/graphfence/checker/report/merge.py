"""Joins the reports of single ranks into the report of the job."""

from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from itertools import chain

from graphfence.checker.analysis.findings import Finding
from graphfence.checker.analysis.outcome import Coverage, Report


def merge(parts: Sequence[Report], ranks: int) -> Report:
    """One finding per cause, less those that a comment silences."""
    findings = _by_cause(chain.from_iterable(part.findings for part in parts))
    coverage = _summed([part.coverage for part in parts])
    incomplete = _distinct(part.incomplete for part in parts)
    if not (incomplete or coverage.collectives or coverage.streams):
        incomplete = (
            "no collective and no CUDA work was seen, so nothing was checked "
            "(processes that the program starts itself are not followed)",
        )
    return Report(
        ranks=ranks,
        findings=tuple(finding for finding in findings if not finding.silenced),
        coverage=coverage,
        timeline=tuple(chain.from_iterable(part.timeline for part in parts)),
        incomplete=incomplete,
        silenced=sum(finding.silenced for finding in findings),
        notes=_distinct(part.notes for part in parts),
    )


def _by_cause(findings: Iterable[Finding]) -> list[Finding]:
    merged: dict[object, Finding] = {}
    for finding in findings:
        first = merged.setdefault(finding.cause, finding)
        counts = dict(zip(first.ranks + finding.ranks, first.counts + finding.counts, strict=True))
        ranks = tuple(sorted(counts))
        fullest = max(first, finding, key=lambda candidate: len(candidate.sites))
        merged[finding.cause] = replace(
            fullest, ranks=ranks, counts=tuple(counts[rank] for rank in ranks)
        )
    return list(merged.values())


def _summed(parts: Sequence[Coverage]) -> Coverage:
    counters = [field.name for field in fields(Coverage) if field.type is int]
    return Coverage(
        **{name: sum(getattr(part, name) for part in parts) for name in counters},
        unseen=_distinct(part.unseen for part in parts),
        trusted=_distinct(part.trusted for part in parts),
    )


def _distinct(groups: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(chain.from_iterable(groups)))
