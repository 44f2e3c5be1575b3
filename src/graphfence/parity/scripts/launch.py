"""Runs a script once, as a `RunPlan` says, and reads what its ranks recorded."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

from graphfence.distributed.launch.own_launch import STARTS_ITS_RANKS
from graphfence.distributed.launch.ranks import Exit, Ranks
from graphfence.errors import InputError, RankError
from graphfence.parity.scripts import rank as script_rank
from graphfence.parity.scripts.plan import PLANS, RunPlan
from graphfence.parity.scripts.records import RankRecording, read_rank, summary_file
from graphfence.parity.scripts.report import title_of

log = logging.getLogger(__name__)

Recording = Sequence[RankRecording]

_FIRST_RUN_SECONDS = 1800.0
# Later runs get a multiple of the first one's time, and at least these limits.
_SLOWDOWN = 10
_EAGER_SECONDS, _COMPILING_SECONDS = 60.0, 900.0
# For a script that has reached its end to run its exit handlers.
_EXIT_SECONDS = 5.0
_POLL_SECONDS = 0.05
_LOG_BYTES = 2000
_TRACEBACK_LINES = 15


class RunFailed(RankError):
    """A run gave no result. `reason` fits in a cell of the table, and the message explains."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(slots=True)
class Launcher:
    """`folder` is private to this user, and holds each run's files until the comparison ends."""

    program: Sequence[str]
    folder: Path
    timeout: float | None
    _first_run_seconds: float | None = None

    def run(self, plan: RunPlan, purpose: str = "") -> Recording:
        title = title_of(plan.mode, plan.ranks)
        log.info("running %s%s", title, purpose and f", {purpose}")
        folder = Path(mkdtemp(dir=self.folder))
        (folder / "plan").write_text(PLANS.dumps(plan))
        arguments = ["-u", "-m", script_rank.__name__, str(folder), *self.program]
        started = time.monotonic()
        with Ranks(arguments, plan.ranks) as job:
            _wait(job, folder, title, limit=self._time_limit(plan))
            self._first_run_seconds = self._first_run_seconds or time.monotonic() - started
            recording = [read_rank(folder, rank) for rank in range(plan.ranks)]
            if not any(rank.summary.stopped for rank in recording):
                job.stop(grace=_EXIT_SECONDS)
        return recording

    def _time_limit(self, plan: RunPlan) -> float:
        if self.timeout is not None:
            return self.timeout
        if self._first_run_seconds is None:
            return _FIRST_RUN_SECONDS
        least = _EAGER_SECONDS if plan.mode == "eager" else _COMPILING_SECONDS
        return max(least, _SLOWDOWN * self._first_run_seconds)


def _wait(job: Ranks, folder: Path, title: str, limit: float) -> None:
    """Returns when every rank has written its recording."""
    deadline = time.monotonic() + limit
    while True:
        ended, failure = job.finished(), job.first_failure()
        waiting = [rank for rank in range(job.count) if not summary_file(folder, rank).exists()]
        if not waiting:
            return
        # Gloo can abort a rank that has reached its end, while its peers are still writing.
        if failure and (
            failure.rank in waiting or ended or len(job.exits()) > job.count - len(waiting)
        ):
            raise _failed(failure, folder, title)
        if ended:
            raise RunFailed("nothing recorded", f"{title}: the script never imported torch")
        if time.monotonic() > deadline:
            raise RunFailed(
                "timed out",
                f"{title}: rank {waiting[0]} had not finished after {limit:.0f} s. If the script "
                "hangs, `graphfence check` finds where. If it is only slow, raise --timeout",
            )
        time.sleep(_POLL_SECONDS)


def _failed(failure: Exit, folder: Path, title: str) -> RankError | InputError:
    if failure.raised is not None and failure.raised.summary == STARTS_ITS_RANKS:
        return InputError(
            f"{STARTS_ITS_RANKS}, so parity cannot choose their number: give it a script that "
            "torchrun could start"
        )
    if failure.raised is not None:
        details = _without_our_frames(failure.raised.traceback)
    else:
        details = _tail(folder / f"{failure.rank}.log")
    return RunFailed("a rank failed", f"{title}: {failure.describe()}\n{details}".rstrip())


def _without_our_frames(traceback: str) -> str:
    """The traceback from the script's first frame on, without the middle of a long one."""
    _, found, rest = traceback.rpartition('File "<frozen runpy>"')
    lines = rest.splitlines()[1:] if found else traceback.splitlines()
    if len(lines) > 2 * _TRACEBACK_LINES:
        lines[_TRACEBACK_LINES:-_TRACEBACK_LINES] = ["  ..."]
    return "\n".join(lines)


def _tail(file: Path) -> str:
    if not file.exists():
        return ""
    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - _LOG_BYTES))
        return stream.read().decode(errors="replace")
