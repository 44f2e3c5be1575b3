"""The mailbox through which the ranks of a job exchange values: the job's c10d store.

A store needs no process group. Gloo's would fail on a host whose name resolves to loopback, where
NCCL works. Any local user can write to a store, so what is read from one is never unpickled.
"""

import functools
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch.distributed as dist

from graphfence.compat.groups import default_store
from graphfence.distributed.launch.timeouts import Timeouts, variable
from graphfence.errors import RankError

# A TCPStore refuses a value of more than 8 MiB, so a longer message is stored in parts.
PART_BYTES = 1 << 22
_SHORTEST_SLEEP, _LONGEST_SLEEP = 2e-5, 0.02
# The first byte of a message in a gather says whether its sender takes part.
_PRESENT, _LEFT = b"+", b"-"
_SAME_CALLS = "make the same calls on every rank"

# Called again and again during a wait, with the seconds waited so far. It ends the wait by raising.
OnWait = Callable[[float], None]


@dataclass(frozen=True, slots=True)
class Peers:
    """This rank among the ranks of its job. A single rank needs no `store`."""

    rank: int = 0
    size: int = 1
    store: dist.Store | None = None

    def post(self, key: str, message: bytes) -> None:
        """Leaves a message for any rank to `receive`, without waiting."""
        first, *rest = (
            message[at : at + PART_BYTES] for at in range(0, len(message) or 1, PART_BYTES)
        )
        for index, part in enumerate(rest):
            self._store.set(f"{key}/{index}", part)  # type: ignore[arg-type]
        # The first part is written last, so a message is whole as soon as its key exists.
        self._store.set(key, b"%d " % len(rest) + first)  # type: ignore[arg-type]

    def receive(self, keys: Sequence[str], on_wait: OnWait) -> list[bytes]:
        """Waits for a message at each key. It polls, because `Store.wait` would block signals."""
        store, began = self._store, time.monotonic()
        while not store.check(list(keys)):
            waited = time.monotonic() - began
            on_wait(waited)
            time.sleep(min(max(waited / 20, _SHORTEST_SLEEP), _LONGEST_SLEEP))
        messages = []
        for key, value in zip(keys, store.multi_get(list(keys)), strict=True):
            more, _, first = value.partition(b" ")
            rest = (store.get(f"{key}/{index}") for index in range(int(more)))
            messages.append(b"".join([first, *rest]))
        return messages

    def delete(self, key: str) -> None:
        """Removes a message that every rank has received."""
        self._store.delete_key(key)
        index = 0
        while self._store.delete_key(f"{key}/{index}"):
            index += 1

    def gather(self, own: bytes, check: Callable[[], None] = lambda: None) -> list[bytes]:
        """Returns every rank's bytes. `check` is called during the wait, and may raise."""
        if self.store is None:
            return [own]
        turn = self._next_turn()
        self.post(f"gather/{turn}/{self.rank}", _PRESENT + own)
        everyone = self._from_every_rank(f"gather/{turn}", check)
        for rank, message in enumerate(everyone):
            if message == _LEFT:
                raise RankError(f"rank {rank} has closed its model: {_SAME_CALLS}")
        # Every rank has begun this turn, so none still reads the one before.
        self.delete(f"gather/{turn - 1}/{self.rank}")
        self.store.delete_key(f"received/{turn - 1}/{self.rank}")
        # Without torchrun, rank 0 serves the store. It must not exit while others still use it.
        self.post(f"received/{turn}/{self.rank}", b"")
        if self.rank == 0:
            self._from_every_rank(f"received/{turn}", check)
        return [message[1:] for message in everyone]

    def leave(self) -> None:
        """Makes the other ranks' next `gather` fail, so that it does not wait for this rank."""
        # Rank 0 may already have exited, and taken the store with it.
        with suppress(dist.DistError):
            self.post(f"gather/{self._next_turn()}/{self.rank}", _LEFT)

    @property
    def _store(self) -> dist.Store:
        assert self.store is not None
        return self.store

    def _next_turn(self) -> int:
        return self._store.add(f"turns/{self.rank}", 1)

    def _from_every_rank(self, topic: str, check: Callable[[], None]) -> list[bytes]:
        keys, timeout = [f"{topic}/{r}" for r in range(self.size)], Timeouts.from_environment().load

        def on_wait(waited: float) -> None:
            check()
            if waited < timeout:
                return
            for rank, key in enumerate(keys):
                if not self._store.check([key]):
                    raise RankError(
                        f"rank {rank} has kept the others waiting for {timeout:g} s: "
                        f"{_SAME_CALLS}, or raise {variable('load')}"
                    )

        return self.receive(keys, on_wait)


def meet() -> Peers:
    """All ranks of the job call this together, and get a mailbox that no other meeting shares."""
    if dist.is_initialized():
        store, rank, size = default_store(), dist.get_rank(), dist.get_world_size()
    else:
        store, rank, size = _rendezvous()
    prefix = f"graphfence/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    meeting = store.add(f"{prefix}/meetings/{rank}", 1)
    return Peers(rank, size, dist.PrefixStore(f"{prefix}/{meeting}", store))


# Cached, or rank 0 could close the store's server while a peer connects for the next meeting.
@functools.cache
def _rendezvous() -> tuple[dist.Store, int, int]:
    return next(dist.rendezvous("env://"))
