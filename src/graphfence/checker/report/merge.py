"""Joins the reports of single ranks into the report of the job."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from itertools import chain

from graphfence.checker.analysis.findings import WARNINGS, Finding
from graphfence.checker.analysis.ledger import TESTS_NAMED
from graphfence.checker.analysis.outcome import NO_STEPS, Coverage, Report
from graphfence.checker.report.fingerprints import with_fingerprints


def merge(parts: Sequence[Report], ranks: int, jobs: int = 1) -> Report:
    """Returns a report with one finding per variant, less those that a comment silences."""
    every = chain.from_iterable(part.findings + part.warnings for part in parts)
    findings = combined(every, key=lambda finding: finding.variant)
    spoken = with_fingerprints([finding for finding in findings if not finding.silenced])
    coverage = _summed([part.coverage for part in parts])
    incomplete = _distinct(part.incomplete for part in parts)
    if not (incomplete or coverage.collectives or coverage.streams):
        incomplete = ("no collective and no CUDA work was seen, so nothing was checked",)
    return Report(
        ranks=ranks,
        findings=tuple(finding for finding in spoken if finding.rule not in WARNINGS),
        warnings=tuple(finding for finding in spoken if finding.rule in WARNINGS),
        coverage=coverage,
        timeline=tuple(chain.from_iterable(part.timeline for part in parts)),
        incomplete=incomplete,
        silenced=len({each.cause for each in findings if each.silenced and not each.follows}),
        notes=_distinct(part.notes for part in parts),
        jobs=jobs,
    )


def combined(findings: Iterable[Finding], key: Callable[[Finding], object]) -> list[Finding]:
    """Joins the findings that have the same key, and adds up their counts."""
    merged: dict[object, Finding] = {}
    for finding in findings:
        if (first := merged.get(same := key(finding))) is None:
            merged[same] = finding
            continue
        counts = Counter(dict(zip(first.ranks, first.counts, strict=True)))
        counts.update(dict(zip(finding.ranks, finding.counts, strict=True)))
        ranks = tuple(sorted(counts))
        fullest = max(first, finding, key=lambda candidate: len(candidate.sites))
        merged[same] = replace(
            fullest,
            ranks=ranks,
            counts=tuple(counts[rank] for rank in ranks),
            tests=_distinct([first.tests, finding.tests])[:TESTS_NAMED],
            follows=first.follows and finding.follows,
        )
    return list(merged.values())


def _summed(parts: Sequence[Coverage]) -> Coverage:
    counters = [field.name for field in fields(Coverage) if field.type is int]
    stepped = any(part.optimizer_steps for part in parts)
    trusted = _distinct(part.trusted for part in parts)
    return Coverage(
        **{name: sum(getattr(part, name) for part in parts) for name in counters},
        unseen=_distinct(part.unseen for part in parts),
        trusted=tuple(note for note in trusted if not (stepped and note == NO_STEPS)),
        uncompared=_distinct(part.uncompared for part in parts),
    )


def _distinct(groups: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(chain.from_iterable(groups)))
