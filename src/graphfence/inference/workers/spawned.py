"""Ranks that run in worker processes which this process spawns."""

import logging
import secrets
import select
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Client, Connection
from typing import Any

from graphfence.distributed.launch.interrupts import interrupts_held
from graphfence.distributed.launch.ranks import QUIET, Ranks
from graphfence.distributed.launch.watchdog import Heartbeat, Watchdog
from graphfence.errors import GraphfenceError, RankError
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.runtime.options import Options
from graphfence.inference.runtime.page_layout import PageLayout
from graphfence.inference.runtime.proposers import Draft
from graphfence.inference.workers.commands import Answer, Command, Forget
from graphfence.inference.workers.wire import KEY_VARIABLE, address_key, receive, send

_POLL_SECONDS = 0.05
_SHUTDOWN_SECONDS = 5


class Spawned:
    """Ctrl-C is raised only between messages, so that the ranks stay in step and can go on."""

    def __init__(self, weights: Weights, options: Options, ranks: int, draft: Draft | None) -> None:
        key = secrets.token_hex()
        self._workers: list[Connection] = []
        # How many answers have yet to be read. Ctrl-C interrupted the wait for all but the last.
        self._owed = 0
        self._failure: GraphfenceError | None = None
        self._threads = ExitStack()
        self._ranks: Ranks | None = Ranks(
            ["-P", "-m", "graphfence.inference.workers.worker"], ranks, {KEY_VARIABLE: key}, QUIET
        )
        with self._watched() as running:
            heartbeat = Heartbeat(running.store, ranks, rank=None)
            self._threads.callback(heartbeat.stop)
            self._threads.callback(Watchdog(heartbeat, running.pids, self._give_up).stop)
            model = {"weights": weights, "options": options, "ranks": ranks, "draft": draft}
            for rank in range(ranks):
                while not running.store.check([address_key(rank)]):
                    self.check()
                    time.sleep(_POLL_SECONDS)
                address = running.store.get(address_key(rank)).decode()
                self._workers.append(Client(address, "AF_UNIX", authkey=key.encode()))
                send(self._workers[-1], model)
            for rank in range(ranks):
                self._owed = 1
                self.layout: PageLayout = self._answer(rank)

    def run(self, command: Command[Answer]) -> Answer:
        # The engine sends `Forget` while it recovers from an error, which may have ended the ranks.
        if self._ranks is not None or not isinstance(command, Forget):
            with interrupts_held(), self._watched():
                for worker in self._workers if command.on_every_rank else self._workers[:1]:
                    send(worker, command)
                self._owed += command.has_answer
        return self._answer() if command.has_answer else None  # type: ignore[return-value]

    def check(self) -> None:
        running = self._running()
        # The exits are read first: those that the watchdog causes come after its `_failure`.
        if running.exits() or self._failure is not None:
            error = self._failure or _exit_error(running)
            self._stop(grace=0)
            raise error from None

    def close(self) -> None:
        # Closing the connections would not do, because a forked child may keep them open.
        for worker in self._workers:
            with suppress(ConnectionError):
                send(worker, None)
        # A rank that still owes an answer may be compiling, or stuck.
        self._stop(0 if self._owed else _SHUTDOWN_SECONDS)

    def _stop(self, grace: float) -> None:
        ranks, self._ranks = self._ranks, None
        self._threads.close()
        while self._workers:
            self._workers.pop().close()
        if ranks is not None:
            ranks.stop(grace)

    def _give_up(self, error: RankError) -> None:
        """Runs on the watchdog's thread. Killing the ranks ends every wait on their connections."""
        if (running := self._ranks) is not None and self._failure is None:
            self._failure = _exit_error(running) if running.exits() else error
            running.stop()

    def _answer(self, rank: int = 0) -> Any:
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
        """A failure in the middle of a message leaves the ranks out of step, so it stops them."""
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


def _exit_error(ranks: Ranks) -> GraphfenceError:
    return (ranks.first_failure() or ranks.exits()[0]).error()
