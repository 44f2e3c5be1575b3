"""A rank's side of a check: the taps, and a thread that tells the watcher how the rank is doing."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Protocol

from graphfence.checker.analysis.calls import Ended, Record, Stuck
from graphfence.checker.analysis.findings import Finding
from graphfence.checker.analysis.outcome import Report
from graphfence.checker.runs.channel import Found
from graphfence.checker.runs.settings import Settings
from graphfence.checker.tracing.taps import OWN_THREADS, tapped
from graphfence.checker.tracing.tensor_names import TensorNames
from graphfence.checker.tracing.tracer import Tracer

_SHARE_SECONDS = 0.7
# A long report is shared less often, so that sharing takes at most this part of the time.
_SHARE_OF_TIME = 0.05


class Sink(Protocol):
    def publish(self, record: Record | Found) -> None: ...

    def share(self, report: Report) -> None: ...


class Window:
    """The steps that `--steps` checks. Step n begins when an optimizer has finished n steps."""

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


class Observer:
    """Taps this process from now until `close`, which must be called on the same thread."""

    def __init__(
        self,
        rank: int,
        sink: Sink,
        settings: Settings,
        on_finding: Callable[[Finding], None] = lambda _: None,
        on_tick: Callable[[], None] = lambda: None,
    ) -> None:
        self._sink, self._on_finding, self._on_tick = sink, on_finding, on_tick
        self.tracer = Tracer(rank, sink.publish, self._found)
        self._waits = settings.waits
        ledger = self.tracer.detector.ledger
        ledger.ignored, ledger.keeps_followers = settings.ignored, settings.uses_baseline
        ledger.name_of = partial(self.tracer.muted, TensorNames().name_of)
        self.window = Window(self.tracer, *settings.steps)
        self._ended = threading.Event()
        self._undo = ExitStack()
        self._taps = None
        # Started before the taps are in place, so that they take no notice of it.
        self._monitor = threading.Thread(target=self._watch, name=OWN_THREADS, daemon=True)
        self._monitor.start()
        try:
            self._taps = self._undo.enter_context(tapped(self.tracer, every_step=settings.replicas))
        except BaseException:
            self._ended.set()
            raise

    def end(self, error: str = "", goes_on: bool = False) -> None:
        """Sends the rank's final report. Nothing is observed after this, even if it `goes_on`."""
        if not self.tracer.active or self._taps is None:
            return
        if not error:
            self._taps.finish(goes_on)
        with self.tracer.caught_up():
            self._share()
            self.tracer.active = False
        self._ended.set()
        if threading.current_thread() is not self._monitor:
            self._monitor.join()
        self._sink.publish(Ended(error))

    def close(self) -> None:
        self._undo.close()

    def _found(self, finding: Finding) -> None:
        self._sink.publish(Found(finding))
        self._on_finding(finding)

    def _share(self) -> None:
        with self.tracer.caught_up():
            self._sink.share(self.tracer.report())

    def _watch(self) -> None:
        shared: object = None
        told = seen = Stuck(())
        since, next_share = time.monotonic(), -math.inf
        self.tracer.local.lane = OWN_THREADS
        while not self._ended.wait(self._waits.sample):
            if self._taps is None:
                continue
            counts = self.tracer.counts.copy()
            if counts != shared and time.monotonic() >= next_share:
                shared, began = counts, time.thread_time()
                self._share()
                pause = max(_SHARE_SECONDS, (time.thread_time() - began) / _SHARE_OF_TIME)
                next_share = time.monotonic() + pause
            self._on_tick()
            if (now := Stuck(self._taps.stalls.sample())) != seen:
                seen, since = now, time.monotonic()
            state = seen if time.monotonic() - since >= self._waits.stuck else Stuck(())
            if state != told:
                told = state
                self._sink.publish(state)
