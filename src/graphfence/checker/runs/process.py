"""The checker in one process of a run, from the import of torch to its exit, and in its forks."""

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from graphfence.checker.analysis.calls import Call, Record
from graphfence.checker.analysis.findings import UNKNOWN
from graphfence.checker.analysis.outcome import Report
from graphfence.checker.analysis.phrases import place
from graphfence.checker.runs import daemons
from graphfence.checker.runs.boot.graphfence_startup import announce
from graphfence.checker.runs.channel import Found, Joined, Outbox, Testing
from graphfence.checker.runs.folder import Folder
from graphfence.checker.runs.observer import Observer
from graphfence.checker.runs.settings import SETTINGS, Settings
from graphfence.checker.runs.which_test import LoggedTests
from graphfence.checker.tracing import places
from graphfence.checker.tracing.patching import Patches
from graphfence.compat import groups
from graphfence.distributed.launch.exiting import before_exit
from graphfence.distributed.launch.own_launch import serve_own_ports

# One process plays all the ranks of these.
_SIMULATED = ("fake", "threaded")
_THREADS_SHOWN = 4


class Process:
    """The checker's agent in one process.

    `folder` is shared by the whole check. `own` is this process's folder in it, or None for a rank
    that the command started itself, whose `outbox` is the job's store. A fork is usually a data
    loader's worker, so it is checked only once it joins a job.
    """

    def __init__(self, folder: str, outbox: Outbox, settings: Settings, own: Folder | None) -> None:
        self.error = ""
        self._folder, self._outbox, self._settings = folder, outbox, settings
        self._own, self._has_job = own, False
        self._is_forked = False
        self._tests, self._test = LoggedTests(), ""
        patches = Patches(on_missing=sys.exit)
        patches.around(*groups.MAKE_GROUP, self._make_group)
        daemons.ask_before_terminating(patches, folder, seconds=settings.waits.linger)
        self._observe()
        os.register_at_fork(after_in_child=self._forked)

    def end(self) -> None:
        if not self._is_forked:
            if self._has_job:
                self._observer.window.close()
            self._observer.end(self.error)
        elif torch.cuda.is_initialized() and not self._had_cuda:
            reason = "a forked process used CUDA and no process group: start it with spawn"
            self._outbox.share(Report(0, incomplete=(reason,)))

    def publish(self, record: Record | Found) -> None:
        if self._is_forked:
            return
        if isinstance(record, Call):
            self._tell_test(record.at)
        self._outbox.publish(record)

    def share(self, report: Report) -> None:
        if not self._is_forked:
            self._outbox.share(report)

    def _observe(self) -> None:
        rank = int(os.environ["RANK"]) if self._own is None else 0
        self._observer = Observer(rank, self, self._settings, on_tick=self._answer)
        self._observer.tracer.detector.ledger.test_at = self._tests.at

    def _answer(self) -> None:
        if self._outbox.is_asked_where():
            self._outbox.tell_where(_where())
        if self._own is not None and self._has_job:
            daemons.end_if_asked(self._own, self.end)

    def _tell_test(self, moment: float) -> None:
        if (test := self._tests.at(moment)) != self._test:
            self._test = test
            self._outbox.publish(Testing(moment, test))

    def _forked(self) -> None:
        self._own = Folder(announce(self._folder, "forked"))
        self._outbox = Outbox(self._own, 0)
        self._is_forked, self._has_job = True, False
        self._had_cuda = torch.cuda.is_initialized()
        self.error = self._test = ""

    def _make_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        size, rank, members, backend, store = args[:5]
        self._has_job = True
        if members or self._own is None:
            return original(*args, **kwargs)
        if self._is_forked:
            self._observer.close()
            self._is_forked = False
            self._observe()
            # Once more, through the new taps.
            return getattr(*groups.MAKE_GROUP)(*args, **kwargs)
        self.error = self._test = ""
        daemons.offer_to_end(self._own)
        self._outbox.publish(Joined(self._job(size, rank, str(backend), store), rank, size))
        self._tell_test(time.time())
        return original(*args, **kwargs)

    def _job(self, size: int, rank: int, backend: str, store: dist.Store) -> str:
        """Returns a name that the ranks of a default group agree on, even in a reused store."""
        tracer = self._observer.tracer
        if backend in _SIMULATED:
            tracer.unseen(f"whether the ranks agree on the {backend} back end")
            return ""
        prefix = f"graphfence/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{size}"
        try:
            turn = store.add(f"{prefix}/joined/{rank}", 1)
            return store.compare_set(f"{prefix}/job/{turn}", "", os.urandom(8).hex()).decode()
        except RuntimeError:
            tracer.incomplete(f"the ranks of a {backend} job have no store to find each other by")
            return ""


def _where() -> str:
    """Says at which line the main thread is, and each other thread that the process waits for."""
    clauses = []
    for thread in [thread for thread in threading.enumerate() if not thread.daemon]:
        location = places.locate(places.frame_of(thread.ident or 0))
        if location is not UNKNOWN:
            who = "" if thread is threading.main_thread() else f"with thread {thread.name} "
            inside = f" (in {place(location.origin)})" if location.within else ""
            clauses.append(f"{who}at {place(location)}  {location.source}{inside}")
    return "; ".join(clauses[:_THREADS_SHOWN]) or "inside Python or PyTorch"


def follow(folder: str, own: str) -> None:
    """Starts the checker in a process that something other than the command has started."""
    if not os.path.isdir(own):
        return
    settings, port = SETTINGS.loads(Folder(folder).get("settings"))
    if port and os.environ.get("TORCHELASTIC_RUN_ID") == "graphfence":
        serve_own_ports(port)
    process, leave = Process(folder, Outbox(Folder(own), 0), settings, Folder(own)), sys.exit

    def end(error: str) -> None:
        # pytest leaves a failed test's exception there too, which did not reach the top.
        last = getattr(sys, "last_traceback", None)
        if last is not None and last.tb_frame.f_back is None:
            error = type(sys.last_value).__name__
        process.error = process.error or error
        process.end()

    def note_exit(code: Any = None, /) -> NoReturn:
        # multiprocessing ends a child that raised in this way. A library's exit may be caught.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller == "__main__" or "multiprocessing" in caller:
            process.error = f"exit code {code}" if code else ""
        leave(code)

    sys.exit = note_exit
    before_exit(end)
