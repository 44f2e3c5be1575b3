"""The messages between a `RemoteEngine` and its workers."""

import enum
import pickle
from multiprocessing.connection import Connection
from typing import Any

KEY_VARIABLE = "GRAPHFENCE_WORKER_KEY"


class Signal(enum.Enum):
    # To every worker: one more item of the running task, or none.
    NEXT = enum.auto()
    CANCEL = enum.auto()
    # To the parent: the model is loaded, or the task has ended.
    DONE = enum.auto()


def address_key(rank: int) -> str:
    return f"graphfence/worker/{rank}"


# Plain pickle, because multiprocessing's would move tensors through shared-memory files.
def send(connection: Connection, message: object) -> None:
    connection.send_bytes(pickle.dumps(message))


def receive(connection: Connection) -> Any:
    return pickle.loads(connection.recv_bytes())
