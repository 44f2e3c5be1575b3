"""Tile sizes of latent attention. Under `--exact` they do not depend on the batch."""

import torch
from triton import next_power_of_2

from graphfence.inference.kernels import tiles
from graphfence.inference.kernels.batch import SMALL_BATCH
from graphfence.inference.kernels.dependent_launch import register_limit
from graphfence.inference.kernels.tiles import Tile

# `QUERIES` counts (token, head) pairs, and `TOKENS` cached tokens.
ATTENTION_NAMES = ("QUERIES", "TOKENS", "num_warps", "num_stages")
BY_HEAD_NAMES = ("TOKENS", "BLOCK", "DEPTH", "num_warps")
# By whether the weights of an output are neighbours in memory. If they are not, a step's inputs
# must be fewer than the threads, or Triton moves the weights into the layout of the inputs.
_ONE_TOKEN = {True: (1, 8, 256, 4), False: (1, 16, 64, 4)}


def attention(tokens: int, bucket: int, cache: torch.Tensor, exact: bool) -> Tile:
    """For a step of so many `tokens`: see `attend`."""
    if tokens == 1 and bucket <= 512 and cache.itemsize == 2 and not exact:
        # A short context needs small parts to keep more than a few multiprocessors busy.
        return dict(zip(ATTENTION_NAMES, (16, 16, 8, 2), strict=True)) | register_limit(128)
    rows = tiles.shared_memory(cache.device) // (cache.shape[-1] * cache.itemsize)
    if tokens <= SMALL_BATCH and rows >= 192 and cache.itemsize == 2 and not exact:
        found = 16, 64, 8, 2
    else:
        size = 32 if rows >= 112 else 16
        found = size, size, 8, 3 if rows >= 3.5 * size else 1
    return dict(zip(ATTENTION_NAMES, found, strict=True))


def join(parts: int) -> Tile:
    """For the kernel that joins up to so many `parts` of a decode."""
    return {"BLOCK": 512 // parts, "num_warps": 1} if parts <= 32 else {"BLOCK": 64, "num_warps": 4}


def by_head(tokens: int, weights: torch.Tensor, exact: bool) -> Tile:
    """For `start_by_head`. A tile of 16-bit weights spans all the inputs of the usual models."""
    if tokens == 1 and not exact:
        found = _ONE_TOKEN[weights.stride(2) == 1]
    else:
        depth = min(512 if weights.itemsize == 2 else 64, next_power_of_2(weights.shape[2]))
        found = 16, 32, max(16, depth), 4
    # With no bound on the registers, ptxas saves some by waiting for each load before the next.
    return dict(zip(BY_HEAD_NAMES, found, strict=True), num_stages=1) | register_limit(168)
