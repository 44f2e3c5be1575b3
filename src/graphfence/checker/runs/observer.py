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
from graphfence.checker.runs.settings import Settings
from graphfence.checker.runs.window import Window
from graphfence.checker.tracing.taps import OWN_THREADS, tapped
from graphfence.checker.tracing.tensor_names import name_of
from graphfence.checker.tracing.tracer import Tracer

_SAMPLE_SECONDS = 0.25
_SHARE_SECONDS = 0.7
_STUCK_SECONDS = 1.25


class Sink(Protocol):
    def publish(self, record: Record) -> None: ...

    def share(self, report: Report) -> None: ...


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
        self.tracer.replicas = settings.replicas
        ledger = self.tracer.detector.ledger
        ledger.ignored, ledger.name_of = settings.ignored, partial(self.tracer.muted, name_of)
        self.window = Window(self.tracer, *settings.steps)
        self._ended = threading.Event()
        self._undo = ExitStack()
        self._taps = None
        # Started before the taps are in place, so that they take no notice of it.
        self._monitor = threading.Thread(target=self._watch, name=OWN_THREADS, daemon=True)
        self._monitor.start()
        try:
            self._taps = self._undo.enter_context(tapped(self.tracer, settings.steps != (0, None)))
        except BaseException:
            self._ended.set()
            raise

    def end(self, error: str = "", goes_on: bool = False) -> None:
        """Sends the rank's last word. Nothing is observed after this, even if it `goes_on`."""
        if not self.tracer.active or self._taps is None:
            return
        if not error:
            self._taps.finish(goes_on)
        with self.tracer.caught_up():
            self._share()
            self.tracer.active = False
        self._ended.set()
        self._monitor.join()
        self._sink.publish(Ended(error))

    def close(self) -> None:
        self._undo.close()

    def _found(self, finding: Finding) -> None:
        # At once: the fault may take the process down.
        self._share()
        self._on_finding(finding)

    def _share(self) -> None:
        with self.tracer.caught_up():
            self._sink.share(self.tracer.report())

    def _watch(self) -> None:
        shared: object = None
        told = seen = Stuck(())
        since, shared_at = time.monotonic(), -math.inf
        self.tracer.local.lane = OWN_THREADS
        while not self._ended.wait(_SAMPLE_SECONDS):
            if self._taps is None:
                continue
            counts = self.tracer.counts.copy()
            if counts != shared and time.monotonic() - shared_at >= _SHARE_SECONDS:
                shared, shared_at = counts, time.monotonic()
                self._share()
            self._on_tick()
            if (now := Stuck(self._taps.stalls.sample())) != seen:
                seen, since = now, time.monotonic()
            state = seen if time.monotonic() - since >= _STUCK_SECONDS else Stuck(())
            if state != told:
                told = state
                self._sink.publish(state)
