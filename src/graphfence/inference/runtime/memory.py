"""Refuses a model that cannot fit, sizes the cache, and explains an out-of-memory error."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from graphfence.errors import GraphfenceError, InputError
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.models.spec import Spec
from graphfence.inference.runtime.cache import PagedCache
from graphfence.inference.scheduling.limits import STEP_LIMITS, StepLimits


def require_memory(
    model: Weights | Spec, ranks: int, device: torch.device, dtype: torch.dtype
) -> None:
    """Compares the largest shard with the device's total memory, so that all ranks agree.

    A bare `Spec` is counted as if all its weights were in `dtype`.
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


def affordable_limits(decoder: Decoder, sharers: int) -> StepLimits:
    """The limits of a step on a device that `sharers` ranks use, once the weights have loaded."""
    if decoder.device.type != "cuda":
        return STEP_LIMITS[0]
    return limits_within(decoder, _free_bytes(decoder.device) // sharers)


def limits_within(decoder: Decoder, free: int) -> StepLimits:
    """The largest limits that leave half of the `free` bytes to the cache, or else the smallest."""
    fitting = (each for each in STEP_LIMITS if working_bytes(decoder, each) <= free // 2)
    return next(fitting, STEP_LIMITS[-1])


def affordable_pages(decoder: Decoder, cache: PagedCache, sharers: int) -> int:
    """The most pages to which `cache` can grow now, on a device that `sharers` ranks use."""
    device, page_bytes = decoder.device, sum(cache.page_bytes)
    if device.type != "cuda":
        # Half of the host's memory is left for everything else that runs there.
        spare = _total_bytes(device) // sharers - sum(each.nbytes for each in decoder.parameters())
        return max(0, spare // 2 - cache.fixed_bytes) // page_bytes
    free = _free_bytes(device) // sharers
    # The cache's own memory is reused, except that a tensor exists twice while it grows.
    spare = free + cache.pages * (page_bytes - max(cache.page_bytes))
    if not cache.pages:
        spare = max(0, spare - cache.fixed_bytes)
    # The estimate is generous, so even a card that falls short of it gets some cache.
    working = min(working_bytes(decoder, cache.layout.limits), spare * 3 // 4)
    return (spare - working) // page_bytes


def working_bytes(decoder: Decoder, limits: StepLimits) -> int:
    """The largest step's activations and logits, once for its warm-up and once for its graph."""
    spec, shard, itemsize = decoder.spec, decoder.shard, decoder.dtype.itemsize
    inner = max(
        sum(each.activation_bytes(shard, itemsize) for each in layer.feed_forwards)
        for layer in spec.layers
    )
    if spec.per_layer_embedding is not None:
        inner += spec.per_layer_embedding.activation_bytes()
    activations = limits.tokens * (32 * spec.hidden_size + inner)
    # The reference ops sort the logits, and so keep many more copies of them.
    logits = (6 if itemsize == 2 else 16) * 4 * limits.slots * spec.vocabulary
    # The tables of penalties and of logit bias.
    tables = 8 * limits.slots * len(shard.vocabulary)
    # A large batch multiplies by a temporary 16-bit copy of a quantized matrix, except for experts.
    # An embedding is only looked up.
    dequantized = [
        math.prod(each.shape) * itemsize
        for name, each in spec.matrices(shard).items()
        if each.role != "experts" and each.read_probability and decoder.get_submodule(name).format
    ]
    return 2 * (activations + logits + max(dequantized, default=0)) + tables + (1 << 30)


def _free_bytes(device: torch.device) -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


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
