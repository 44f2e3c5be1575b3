"""Ranks that are worker processes of this one."""

import logging
import secrets
import select
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client, Connection
from typing import Any

from graphfence.distributed.launch.interrupts import interrupts_held
from graphfence.distributed.launch.ranks import QUIET, Ranks
from graphfence.errors import GraphfenceError
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.runtime.options import Options
from graphfence.inference.runtime.runner import Result
from graphfence.inference.runtime.speculator import Draft
from graphfence.inference.scheduling.plan import Plan
from graphfence.inference.workers.wire import KEY_VARIABLE, address_key, receive, send

_POLL_SECONDS = 0.05
_SHUTDOWN_SECONDS = 5


class Spawned:
    """Ctrl-C comes only between messages, so that the ranks stay in step and can go on."""

    def __init__(self, weights: Weights, options: Options, ranks: int, draft: Draft | None) -> None:
        key = secrets.token_hex()
        self._workers: list[Connection] = []
        # The answers that were asked for and not yet read. All but the last were interrupted.
        self._owed = 0
        self._ranks: Ranks | None = Ranks(
            ["-P", "-m", "graphfence.inference.workers.worker"], ranks, {KEY_VARIABLE: key}, QUIET
        )
        with self._watched() as running:
            for rank in range(ranks):
                while not running.store.check([address_key(rank)]):
                    self.check()
                    time.sleep(_POLL_SECONDS)
                address = running.store.get(address_key(rank)).decode()
                self._workers.append(Client(address, "AF_UNIX", authkey=key.encode()))
                send(self._workers[-1], (weights, options, ranks, draft))
            for rank in range(ranks):
                self._owed = 1
                self.windows: tuple[int, ...] = self._hear(rank)

    def grow(self, pages: int, least: int = 0) -> int:
        self._tell("grow", pages, least, answered=True)
        return self._hear()

    def launch(self, plan: Plan) -> None:
        self._tell("launch", plan)

    def collect(self) -> Result:
        self._tell("collect", answered=True)
        return self._hear()

    def forget(self) -> None:
        if self._ranks is not None:
            self._tell("forget")

    def warm_up(self) -> None:
        self._tell("warm_up", answered=True)
        self._hear()

    def check(self) -> None:
        running = self._running()
        if exits := running.exits():
            error = (running.first_failure() or exits[0]).error()
            self._stop(grace=0)
            raise error from None

    def close(self) -> None:
        # Said, because a forked child may keep the connections open.
        for worker in self._workers:
            with suppress(ConnectionError):
                send(worker, None)
        # A rank that still owes an answer may be compiling, or stuck.
        self._stop(0 if self._owed else _SHUTDOWN_SECONDS)

    def _stop(self, grace: float) -> None:
        ranks, self._ranks = self._ranks, None
        while self._workers:
            self._workers.pop().close()
        if ranks is not None:
            ranks.stop(grace)

    def _tell(self, method: str, *arguments: object, answered: bool = False) -> None:
        with interrupts_held(), self._watched():
            for worker in self._workers:
                send(worker, (method, arguments, answered))
            self._owed += answered

    def _hear(self, rank: int = 0) -> Any:
        arriving = select.poll()
        arriving.register(self._workers[rank], select.POLLIN)
        while self._owed:
            while not arriving.poll(_POLL_SECONDS * 1000):
                self.check()
            with interrupts_held(), self._watched():
                message = receive(self._workers[rank])
                self._owed -= not isinstance(message, logging.LogRecord)
            if isinstance(message, logging.LogRecord):
                log = logging.getLogger(message.name)
                if log.isEnabledFor(message.levelno):
                    log.handle(message)
        return message

    def _running(self) -> Ranks:
        if self._ranks is None:
            raise GraphfenceError("the ranks of this model have stopped: load it again")
        return self._ranks

    @contextmanager
    def _watched(self) -> Iterator[Ranks]:
        """A failure in the middle of a message leaves the ranks out of step, so it ends them."""
        running = self._running()
        try:
            try:
                yield running
            except (EOFError, ConnectionError):
                deadline = time.monotonic() + _SHUTDOWN_SECONDS
                while time.monotonic() < deadline:
                    self.check()
                    time.sleep(_POLL_SECONDS)
                raise
        except BaseException:
            self._stop(grace=0)
            raise
