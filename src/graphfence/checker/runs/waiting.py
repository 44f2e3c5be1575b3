"""Waiting, with a limit, for something that another process does."""

import math
import time
from collections.abc import Callable, Iterator

POLL_SECONDS = 0.02


def pauses(longest: float = POLL_SECONDS) -> Iterator[float]:
    """Yields the times to sleep between polls. They begin short, as most waits end at once."""
    pause = 0.001
    while True:
        yield pause
        pause = min(longest, 1.5 * pause)


def within(seconds: float, condition: Callable[[], bool]) -> bool:
    """Polls until `condition` holds or the time is up, and returns whether it holds."""
    deadline, coming = time.monotonic() + seconds, pauses()
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(next(coming))
    return met


class Countdown:
    """A grace period that begins at the first call of `start`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.started_at = math.inf

    @property
    def has_started(self) -> bool:
        return self.started_at < math.inf

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self.started_at + self._seconds

    def start(self) -> None:
        self.started_at = min(self.started_at, time.monotonic())
