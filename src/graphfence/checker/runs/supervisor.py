"""The loop that looks after a check while the program runs, whichever way it was started."""

import time
from collections.abc import Callable
from typing import Protocol

_POLL_SECONDS = 0.05


class Polled(Protocol):
    """A watcher of one job, or a tree of processes."""

    def poll(self) -> bool | None:
        """Reads what is new. Returns true if the ranks have a fault and must be stopped."""


def _sleep() -> None:
    time.sleep(_POLL_SECONDS)


def supervise(
    *polled: Polled,
    is_over: Callable[[], bool],
    stop_reason: Callable[[], str] = str,
    pause: Callable[[], object] = _sleep,
) -> str:
    """Polls until the program `is_over`, or its ranks have a mismatch or a deadlock.

    Returns an empty string then. If `stop_reason` gives one first, such as a signal or the
    timeout, it returns that reason, and the caller stops the program.
    """
    while not (reason := stop_reason()):
        if any(each.poll() for each in polled) or is_over():
            break
        pause()
    return reason
