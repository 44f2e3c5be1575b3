"""An engine whose ranks are worker processes of this one."""

import logging
import secrets
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Client, Connection
from typing import Any

from graphfence.errors import GraphfenceError, InputError
from graphfence.inference.checkpoints.checkpoint import Weights
from graphfence.inference.engine.local import Item, Task
from graphfence.inference.engine.options import Options
from graphfence.inference.engine.request import Request
from graphfence.inference.engine.wire import KEY_VARIABLE, Signal, address_key, receive, send
from graphfence.launch.ranks import QUIET, Ranks

# How far the workers may run ahead of the reader.
_ITEMS_AHEAD = 4
_POLL_SECONDS = 0.05
_SHUTDOWN_SECONDS = 5


class RemoteEngine:
    def __init__(self, weights: Weights, options: Options, ranks: int) -> None:
        key = secrets.token_hex()
        self._workers: list[Connection] = []
        self._ranks: Ranks | None = Ranks(
            ["-P", "-m", "graphfence.inference.engine.worker"], ranks, {KEY_VARIABLE: key}, QUIET
        )
        with self._watched() as running:
            for rank in range(ranks):
                while not running.store.check([address_key(rank)]):
                    self._raise_if_ended(running)
                    time.sleep(_POLL_SECONDS)
                address = running.store.get(address_key(rank)).decode()
                self._workers.append(Client(address, "AF_UNIX", authkey=key.encode()))
        self._tell((weights, options, ranks))
        for rank in range(ranks):
            self._hear(rank)

    def run(self, task: Task[Item], request: Request) -> Generator[Item, None, None]:
        self._tell((task, request), *[Signal.NEXT] * _ITEMS_AHEAD)
        try:
            while not _is_ending(item := self._hear()):
                yield item
                self._tell(Signal.NEXT)
        except GeneratorExit:
            if self._ranks is not None:
                self._tell(Signal.CANCEL)
                while not _is_ending(self._hear()):
                    pass
            raise
        if isinstance(item, InputError):
            raise item

    def close(self, grace: float = _SHUTDOWN_SECONDS) -> None:
        """A worker shuts down when its connection closes, and is killed if that takes too long."""
        ranks, self._ranks = self._ranks, None
        while self._workers:
            self._workers.pop().close()
        if ranks is not None:
            ranks.stop(grace)

    def _tell(self, *messages: object) -> None:
        with self._watched():
            for message in messages:
                for worker in self._workers:
                    send(worker, message)

    def _hear(self, rank: int = 0) -> Any:
        with self._watched() as running:
            while True:
                while not self._workers[rank].poll(_POLL_SECONDS):
                    self._raise_if_ended(running)
                message = receive(self._workers[rank])
                if not isinstance(message, logging.LogRecord):
                    return message
                if (log := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                    log.handle(message)

    @contextmanager
    def _watched(self) -> Iterator[Ranks]:
        """A failure or an interrupt leaves the ranks out of step, so it ends them."""
        if (running := self._ranks) is None:
            raise GraphfenceError("the ranks of this model have stopped: load it again")
        try:
            try:
                yield running
            except (EOFError, ConnectionError):
                deadline = time.monotonic() + _SHUTDOWN_SECONDS
                while time.monotonic() < deadline:
                    self._raise_if_ended(running)
                    time.sleep(_POLL_SECONDS)
                raise
        except BaseException:
            self.close(grace=0)
            raise

    @staticmethod
    def _raise_if_ended(running: Ranks) -> None:
        if exits := running.exits():
            raise (running.first_failure() or exits[0]).error() from None


def _is_ending(message: object) -> bool:
    return message is Signal.DONE or isinstance(message, InputError)
