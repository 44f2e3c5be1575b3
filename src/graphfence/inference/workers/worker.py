"""The program of a rank that `Spawned` started. It runs commands, and rank 0 answers for all."""

import logging
import os
import sys
import uuid
from contextlib import suppress
from multiprocessing.connection import Connection, Listener

from graphfence.distributed.launch.rank import job_store, lasting_imports, supervised
from graphfence.inference.workers.wire import KEY_VARIABLE, address_key, receive, send


class _Forward(logging.Handler):
    """Sends log records to the parent, which shows them as its own."""

    def __init__(self, parent: Connection) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        fields = {"msg": record.getMessage(), "args": None, "exc_info": None}
        send(self._parent, logging.makeLogRecord({**vars(record), **fields}))


def serve() -> None:
    with lasting_imports():
        from graphfence.distributed.launch.watchdog import Heartbeat
        from graphfence.inference.workers.local import Local

    rank = int(os.environ["RANK"])
    heartbeat = Heartbeat(job_store(), int(os.environ["WORLD_SIZE"]), rank)
    parent = _accept_parent(rank)
    log = logging.getLogger("graphfence")
    log.setLevel(logging.INFO)
    log.addHandler(_Forward(parent) if rank == 0 else logging.NullHandler())
    log.propagate = False
    local = Local.load(**receive(parent), heartbeat=heartbeat)
    send(parent, local.layout)
    with suppress(EOFError, ConnectionError):
        while (command := receive(parent)) is not None:
            answer = local.run(command)
            if rank != 0:
                local.forget()
            elif command.has_answer:
                send(parent, answer)
    local.close()
    heartbeat.stop()


def _accept_parent(rank: int) -> Connection:
    # An abstract socket leaves no file behind, however the rank ends.
    address = f"\0graphfence-{uuid.uuid4().hex}" if sys.platform == "linux" else None
    with Listener(address, "AF_UNIX", authkey=os.environ.pop(KEY_VARIABLE).encode()) as listener:
        job_store().set(address_key(rank), os.fsdecode(address or str(listener.address)))
        return listener.accept()


if __name__ == "__main__":
    with supervised():
        serve()
