"""Refuses a model that cannot fit, sizes the cache, and explains it when memory runs out anyway."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from graphfence.errors import GraphfenceError, InputError
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.ops import PAGE_TOKENS
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.models.spec import Spec
from graphfence.inference.scheduling.plan import SLOTS, STEP_TOKENS


def require_memory(
    model: Weights | Spec, ranks: int, device: torch.device, dtype: torch.dtype
) -> None:
    """Judges the largest shard against the whole device, so that all ranks come to one answer.

    A bare `Spec` is taken to have all its weights in `dtype`.
    """
    total = _total_bytes(device)
    if isinstance(model, Spec):
        needed = dtype.itemsize * max(map(model.weights_held, model.shards(ranks)))
    else:
        needed = max(model.bytes_held(shard, dtype) for shard in model.spec.shards(ranks))
    if needed > total:
        raise InputError(
            f"a rank needs {needed / 1e9:.1f} GB for its weights, but the {device.type} device "
            f"has {total / 1e9:.1f} GB: use more devices, a 16-bit dtype or --weights"
        )


def affordable_pages(decoder: Decoder, pages: int, sharers: int) -> int:
    """How far a cache of `pages` can grow now, on a device that so many ranks use."""
    spec, device, itemsize = decoder.spec, decoder.device, decoder.dtype.itemsize
    page_bytes = spec.cache_per_step(decoder.shard, 1) * PAGE_TOKENS * itemsize
    if device.type != "cuda":
        # The other half of a host's memory is for everything else that runs there.
        spare = _total_bytes(device) // sharers - sum(each.nbytes for each in decoder.parameters())
        return spare // 2 // page_bytes
    torch.cuda.empty_cache()
    free, held = torch.cuda.mem_get_info(device)[0] // sharers, pages * page_bytes
    # While it grows, one layer's keys or values are there twice.
    spare = free + held - held // (2 * len(spec.layers))
    return (spare - min(_working_bytes(decoder), spare // 2)) // page_bytes


def _working_bytes(decoder: Decoder) -> int:
    """For the largest step: its activations and logits, in a warm-up and again in the graphs."""
    spec, shard = decoder.spec, decoder.shard
    activations = STEP_TOKENS * (32 * spec.width + spec.inner_bytes(shard, decoder.dtype.itemsize))
    # The reference ops sort the logits, and keep many more copies of them.
    copies = 6 if decoder.dtype.itemsize == 2 else 16
    return 2 * (activations + copies * 4 * SLOTS * spec.vocabulary + _widened(decoder)) + (1 << 30)


def _widened(decoder: Decoder) -> int:
    """A large batch multiplies by a passing copy of a narrow matrix, but for the experts'."""
    sizes = (
        math.prod(each.shape) * decoder.dtype.itemsize
        for name, each in decoder.named_modules()
        if isinstance(each, Linear) and each.format and ".experts_" not in name
    )
    return max(sizes, default=0)


def _total_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@contextmanager
def out_of_memory_explained(rank: int) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise GraphfenceError(
            f"rank {rank} ran out of memory: free the device, use more devices, or set a smaller "
            f"--cache-tokens. {error}"
        ) from error
