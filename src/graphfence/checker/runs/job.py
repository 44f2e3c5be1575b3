"""Runs a program on all its ranks with the checker in each, and returns the report."""

import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Protocol

from torch.distributed import PrefixStore, Store

from graphfence.checker.analysis.calls import Ended
from graphfence.checker.analysis.outcome import Report
from graphfence.checker.report.merge import merge
from graphfence.checker.runs.channel import Inbox
from graphfence.checker.runs.command import check_command
from graphfence.checker.runs.ending import ANSWER_SECONDS, NO_ANSWER, Ending, positions
from graphfence.checker.runs.process_tree import ProcessTree
from graphfence.checker.runs.settings import DEFAULTS, Settings
from graphfence.checker.runs.supervisor import supervise
from graphfence.checker.runs.torchrun import CUT_SHORT, TorchrunJob
from graphfence.checker.runs.waiting import Countdown, within
from graphfence.checker.runs.watcher import Watcher
from graphfence.distributed.launch.own_launch import STARTS_ITS_RANKS, StartsItsRanksError
from graphfence.distributed.launch.rank import is_rank
from graphfence.distributed.launch.ranks import Exit, Ranks, cause_is_pending, first_to_fail
from graphfence.errors import InputError

RUNNER = ("-u", "-m", "graphfence.checker.runs.runner")
_PREFIX = "graphfence/check"
# How long ranks that have run their last line may take to exit.
_SHUTDOWN_SECONDS = 15.0
_OUR_FRAME = re.compile(
    r'  File "(<frozen runpy>|.*contextlib\.py'
    r'|.*graphfence/(checker|compat|distributed/launch)/[\w/]+\.py)"'
    r".*\n(    .*\n)*"
)


class Job(Protocol):
    """The running ranks, whether this command or torchrun has started them."""

    count: int

    def exits(self) -> list[Exit]: ...

    def stop(self) -> None: ...


def check_program(
    program: Sequence[str],
    ranks: int,
    env: Mapping[str, str] | None = None,
    settings: Settings = DEFAULTS,
) -> Report:
    """`program` is a script, or `-m` and a module, followed by its arguments.

    Under torchrun this process is one of the ranks: all call this, and all get the same report.
    """
    if is_rank():
        return _as_a_worker(program, ranks, env, settings)
    with suppress(StartsItsRanksError):
        return _on_this_host(program, ranks, env, settings)
    print(f"graphfence: {STARTS_ITS_RANKS}, so it runs again, once", file=sys.stderr, flush=True)
    return check_command([sys.executable, *program], env, settings)


def _on_this_host(
    program: Sequence[str], ranks: int, env: Mapping[str, str] | None, settings: Settings
) -> Report:
    with (
        Ending(settings.timeout) as ending,
        ProcessTree(settings) as process_tree,
        Ranks([*RUNNER, _PREFIX, process_tree.folder, *program], ranks, env) as job,
    ):
        process_tree.serves(job.store.port)
        process_tree.below(job.pids, checked=True)
        parts = _watch(job, PrefixStore(_PREFIX, job.store), process_tree, ending, settings)
        return ending.deliver(_judged([*parts, *process_tree.parts()], ranks, settings))


def _as_a_worker(
    program: Sequence[str], ranks: int, env: Mapping[str, str] | None, settings: Settings
) -> Report:
    with (
        Ending(settings.timeout) as ending,
        ProcessTree(settings) as process_tree,
        TorchrunJob(RUNNER, program, ranks, env, process_tree) as job,
    ):
        if job.rank:
            return ending.deliver(job.follow(ending))
        parts = _watch(job, job.store, process_tree, ending, settings)
        return ending.deliver(job.lead(_judged([*parts, *job.process_reports()], ranks, settings)))


def _judged(parts: Sequence[Report], ranks: int, settings: Settings) -> Report:
    started = [part for part in parts if part.jobs]
    most = max([ranks, *(part.ranks for part in started)])
    return settings.judge(merge(parts, most, 1 + sum(part.jobs for part in started)))


def _watch(
    job: Job, store: Store, process_tree: ProcessTree, ending: Ending, settings: Settings
) -> list[Report]:
    inbox = Inbox(store, job.count)
    watcher = Watcher(inbox, settings)
    reason = supervise(
        process_tree,
        watcher,
        is_over=_JobEnd(job, watcher, process_tree, settings).has_come,
        stop_reason=lambda: ending.reason() or _told(store),
    )
    exits = job.exits()
    if reason:
        where = [*_location(job, inbox), *process_tree.location()]
        watcher.conclude(cut_short=True)
        process_tree.stop()
        job.stop()
        return watcher.parts(inbox.reports(), [reason, *where])
    if len(exits) < job.count:
        process_tree.stop()
    job.stop()
    watcher.conclude()
    for end in exits:
        watcher.matcher.add(end.rank, Ended(f"exit code {end.code}" if end.code else ""))
    fatal, reports = watcher.conclude(), inbox.reports()
    if fatal is not None and not settings.excuses(fatal):
        # If ranks crashed after that fault, it is only a consequence.
        return watcher.parts(reports)
    if not any(end.code for end in exits):
        hung = len(exits) < job.count and watcher.all_ended
        notes = ("the program hung after its last line, and was stopped",) * hung
        return [*watcher.parts(reports), Report(0, notes=notes)]
    failure = first_to_fail(exits)
    if failure.raised is not None and failure.raised.bad_input:
        if failure.raised.class_name == StartsItsRanksError.__name__:
            raise StartsItsRanksError(failure.raised.summary)
        raise InputError(failure.raised.summary)
    parts = watcher.parts(reports, [failure.describe().splitlines()[0]])
    explained = any(f.rule == "crosses-capture" for part in parts for f in part.findings)
    if failure.raised is None or explained:
        return parts
    return [*parts, Report(0, notes=(_programs_part(failure.raised.traceback),))]


def _location(job: Job, inbox: Inbox) -> list[str]:
    inbox.ask_where()

    def running() -> set[int]:
        return set(range(job.count)) - {end.rank for end in job.exits()}

    within(ANSWER_SECONDS, lambda: running() <= inbox.where().keys())
    where = dict.fromkeys(range(job.count), "no longer running")
    return positions(where | dict.fromkeys(running(), NO_ANSWER) | inbox.where())


def _told(store: Store) -> str:
    """Returns the reason why another worker of torchrun has to stop, if one has."""
    return store.get(CUT_SHORT).decode() if store.check([CUT_SHORT]) else ""


def _programs_part(traceback: str) -> str:
    """Returns the traceback without our frames, except one that raised the error."""
    innermost = traceback.rfind('  File "')
    return (_OUR_FRAME.sub("", traceback[:innermost]) + traceback[innermost:]).rstrip()


class _JobEnd:
    """Decides when there is nothing more to wait for."""

    def __init__(
        self, job: Job, watcher: Watcher, process_tree: ProcessTree, settings: Settings
    ) -> None:
        self._job, self._watcher, self._process_tree = job, watcher, process_tree
        self._after_failure = Countdown(settings.waits.after_failure)
        self._shutdown = Countdown(_SHUTDOWN_SECONDS)

    def has_come(self) -> bool:
        exits, failure = self._job.exits(), self._after_failure
        if any(end.code for end in exits):
            failure.start()
        elif self._watcher.all_ended:
            self._shutdown.start()
        all_exited = len(exits) == self._job.count
        if all_exited and (failure.has_started or self._process_tree.has_settled()):
            return True
        if failure.is_over and not cause_is_pending(exits, failure.started_at):
            return True
        return self._shutdown.is_over
