"""Waiting, with a limit, for something that another process does."""

import time
from collections.abc import Callable

POLL_SECONDS = 0.02


def within(seconds: float, condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return met
