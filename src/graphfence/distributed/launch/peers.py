"""The ranks of a job, talking through its store.

That needs no process group. Gloo's would fail on a host whose name resolves to loopback, where
NCCL works. Any local user can write to a store, so what is read from one is never unpickled.
"""

import functools
import os
from dataclasses import dataclass

import torch.distributed as dist

from graphfence.compat.groups import default_store
from graphfence.distributed.launch.mail import PART_BYTES


@dataclass(frozen=True, slots=True)
class Peers:
    """One rank has no need of a `store`."""

    rank: int = 0
    size: int = 1
    store: dist.Store | None = None

    def gather(self, own: bytes) -> list[bytes]:
        """Every rank's bytes, once all have come."""
        if (store := self.store) is None:
            return [own]
        turn = store.add(f"turns/{self.rank}", 1)
        keys = [f"gather/{turn}/{rank}" for rank in range(self.size)]
        starts = range(0, len(own), PART_BYTES)
        for part, start in enumerate(starts):
            store.set(f"{keys[self.rank]}/{part}", own[start : start + PART_BYTES])  # type: ignore[arg-type]
        store.set(keys[self.rank], str(len(starts)))
        everyone = [
            b"".join(store.get(f"{key}/{part}") for part in range(int(store.get(key))))
            for key in keys
        ]
        # Without torchrun rank 0 serves the store, so it must be the last to go.
        store.set(f"{keys[self.rank]}/read", "")
        if self.rank == 0:
            store.wait([f"{key}/read" for key in keys])
        return everyone


def meet() -> Peers:
    """All ranks of the job call this together, and get keys that no other meeting has."""
    if dist.is_initialized():
        store, rank, size = default_store(), dist.get_rank(), dist.get_world_size()
    else:
        store, rank, size = _rendezvous()
    prefix = f"graphfence/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    meeting = store.add(f"{prefix}/meetings/{rank}", 1)
    return Peers(rank, size, dist.PrefixStore(f"{prefix}/{meeting}", store))


# Kept, or rank 0 could close the store's server while a peer connects to it for a next meeting.
@functools.cache
def _rendezvous() -> tuple[dist.Store, int, int]:
    return next(dist.rendezvous("env://"))
