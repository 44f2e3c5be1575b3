"""Sends a rank's heartbeats, watches those of the job, and ends waits that could last for ever.

`Heartbeat` talks to the store and `Watchdog` keeps the time. Each has a thread of its own, because
a call to the store blocks when the process that serves the store is the one that froze.
"""

import json
import os
import resource
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil
import torch.distributed as dist

from graphfence.distributed.launch.interrupts import force_exit
from graphfence.distributed.launch.liveness import STARTING, Liveness, Status
from graphfence.distributed.launch.timeouts import Timeouts
from graphfence.errors import RankError

# How many ticks a wait has to notice a failure and raise it, before the process is ended.
_GRACE_TICKS = 3
_JOIN_SECONDS = 1


def _tick_seconds(timeouts: Timeouts) -> float:
    return min(1.0, timeouts.heartbeat / 10, timeouts.step / 10, timeouts.load / 10)


class Heartbeat:
    """Publishes the status of `rank`, and keeps the latest of every rank in `statuses`.

    The process that spawned the ranks has no `rank`, and only reads.
    """

    def __init__(self, store: dist.Store, size: int, rank: int | None) -> None:
        self.rank, self.timeouts = rank, Timeouts.from_environment()
        self.statuses = [STARTING] * size
        # The process id of each rank that runs on this host.
        self.pids: dict[int, int] = {}
        self._count_collectives: Callable[[], int] = lambda: 0
        self._timeout, self._calls = "", 0
        self._stopped = threading.Event()
        # A connection of its own, because a client's calls wait for one another.
        connection = store.clone()  # type: ignore[attr-defined]
        self._thread = threading.Thread(
            target=self._beat, args=(connection,), name="graphfence-heartbeat", daemon=True
        )
        self._thread.start()

    @contextmanager
    def working(self, timeout: str, on_every_rank: bool = True) -> Iterator[None]:
        """Reports that this rank has work, to which the named field of `Timeouts` applies."""
        outer, self._timeout = self._timeout, timeout
        try:
            yield
        finally:
            self._timeout = outer
            # Only calls that every rank makes are counted, so that ranks can be compared.
            self._calls += on_every_rank

    @contextmanager
    def counting(self, collectives: Callable[[], int]) -> Iterator[None]:
        """Reports how many collectives this rank has started, for as long as its group exists."""
        outer, self._count_collectives = self._count_collectives, collectives
        try:
            yield
        finally:
            self._count_collectives = outer

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(_JOIN_SECONDS)

    def _beat(self, store: dist.Store) -> None:
        keys = [f"graphfence/heartbeat/{rank}" for rank in range(len(self.statuses))]
        host, beats = _process_namespace(), 0
        # If the store has gone, the statuses stop changing, and that is what gets reported.
        with suppress(dist.DistError):
            for key in keys:
                # This creates the key if it is missing, so that reading it never waits.
                store.append(key, "")  # type: ignore[attr-defined]
            while not self._stopped.is_set():
                beats += 1
                if self.rank is not None:
                    store.set(keys[self.rank], json.dumps([host, os.getpid(), self._status(beats)]))
                for rank, value in enumerate(store.multi_get(keys)):
                    if value:
                        its_host, pid, status = json.loads(value)
                        self.statuses[rank] = Status(*status)
                        if its_host == host:
                            self.pids[rank] = pid
                self._stopped.wait(_tick_seconds(self.timeouts))

    def _status(self, beats: int) -> Status:
        usage, timeout = resource.getrusage(resource.RUSAGE_SELF), self._timeout
        return Status(
            beats=beats,
            timeout=timeout,
            calls=self._calls,
            collectives=self._count_collectives(),
            disk_reads=usage.ru_inblock + usage.ru_majflt if timeout == "load" else 0,
        )


class Watchdog:
    """Keeps `failure` up to date with what is wrong with the job.

    The process that spawned the ranks gives their `pids`, and an `on_failure` that kills them.
    """

    def __init__(
        self,
        heartbeat: Heartbeat,
        pids: Sequence[int] = (),
        on_failure: Callable[[RankError], None] = lambda error: None,
    ) -> None:
        self.failure: str | None = None
        self._heartbeat, self._on_failure = heartbeat, on_failure
        self._pids = dict(enumerate(pids))
        self._cpu_seconds: dict[int, float] = {}
        self._waits = 0
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="graphfence-watchdog", daemon=True).start()

    def check(self) -> None:
        if (failure := self.failure) is not None:
            raise RankError(failure)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks code that depends on other ranks. If they fail and it stays blocked, we exit.

        No exception can reach a thread that is blocked in a collective of Gloo or NCCL.
        """
        self._waits += 1
        try:
            yield
        except RuntimeError:
            # A closed connection may only mean that another rank gave up first.
            self.check()
            raise
        finally:
            self._waits -= 1

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        heartbeat = self._heartbeat
        size, tick = len(heartbeat.statuses), _tick_seconds(heartbeat.timeouts)
        liveness, blocked_ticks = Liveness(size, heartbeat.timeouts), 0
        # Time is counted in ticks, so a job that is suspended as a whole can be resumed.
        while not self._stopped.wait(tick):
            running = [self._has_run(rank) for rank in range(size)]
            self.failure = failure = liveness.observe(list(heartbeat.statuses), running, tick)
            blocked_ticks = blocked_ticks + 1 if failure and self._waits else 0
            if failure is not None:
                self._on_failure(RankError(failure))
                if blocked_ticks > _GRACE_TICKS:
                    force_exit(RankError.exit_code, failure)

    def _has_run(self, rank: int) -> bool | None:
        """Whether the rank has used a CPU since the last tick, or is waiting for a disk."""
        if (pid := self._pids.get(rank) or self._heartbeat.pids.get(rank)) is None:
            return None
        try:
            process = psutil.Process(pid)
            seconds, state = sum(process.cpu_times()[:2]), process.status()
        except psutil.Error:
            return False
        before, self._cpu_seconds[rank] = self._cpu_seconds.get(rank), seconds
        return seconds != before or state in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


def _process_namespace() -> str:
    """Ranks for which this is equal mean the same process by a process id."""
    return f"{socket.gethostname()} {os.path.basename(os.path.realpath('/proc/self/ns/pid'))}"
