"""Runs a program on all its ranks with the checker in each, and returns the report."""

import re
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Protocol

from torch.distributed import PrefixStore, Store

from graphfence.checker.analysis.calls import Ended
from graphfence.checker.analysis.outcome import Report
from graphfence.checker.report.merge import merge
from graphfence.checker.runs.channel import Inbox
from graphfence.checker.runs.command import check_command
from graphfence.checker.runs.ending import ANSWER_SECONDS, NO_ANSWER, Ending, positions
from graphfence.checker.runs.polling import within
from graphfence.checker.runs.process_tree import ProcessTree
from graphfence.checker.runs.settings import DEFAULTS, Settings
from graphfence.checker.runs.torchrun import CUT_SHORT, TorchrunJob
from graphfence.checker.runs.watcher import Watcher
from graphfence.distributed.launch.own_launch import STARTS_ITS_RANKS
from graphfence.distributed.launch.rank import is_rank
from graphfence.distributed.launch.ranks import Exit, Ranks, cause_is_pending, first_to_fail
from graphfence.errors import InputError

RUNNER = ("-u", "-m", "graphfence.checker.runs.runner")
_PREFIX = "graphfence/check"
_POLL_SECONDS = 0.05
# After one rank has failed, the others may still reach a finding, or turn out to have failed first.
_AFTER_FAILURE_SECONDS = 1.5
_SHUTDOWN_SECONDS = 15.0
_OUR_FRAME = re.compile(
    r'  File "(<frozen runpy>|.*contextlib\.py'
    r'|.*graphfence/(checker|compat|distributed/launch)/[\w/]+\.py)"'
    r".*\n(    .*\n)*"
)


class Job(Protocol):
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
    try:
        return _on_this_host(program, ranks, env, settings)
    except InputError as error:
        if str(error) != STARTS_ITS_RANKS:
            raise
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
        return ending.deliver(job.lead(_judged([*parts, *job.families()], ranks, settings)))


def _judged(parts: Sequence[Report], ranks: int, settings: Settings) -> Report:
    started = [part for part in parts if part.jobs]
    most = max([ranks, *(part.ranks for part in started)])
    return settings.judge(merge(parts, most, 1 + sum(part.jobs for part in started)))


def _watch(
    job: Job, store: Store, process_tree: ProcessTree, ending: Ending, settings: Settings
) -> list[Report]:
    inbox = Inbox(store, job.count)
    watcher = Watcher(inbox, settings)
    exits = _until_over(job, watcher, process_tree, ending, store)
    if exits is None:
        where = [*_location(job, inbox), *process_tree.location()]
        watcher.conclude(cut_short=True)
        process_tree.stop()
        job.stop()
        return watcher.parts(inbox.reports(), [ending.reason() or _told(store), *where])
    if len(exits) < job.count:
        process_tree.stop()
    job.stop()
    watcher.conclude()
    for end in exits:
        watcher.matcher.add(end.rank, Ended(f"exit code {end.code}" if end.code else ""))
    fatal, reports = watcher.conclude(), inbox.reports()
    if fatal is not None and not settings.excuses(fatal):
        # What the ranks died of then, if they did, is only its echo.
        return watcher.parts(reports)
    if not any(end.code for end in exits):
        hung = len(exits) < job.count and watcher.all_ended
        notes = ("the program hung after its last line, and was stopped",) * hung
        return [*watcher.parts(reports), Report(0, notes=notes)]
    failure = first_to_fail(exits)
    if failure.raised is not None and failure.raised.bad_input:
        raise InputError(failure.raised.summary)
    parts = watcher.parts(reports, [failure.describe().splitlines()[0]])
    explained = any(f.rule == "crosses-capture" for part in parts for f in part.findings)
    if failure.raised is None or explained or failure.raised.summary.startswith("MissingHook"):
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
    """Why another worker of torchrun has to stop, if one has."""
    return store.get(CUT_SHORT).decode() if store.check([CUT_SHORT]) else ""


def _programs_part(traceback: str) -> str:
    """Without our frames, unless the error was raised in one of them."""
    innermost = traceback.rfind('  File "')
    return (_OUR_FRAME.sub("", traceback[:innermost]) + traceback[innermost:]).rstrip()


def _until_over(
    job: Job, watcher: Watcher, process_tree: ProcessTree, ending: Ending, store: Store
) -> list[Exit] | None:
    """None, if the run is cut short."""
    failed = ended = float("inf")
    while not (ending.reason() or _told(store)):
        exits, now = job.exits(), time.monotonic()
        process_tree.poll()
        if watcher.poll() or now > ended + _SHUTDOWN_SECONDS:
            return exits
        if len(exits) == job.count and (now > failed or process_tree.has_settled()):
            return exits
        if now > failed + _AFTER_FAILURE_SECONDS and not cause_is_pending(exits, failed):
            return exits
        if any(end.code for end in exits):
            failed = min(failed, now)
        elif watcher.all_ended:
            ended = min(ended, now)
        time.sleep(_POLL_SECONDS)
    return None
