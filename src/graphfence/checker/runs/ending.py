"""Notices a signal or the timeout, which cut a run short and still leave a report."""

import signal
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack

from graphfence.checker.analysis.outcome import Report
from graphfence.checker.analysis.phrases import name_ranks

# For a process to say where it is. One that holds the GIL never will.
ANSWER_SECONDS = 2.0
NO_ANSWER = "busy in native code, or not yet past the import of torch"


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM, with the report of what had been found until then."""

    def __init__(self, report: Report, number: int) -> None:
        self.report, self.number = report, number


class Ending(ExitStack):
    """While this is entered, a signal is only noted, so that it cannot interrupt a record."""

    def __init__(self, timeout: float | None) -> None:
        super().__init__()
        self.number = 0
        self._timeout, self._start = timeout, time.monotonic()
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if (before := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                    signal.signal(number, lambda number, _: setattr(self, "number", number))
                    self.callback(signal.signal, number, before)

    def reason(self) -> str:
        """Returns why the run must stop, or an empty string while it may go on."""
        if self.number:
            return stopped_by(self.number)
        if self._timeout is not None and time.monotonic() - self._start > self._timeout:
            return f"the run was stopped at its timeout of {self._timeout:g} s"
        return ""

    def deliver(self, report: Report) -> Report:
        if self.number:
            raise Interrupted(report, self.number)
        return report


def stopped_by(number: int) -> str:
    return "the run was interrupted" if number == signal.SIGINT else "the run was ended by SIGTERM"


def positions(where: Mapping[int, str], of: str = "") -> list[str]:
    alike = defaultdict(list)
    for rank, words in sorted(where.items()):
        alike[words].append(rank)
    return [
        f"{name_ranks(ranks)}{of} {'were' if len(ranks) > 1 else 'was'} {words}"
        for words, ranks in alike.items()
    ]
