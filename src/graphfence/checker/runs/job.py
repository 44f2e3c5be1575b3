"""Runs a program on all its ranks with the checker in each, and returns the report."""

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from torch.distributed import PrefixStore, Store

from graphfence.checker.analysis.calls import Ended
from graphfence.checker.analysis.outcome import Report
from graphfence.checker.runs.channel import Inbox
from graphfence.checker.runs.settings import DEFAULTS, SETTINGS, Settings
from graphfence.checker.runs.torchrun import TorchrunJob
from graphfence.checker.runs.watcher import Watcher
from graphfence.errors import InputError
from graphfence.launch.rank import is_rank
from graphfence.launch.ranks import Exit, Ranks, cause_is_pending, first_to_fail

RUNNER = ("-u", "-m", "graphfence.checker.runs.runner")
_PREFIX = "graphfence/check"
_POLL_SECONDS = 0.05
# After one rank has failed, the others may still reach a finding, or turn out to have failed first.
_AFTER_FAILURE_SECONDS = 1.5
_SHUTDOWN_SECONDS = 15.0
_OUR_FRAME = re.compile(
    r'  File "(<frozen runpy>|.*contextlib\.py|.*graphfence/(check|tracing|compat|launch)/\w+\.py)"'
    r".*\n(    .*\n)*"
)


class Job(Protocol):
    count: int

    def exits(self) -> list[Exit]: ...

    def stop(self) -> None: ...


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with what had been found until then."""

    def __init__(self, report: Report) -> None:
        self.report = report


def check_program(
    program: Sequence[str],
    ranks: int,
    env: Mapping[str, str] | None = None,
    settings: Settings = DEFAULTS,
) -> Report:
    """`program` is a script, or `-m` and a module, followed by its arguments.

    Under torchrun this process is one of the ranks: all call this, and all get the same report.
    """
    program = [SETTINGS.dumps(settings), *program]
    if not is_rank():
        with Ranks([*RUNNER, _PREFIX, *program], ranks, env) as local:
            return settings.judge(_watch(local, PrefixStore(_PREFIX, local.store)))
    with TorchrunJob(RUNNER, program, ranks, env) as job:
        return job.lead(settings.judge(_watch(job, job.store))) if job.rank == 0 else job.follow()


def _watch(job: Job, store: Store) -> Report:
    watcher = Watcher(Inbox(store, job.count))
    try:
        exits = _until_over(job, watcher)
    except KeyboardInterrupt:
        job.stop()
        raise Interrupted(watcher.report(["the run was interrupted"])) from None
    job.stop()
    watcher.conclude()
    for end in exits:
        watcher.matcher.add(end.rank, Ended(f"exit code {end.code}" if end.code else ""))
    if (fatal := watcher.conclude()) is not None and not fatal.silenced:
        # What the ranks died of then, if they did, is only its echo.
        return watcher.report()
    if not any(end.code for end in exits):
        hung = len(exits) < job.count
        return watcher.report(
            notes=["the program hung after its last line, and was stopped"] * hung
        )
    failure = first_to_fail(exits)
    if failure.raised is not None and failure.raised.bad_input:
        raise InputError(failure.raised.summary)
    report = watcher.report([failure.describe().splitlines()[0]])
    explained = any(finding.rule == "crosses-capture" for finding in report.findings)
    if failure.raised is None or explained or failure.raised.summary.startswith("MissingHook"):
        return report
    return replace(report, notes=(_programs_part(failure.raised.traceback),))


def _programs_part(traceback: str) -> str:
    """Without our frames, unless the error was raised in one of them."""
    innermost = traceback.rfind('  File "')
    return (_OUR_FRAME.sub("", traceback[:innermost]) + traceback[innermost:]).rstrip()


def _until_over(job: Job, watcher: Watcher) -> list[Exit]:
    failed = ended = float("inf")
    while True:
        exits, now = job.exits(), time.monotonic()
        if watcher.poll() or len(exits) == job.count or now > ended + _SHUTDOWN_SECONDS:
            return exits
        if now > failed + _AFTER_FAILURE_SECONDS and not cause_is_pending(exits, failed):
            return exits
        if any(end.code for end in exits):
            failed = min(failed, now)
        elif watcher.all_ended:
            ended = min(ended, now)
        time.sleep(_POLL_SECONDS)
