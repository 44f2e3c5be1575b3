"""Joins the ranks that are in a checking() block, through the store of their default group.

The group may be made, or destroyed, inside the block. A thread of rank 0 is the watcher.
"""

import _thread
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Self

import torch.distributed as dist

from graphfence.checker.analysis.calls import Record
from graphfence.checker.analysis.outcome import Report
from graphfence.checker.analysis.phrases import name_ranks
from graphfence.checker.report.merge import merge
from graphfence.checker.runs.channel import CODEC, Found, Inbox, Outbox
from graphfence.checker.runs.settings import Settings
from graphfence.checker.runs.supervisor import supervise
from graphfence.checker.runs.waiting import POLL_SECONDS, Countdown, pauses, within
from graphfence.checker.runs.watcher import Watcher
from graphfence.checker.tracing.taps import OWN_THREADS
from graphfence.compat.groups import default_store

# The time between polls while the program runs, since each poll takes time from it.
_BUSY_SECONDS = 0.15
SILENCE_SECONDS = 30.0


class Block:
    """One rank's link to the others. `abandon(report, is_first_rank)` precedes a forced exit."""

    def __init__(self, abandon: Callable[[Report, bool], None], settings: Settings) -> None:
        self._abandon, self._settings = abandon, settings
        self._lock = _thread.RLock()
        self._store: dist.Store | None = None
        self._outbox: Outbox | None = None
        self._rank, self._ranks = 0, 1
        self._own = Report(1)
        self._verdict: Report | None = None
        self._lost = ""
        self._leaving, self._closed = threading.Event(), False
        self._judged = threading.Event()
        self._thread = threading.Thread(target=self._serve, name=OWN_THREADS, daemon=True)

    def __enter__(self) -> Self:
        self._connect()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._leaving.set()
        self._thread.join()

    def publish(self, record: Record | Found) -> None:
        if outbox := self._connect():
            self._guarded(outbox.publish, record)

    def share(self, report: Report) -> None:
        self._own = report
        if outbox := self._connect():
            self._guarded(outbox.share, report)

    def verdict(self) -> Report:
        """Returns the report of all ranks. It waits for as long as their heartbeats go on."""
        self._leaving.set()
        if self._store is not None:
            self._guarded(self._await_verdict, self._store)
        if self._verdict is not None:
            return self._verdict
        lost = (self._lost,) if self._lost else ()
        own = replace(self._own, incomplete=self._own.incomplete + lost)
        return self._settings.judge(merge([own], self._ranks))

    def _connect(self) -> Outbox | None:
        with self._lock:
            if self._store is None and dist.is_initialized() and dist.get_backend() != "fake":
                self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
                # The original is kept because on rank 0 it may be the server. A client of our own
                # is not held up by the program's blocking calls on the other.
                self._original = default_store()
                store = self._original.clone()
                number = store.add(f"graphfence/blocks/{self._rank}", 1)
                self._store = dist.PrefixStore(f"graphfence/block/{number}", store)
                self._outbox = Outbox(self._store, self._rank)
        return None if self._lost else self._outbox

    def _guarded(self, call: Callable[..., None], *args: object) -> None:
        try:
            call(*args)
        except dist.DistError as error:
            self._lost = f"the other ranks could not be reached: {str(error).splitlines()[0]}"

    def _await_verdict(self, store: dist.Store) -> None:
        beats: dict[int, tuple[int, float]] = {}
        while not (self._lost or self._judged.wait(_BUSY_SECONDS)):
            now = time.monotonic()
            for rank in range(self._ranks):
                beat = store.add(f"beat/{rank}", 0)
                if rank not in beats or beats[rank][0] != beat:
                    beats[rank] = beat, now
            if silent := [rank for rank, (_, at) in beats.items() if now - at > SILENCE_SECONDS]:
                self._lost = f"no word from {name_ranks(silent)}: every rank must enter the block"

    def _serve(self) -> None:
        while not self._closed and self._store is None:
            # The group may be half made, or half destroyed, by the program's thread.
            with suppress(ValueError, KeyError):
                self._connect()
            time.sleep(POLL_SECONDS)
        if self._store is not None:
            self._guarded(self._reach_verdict, self._store)

    def _reach_verdict(self, store: dist.Store) -> None:
        inbox, grace = Inbox(store, self._ranks), self._settings.waits.after_failure
        watcher = Watcher(inbox, self._settings) if self._rank == 0 else None
        after_failure, coming = Countdown(grace), pauses()

        def is_over() -> bool:
            store.add(f"beat/{self._rank}", 1)
            if watcher is None:
                return store.check(["verdict"])
            if any(ended.error for ended in watcher.matcher.ended.values()):
                after_failure.start()
            return watcher.all_ended or after_failure.is_over

        def pause() -> None:
            if self._leaving.wait(_BUSY_SECONDS):
                time.sleep(next(coming))

        def stop_reason() -> str:
            return "the block was left" if self._closed else ""

        polled = [] if watcher is None else [watcher]
        if supervise(*polled, is_over=is_over, stop_reason=stop_reason, pause=pause):
            return
        if watcher is not None:
            store.set("verdict", CODEC.dumps(_conclusion(watcher, inbox)))
        stop, report = CODEC.loads(store.get("verdict"))
        store.add("read", 1)
        # Rank 0 may be the store's server, and must not leave before all ranks have the verdict.
        if watcher is not None and within(grace, lambda: store.add("read", 0) == self._ranks):
            inbox.clear()
            store.delete_key("verdict")
        self._verdict = report = self._settings.judge(report)
        self._judged.set()
        if stop and not self._leaving.wait(grace):
            self._abandon(report, self._rank == 0)
            # The launcher stops all ranks when one exits, so rank 0 gets time to print.
            time.sleep(0.3)
            os._exit(report.exit_code)


def _conclusion(watcher: Watcher, inbox: Inbox) -> tuple[bool, Report]:
    fatal = watcher.conclude()
    stop = fatal is not None and not fatal.silenced
    errors = [
        f"rank {r} raised {end.error}" for r, end in watcher.matcher.ended.items() if end.error
    ]
    return stop, merge(watcher.parts(inbox.reports(), [] if stop else errors[:1]), inbox.ranks)
