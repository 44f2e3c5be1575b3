"""Starts local ranks as fresh interpreters, names the one that fails first, and stops them.

The processes are elastic's and see torchrun's environment. Elastic's agent is not used: it blames
the rank that saw a connection close, takes over the caller's signals and is slow to obey Ctrl-C.
"""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from torch.distributed import TCPStore
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

from graphfence.distributed.launch.rank import PARENT_VARIABLE, Raised, raised_by
from graphfence.errors import GraphfenceError, InputError, RankError

MAX_LOCAL_RANKS = 64
# The environment of ranks that run only our code. When one rank dies, NCCL would otherwise log
# pages of stack traces on every other rank.
QUIET = {"TORCH_CPP_LOG_LEVEL": "FATAL"}
_LOOPBACK = "127.0.0.1"
# A dying rank closes its sockets before it can be reaped, so its peers may be seen to fail first.
_REAP_SECONDS = 0.3
# How long that can take: exit handlers, the interpreter's teardown and perhaps a core dump.
_DYING_SECONDS = 5.0
# A C++ compiler deletes its half-written output on SIGTERM. SIGKILL would corrupt the cache.
_CLEAN_UP_SECONDS = 0.2
_KILLED_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Exit:
    """How one rank ended."""

    rank: int
    code: int
    at: float
    raised: Raised | None

    def describe(self) -> str:
        if self.raised is not None:
            return f"rank {self.rank} failed first: {self.raised.summary}"
        if self.code < 0:
            name = signal.Signals(-self.code).name
            hint = ", as when memory runs out" if name == "SIGKILL" else ""
            return f"rank {self.rank} failed first: it was killed by {name}{hint}"
        return f"rank {self.rank} failed first: it exited early with code {self.code}"

    def error(self) -> GraphfenceError:
        if self.raised is None:
            return RankError(self.describe())
        if self.raised.bad_input:
            return InputError(self.raised.summary)
        return RankError(f"{self.describe()}\n\n{self.raised.traceback.rstrip()}")


class Ranks:
    """`count` running copies of `python ARGUMENTS`, each of which enters `supervised()`.

    They inherit our environment. `env` overrides it, and `defaults` fills in what it lacks.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        count: int,
        env: Mapping[str, str] | None = None,
        defaults: Mapping[str, str] | None = None,
    ) -> None:
        if not 1 <= count <= MAX_LOCAL_RANKS:
            raise InputError(
                f"{count} ranks, but one host runs 1 to {MAX_LOCAL_RANKS}: use torchrun for more"
            )
        self.count = count
        with socket.create_server((_LOOPBACK, 0)) as listener:
            port = listener.getsockname()[1]
            self.store = TCPStore(
                _LOOPBACK,
                port,
                is_master=True,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )
        self._ended: dict[int, tuple[int, float]] = {}
        self._handlers: list[SubprocessHandler] = []
        self._waiters: list[threading.Thread] = []
        shared = {**_job_environment(count, port, defaults or {}), **(env or {})}
        try:
            for rank in range(count):
                self._start(rank, tuple(arguments), shared)
        except BaseException:
            self.stop()
            raise

    def _start(self, rank: int, arguments: tuple[str, ...], shared: Mapping[str, str]) -> None:
        env = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank), "ROLE_RANK": str(rank)}
        started: Future[SubprocessHandler] = Future()

        # The parent-death signal follows the thread that forked, so that thread outlives the rank.
        def start_and_wait() -> None:
            try:
                handler = SubprocessHandler(sys.executable, arguments, env, None, None, rank, None)
            except OSError as error:
                started.set_exception(error)
                return
            started.set_result(handler)
            self._ended[rank] = (handler.proc.wait(), time.time())

        waiter = threading.Thread(
            target=start_and_wait, name=f"graphfence-rank-{rank}", daemon=True
        )
        waiter.start()
        self._handlers.append(started.result())
        self._waiters.append(waiter)

    @property
    def pids(self) -> list[int]:
        return [handler.proc.pid for handler in self._handlers]

    def exits(self) -> list[Exit]:
        """The ranks that have ended so far."""
        ended = dict(self._ended)
        return [
            Exit(rank, code, at, raised_by(rank, self.store)) for rank, (code, at) in ended.items()
        ]

    def finished(self) -> bool:
        return len(self._ended) == self.count

    def first_failure(self) -> Exit | None:
        """The rank that caused the job to fail, or None while no rank has failed."""
        if not any(code for code, _ in list(self._ended.values())):
            return None
        seen = time.monotonic()
        time.sleep(_REAP_SECONDS)
        while not self.finished() and cause_is_pending(self.exits(), seen):
            time.sleep(0.05)
        return first_to_fail(self.exits())

    def wait(self) -> None:
        """Returns when all ranks have succeeded, or raises the first failure."""
        while True:
            finished = self.finished()
            if failure := self.first_failure():
                raise failure.error()
            if finished:
                return
            time.sleep(0.05)

    def stop(self, grace: float = 0.0) -> None:
        """Kills the ranks that have not ended within `grace` seconds, and what they started."""
        deadline = time.monotonic() + grace
        try:
            for waiter in self._waiters:
                waiter.join(max(0.0, deadline - time.monotonic()))
            if len(self._ended) < len(self._handlers):
                self._signal(signal.SIGTERM)
                time.sleep(_CLEAN_UP_SECONDS)
        finally:
            self._signal(signal.SIGKILL)
            self._handlers.clear()
        # Even SIGKILL does not end a process that is blocked in a driver.
        deadline = time.monotonic() + _KILLED_SECONDS
        for waiter in self._waiters:
            waiter.join(max(0.0, deadline - time.monotonic()))

    def _signal(self, number: signal.Signals) -> None:
        for handler in self._handlers:
            with suppress(ProcessLookupError):
                handler.close(number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def first_to_fail(exits: Sequence[Exit]) -> Exit:
    """Finds the root cause. Ranks that only report a closed connection failed as a result."""
    causes = [end for end in exits if end.code and not _lost_a_peer(end)]
    left_early = [end for end in exits if end.code == 0]
    return min(
        causes or left_early or exits, key=lambda end: end.raised.at if end.raised else end.at
    )


def cause_is_pending(exits: Sequence[Exit], seen: float) -> bool:
    """Whether to wait for a dying rank, because every exit so far only reports a lost peer.

    `seen` is the monotonic time at which the first exit was noticed.
    """
    return all(map(_lost_a_peer, exits)) and time.monotonic() < seen + _DYING_SECONDS


def _lost_a_peer(end: Exit) -> bool:
    symptoms = ("closed by peer", "reset by peer", "broken pipe", "remote process exit")
    return end.raised is not None and any(words in end.raised.summary.lower() for words in symptoms)


def _job_environment(count: int, port: int, given: Mapping[str, str]) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, **given}
    defaults["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // count))
    return {
        **{name: os.environ.get(name, value) for name, value in defaults.items()},
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "GROUP_RANK": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_RUN_ID": "graphfence",
        PARENT_VARIABLE: str(os.getpid()),
    }
