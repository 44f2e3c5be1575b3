"""Checks every rank of a program in this one process, on fake tensors and the fake group."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from graphfence.checker.analysis.calls import Ended, Record
from graphfence.checker.analysis.history import History
from graphfence.checker.analysis.matching import Matcher
from graphfence.checker.analysis.outcome import Coverage, Report
from graphfence.checker.analysis.phrases import name_ranks
from graphfence.checker.report.merge import merge
from graphfence.checker.runs.dry_run_tap import FakeTap
from graphfence.checker.tracing.kernels.inductor import InductorTap
from graphfence.checker.tracing.patching import Patches, hide_taps_from_dynamo
from graphfence.checker.tracing.tracer import Tracer
from graphfence.compat.fake import fake_rank, unbuilt_kernels

log = logging.getLogger(__name__)
Program = Callable[[], None]

_NO_STREAMS = "streams, CUDA graphs and GPU kernels: a dry run checks the CPU schedule"
_SHARED_SCHEDULE = "ranks that run the same ops on the same shapes share a schedule"


@dataclass(frozen=True, slots=True)
class _Run:
    report: Report
    calls: Sequence[Record]
    outline: tuple[object, ...]


def dry_run(eager: Program, compiled: Program | None, ranks: int) -> Report:
    """Runs `eager` as each rank, then `compiled` once for the ranks that ran alike.

    The programs take their rank from the default group, and use only functional collectives on it.
    """
    log.info("running %s", name_ranks(range(ranks)))
    runs = [_run(eager, rank, ranks) for rank in range(ranks)]
    parts = [*(run.report for run in runs), _across([run.calls for run in runs])]
    trusted = []
    if compiled is not None:
        alike = defaultdict(list)
        for rank, run in enumerate(runs):
            alike[run.outline].append(rank)
        calls: dict[int, Sequence[Record]] = {}
        for members in alike.values():
            log.info("compiling for %s", name_ranks(members))
            with unbuilt_kernels():
                run = _run(compiled, members[0], ranks)
            parts.append(_for_all(members, run.report))
            calls |= dict.fromkeys(members, run.calls)
        parts.append(_across([calls[rank] for rank in range(ranks)]))
        if shared := [name_ranks(members) for members in alike.values() if len(members) > 1]:
            trusted.append(f"{_SHARED_SCHEDULE} ({'; '.join(shared)})")
    limits = Coverage(unseen=(_NO_STREAMS,), trusted=tuple(trusted))
    return merge([*parts, Report(0, coverage=limits)], ranks)


def _run(program: Program, rank: int, ranks: int) -> _Run:
    calls: list[Record] = []
    tracer = Tracer(rank, calls.append, lambda _: None)
    tracer.local.lane = tracer.new_lane("MainThread")
    tracer.lanes.add(tracer.local.lane)
    hide_taps_from_dynamo()
    with Patches(tracer.incomplete) as patches, fake_rank(rank, ranks), FakeTap(tracer) as tap:
        InductorTap(tracer, patches).install()
        program()
    with tracer.caught_up() as detector:
        detector.finish()
    return _Run(tracer.report(), calls, tuple(tap.outline))


def _across(calls: Sequence[Sequence[Record]]) -> Report:
    matcher, history = Matcher(), History()
    for rank, own in enumerate(calls):
        for record in (*own, Ended()):
            matcher.add(rank, record)
            history.add(rank, record)
    fault = matcher.mismatch() or matcher.unmatched()
    return Report(0, (history.explain(fault),) if fault else ())


def _for_all(members: Sequence[int], report: Report) -> Report:
    findings = (
        replace(finding, ranks=tuple(members), counts=finding.counts * len(members))
        for finding in report.findings
    )
    return replace(report, findings=tuple(findings))
