"""Tells which test was running at a given moment, in pytest and in the processes that it starts.

A child keeps the value of pytest's own variable from its start, and may serve many tests. So our
plugin writes a log instead.
"""

import json
import os
import time
from bisect import bisect_right

from graphfence.checker.runs.boot.graphfence_startup import FOLDER_VARIABLE, TESTS_VARIABLE

PYTEST_VARIABLE = "PYTEST_CURRENT_TEST"
_open = open


def start_log() -> None:
    if folder := os.environ.get(FOLDER_VARIABLE):
        os.environ[TESTS_VARIABLE] = os.path.join(folder, f"tests-{os.getpid()}")


def log_test(name: str) -> None:
    if (path := os.environ.get(TESTS_VARIABLE)) and os.path.isdir(os.path.dirname(path)):
        with _open(path, "a", encoding="utf-8") as log:
            log.write(json.dumps([time.time(), name]) + "\n")


class Tests:
    """The tests in their order, each with the moment at which it began."""

    def __init__(self) -> None:
        self._begun: list[tuple[float, str]] = []

    def add(self, moment: float, name: str) -> None:
        self._begun.append((moment, name))

    def at(self, moment: float) -> str:
        index = bisect_right(self._begun, moment, key=lambda test: test[0])
        return self._begun[index - 1][1] if index else ""


class LoggedTests(Tests):
    def __init__(self) -> None:
        super().__init__()
        self._read = 0

    def at(self, moment: float) -> str:
        if (path := os.environ.get(TESTS_VARIABLE)) is None:
            # This pytest does not load our plugin.
            return os.environ.get(PYTEST_VARIABLE, "").rpartition(" (")[0]
        if os.access(path, os.R_OK):
            with _open(path, "rb") as log:
                log.seek(start := self._read)
                lines = log.read().split(b"\n")[:-1]
            self._read = start + sum(len(line) + 1 for line in lines)
            for line in lines:
                self.add(*json.loads(line))
        return super().at(moment)
