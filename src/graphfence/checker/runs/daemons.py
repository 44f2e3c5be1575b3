"""Lets a daemon process that has a job finish its report before its parent terminates it.

multiprocessing terminates daemon processes when their parent exits. That is the normal end of a
helper such as the one of `async_save`, so it must not count as a rank that was killed.
"""

import multiprocessing.connection
import multiprocessing.queues
import threading
from collections.abc import Callable
from multiprocessing.popen_fork import Popen
from pathlib import Path

from graphfence.checker.runs.folder import Folder
from graphfence.checker.runs.waiting import within
from graphfence.checker.tracing import places
from graphfence.checker.tracing.patching import Patches

# Keys in the daemon's folder: it can be asked to end, its parent asks, and it has ended.
_DAEMON, _ASKED, _ENDED = "daemon", "asked to end", "has ended"
_RECEIVING = {
    multiprocessing.connection.__file__: ("recv", "recv_bytes", "poll", "wait"),
    multiprocessing.queues.__file__: ("get",),
}


def ask_before_terminating(patches: Patches, folder: str, seconds: float) -> None:
    """The parent's side. It waits up to `seconds` for a daemon to become idle and report."""

    def ask(own: Folder, child: Popen) -> None:
        if own.check([_DAEMON]):
            own.append(_ASKED, "")
            within(seconds, lambda: own.check([_ENDED]) or child.poll() is not None)

    def terminate(original: Callable[[Popen], None], child: Popen) -> None:
        for path in Path(folder, "processes").glob(f"{child.pid}-*"):
            ask(Folder(str(path)), child)
        original(child)

    patches.around(Popen, "terminate", terminate)


def offer_to_end(own: Folder) -> None:
    if multiprocessing.current_process().daemon:
        own.append(_DAEMON, "")


def end_if_asked(own: Folder, end: Callable[[], None]) -> None:
    """The daemon's side. If it is terminated in the middle of its work, it counts as killed."""
    if own.check([_ASKED]) and _is_waiting_for_work():
        end()
        own.append(_ENDED, "")


def _is_waiting_for_work() -> bool:
    frame = places.frame_of(threading.main_thread().ident or 0)
    while frame is not None:
        if frame.f_code.co_name in _RECEIVING.get(frame.f_code.co_filename, ()):
            return True
        frame = frame.f_back
    return False
