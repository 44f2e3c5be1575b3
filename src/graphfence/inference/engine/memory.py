"""Refuses a model or a cache that cannot fit, and explains it when memory runs out anyway."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from graphfence.errors import GraphfenceError, InputError
from graphfence.inference.models.spec import Spec


def require_memory(
    spec: Spec, ranks: int, device: torch.device, dtype: torch.dtype, cache_tokens: int = 0
) -> None:
    """Judges the largest shard against the whole device, so that all ranks come to one answer."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    elif device.type == "cpu":
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    needed = dtype.itemsize * max(
        spec.weights_held(shard) + cache_tokens * spec.cache_per_step(shard, 1)
        for shard in spec.shards(ranks)
    )
    if needed > total:
        what, remedy = "its weights", "use more devices or a 16-bit dtype"
        if cache_tokens:
            what = f"its weights and a cache of {cache_tokens} tokens"
            remedy = "use fewer prompts or fewer new tokens"
        raise InputError(
            f"a rank needs {needed / 1e9:.1f} GB for {what}, "
            f"but the {device.type} device has {total / 1e9:.1f} GB: {remedy}"
        )


@contextmanager
def out_of_memory_explained(rank: int) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise GraphfenceError(
            f"rank {rank} ran out of memory: free the device, or use more devices, fewer prompts "
            f"or fewer new tokens. {error}"
        ) from error
