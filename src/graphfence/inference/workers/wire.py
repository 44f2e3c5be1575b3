"""The messages between `Spawned` and its ranks, over a connection that a key authenticates."""

import pickle
from multiprocessing.connection import Connection
from typing import Any

KEY_VARIABLE = "GRAPHFENCE_WORKER_KEY"


def address_key(rank: int) -> str:
    return f"graphfence/worker/{rank}"


# Plain pickle, because multiprocessing's would move tensors through shared-memory files.
def send(connection: Connection, message: object) -> None:
    connection.send_bytes(pickle.dumps(message))


def receive(connection: Connection) -> Any:
    return pickle.loads(connection.recv_bytes())
