"""A rank of a `RemoteEngine`. Rank 0 answers for all."""

import logging
import os
import sys
import uuid
from collections.abc import Generator
from contextlib import closing, suppress
from multiprocessing.connection import Connection, Listener

from graphfence.errors import InputError
from graphfence.inference.engine.wire import KEY_VARIABLE, Signal, address_key, receive, send
from graphfence.launch.rank import job_store, lasting_imports, supervised


class _Forward(logging.Handler):
    def __init__(self, parent: Connection) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        fields = {"msg": record.getMessage(), "args": None, "exc_info": None}
        send(self._parent, logging.makeLogRecord({**vars(record), **fields}))


def serve() -> None:
    with lasting_imports():
        from graphfence.inference.engine.local import LocalEngine

    rank = int(os.environ["RANK"])
    parent = _accept_parent(rank)
    log = logging.getLogger("graphfence")
    log.setLevel(logging.INFO)
    log.addHandler(_Forward(parent) if rank == 0 else logging.NullHandler())
    log.propagate = False
    engine = LocalEngine(*receive(parent))
    send(parent, Signal.DONE)
    with suppress(EOFError, ConnectionResetError):
        while True:
            # Signals for a task that has already ended may still be on their way.
            if not isinstance(message := receive(parent), Signal):
                _answer(engine.run(*message), parent, answers=rank == 0)
    engine.close()


def _answer(items: Generator[object, None, None], parent: Connection, answers: bool) -> None:
    """All ranks get the same signals in the same order, so a cancelled task stops at one step."""
    ending: object = Signal.DONE
    try:
        with closing(items):
            for item in items:
                if answers:
                    send(parent, item)
                if receive(parent) is Signal.CANCEL:
                    break
    except InputError as error:
        ending = error
    if answers:
        send(parent, ending)


def _accept_parent(rank: int) -> Connection:
    # An abstract socket leaves no file behind, however the rank ends.
    address = f"\0graphfence-{uuid.uuid4().hex}" if sys.platform == "linux" else None
    with Listener(address, "AF_UNIX", authkey=os.environ.pop(KEY_VARIABLE).encode()) as listener:
        job_store().set(address_key(rank), os.fsdecode(address or str(listener.address)))
        return listener.accept()


if __name__ == "__main__":
    with supervised():
        serve()
