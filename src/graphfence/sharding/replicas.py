"""What the ranks tell each other while they shard a module: through the store, in no collective."""

import zlib
from collections.abc import Iterable

import torch.distributed as dist
from torch import nn

_SAMPLE = 16


def same_as_peers(layers: Iterable[nn.Module], group: dist.ProcessGroup | None) -> bool:
    """Compares a sample of each parameter with that of the rank that made this call first."""
    group = group or dist.group.WORLD
    assert group is not None
    if dist.get_backend(group) == "fake":
        return True
    weights = (each for layer in layers for each in layer.parameters() if not each.is_meta)
    own = str(zlib.crc32(repr([each.flatten()[-_SAMPLE:].tolist() for each in weights]).encode()))
    store = group.get_group_store()
    call = store.add(f"graphfence/weights/calls of rank {group.rank()}", 1)
    return store.compare_set(f"graphfence/weights/{call}", "", own).decode() == own


def first_refusal(own: str, group: dist.ProcessGroup | None) -> str:
    """Waits for each rank's reason to refuse, which may be empty, and gives all the same one."""
    group = group or dist.group.WORLD
    if group is None or dist.get_backend(group) == "fake":
        return own
    store = group.get_group_store()
    call = store.add(f"graphfence/refusals/calls of rank {group.rank()}", 1)
    store.set(f"graphfence/refusals/{call}/{group.rank()}", own)
    reasons = [store.get(f"graphfence/refusals/{call}/{rank}") for rank in range(group.size())]
    return next(filter(None, reasons), b"").decode()
