"""Tells a frozen or stuck rank from a slow one, given what the ranks report about themselves.

A frozen rank shows no sign of life. A stuck rank is alive, but the job makes no progress. A rank
that is merely slow still starts collectives or reads its weights, and may take as long as it needs.
"""

from collections.abc import Sequence
from typing import NamedTuple

from graphfence.distributed.launch.timeouts import Timeouts, variable


class Status(NamedTuple):
    """What a rank reports in a heartbeat."""

    beats: int
    # The field of `Timeouts` that applies to the rank's current work, or "" while it has none.
    timeout: str
    # These three measure progress. Disk reads count only while the rank loads or compiles.
    calls: int
    collectives: int
    disk_reads: int


# Stands for a rank before its first heartbeat.
STARTING = Status(beats=0, timeout="load", calls=0, collectives=-1, disk_reads=0)


class Liveness:
    """Judges a job from repeated observations. It reads no clock, so it can be tested exactly."""

    def __init__(self, size: int, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self._last = [STARTING] * size
        # Seconds since each rank's last heartbeat, and since its last sign of life of any kind.
        self._since_beat, self._since_life = [0.0] * size, [0.0] * size
        self._since_progress = 0.0

    def observe(
        self, statuses: Sequence[Status], running: Sequence[bool | None], elapsed: float
    ) -> str | None:
        """Returns what is wrong with the job, if anything is.

        `running` says whether the operating system has seen each rank's process run in the
        `elapsed` seconds since the last observation, and is None for a process that we cannot see.
        It keeps a rank alive whose heartbeat thread is waiting for the GIL.
        """
        for rank, (status, last) in enumerate(zip(statuses, self._last, strict=True)):
            has_beaten = status.beats != last.beats
            # A rank that has yet to join cannot be expected to send heartbeats.
            is_alive = has_beaten or running[rank] or (running[rank] is None and status == STARTING)
            self._since_beat[rank] = 0 if has_beaten else self._since_beat[rank] + elapsed
            self._since_life[rank] = 0 if is_alive else self._since_life[rank] + elapsed
        # An old status may say that a rank is idle when it has since got stuck, holding the GIL.
        work = [
            status.timeout or ("load" if silence > self._timeouts.heartbeat else "")
            for status, silence in zip(statuses, self._since_beat, strict=True)
        ]
        has_progressed = [each[1:] for each in statuses] != [each[1:] for each in self._last]
        is_stalled = any(work) and not has_progressed
        self._since_progress = self._since_progress + elapsed if is_stalled else 0
        self._last = list(statuses)
        return self._frozen() or self._stuck(work)

    def _frozen(self) -> str | None:
        limit = self._timeouts.heartbeat
        ranks = [rank for rank, seconds in enumerate(self._since_life) if seconds > limit]
        if not ranks:
            return None
        return (
            f"{_named(ranks)} stopped responding: no heartbeat for {limit:g} s, as when a process "
            f"is suspended or its host is unreachable. {variable('heartbeat')} sets this limit"
        )

    def _stuck(self, work: Sequence[str]) -> str | None:
        # The other ranks have finished, or wait in a collective that these have not reached.
        reached = [(each.calls, each.collectives) for each in self._last]
        ranks = [rank for rank, point in enumerate(reached) if point == min(reached)]
        if "load" in work:
            timeout, during = "load", "while loading or compiling"
        elif any(work[rank] for rank in ranks):
            timeout, during = "step", "in a step"
        else:
            # Under torchrun, a program may take its time between two pieces of a stream.
            timeout, during = "load", "between steps"
        if self._since_progress <= (limit := getattr(self._timeouts, timeout)):
            return None
        return (
            f"{_named(ranks)} got stuck {during}: no progress for {limit:g} s. "
            f"{variable(timeout)} sets this limit"
        )


def _named(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"
