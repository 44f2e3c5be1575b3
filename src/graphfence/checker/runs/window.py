"""`--steps`: the stretch of a training run in which a rank's accesses are checked."""

import math
import time

from graphfence.checker.tracing.tracer import Tracer


class Window:
    """Step n begins when an optimizer has finished n steps, so the first is step 0."""

    def __init__(self, tracer: Tracer, first: int, stop: int | None) -> None:
        self._tracer, self._first, self._stop = tracer, first, stop or math.inf
        self._opened = math.inf if first else -math.inf
        self._closed = math.inf
        self._steps = 0
        if first or stop:
            tracer.unseen(f"the accesses outside optimizer steps {first}:{stop or ''}")
            tracer.detector.ledger.is_checked_at = lambda at: self._opened <= at <= self._closed
            tracer.after_step.append(lambda _, count: self._stepped(count))
            tracer.idle = first > 0

    def close(self) -> None:
        if self._steps < self._first:
            self._tracer.incomplete(
                f"--steps begins at step {self._first}, and a rank took only {self._steps} "
                "steps of a torch.optim optimizer"
            )

    def _stepped(self, count: int) -> None:
        """Of several optimizers, the one that has stepped most often counts."""
        if count <= self._steps:
            return
        self._steps = count
        if count == self._first:
            self._opened, self._tracer.idle = time.time(), False
        elif count == self._stop:
            with self._tracer.caught_up():
                self._closed, self._tracer.idle = time.time(), True
