"""Tile sizes of latent attention. Under `--exact` they do not depend on the batch."""

import torch
from triton import next_power_of_2

from graphfence.inference.kernels import tiles
from graphfence.inference.kernels.batch import SMALL_BATCH
from graphfence.inference.kernels.dependent_launch import register_limit
from graphfence.inference.kernels.tiles import Tile

# `QUERIES` counts (token, head) pairs, and `TOKENS` cached tokens.
ATTENTION_NAMES = ("QUERIES", "TOKENS", "num_warps", "num_stages")


def attention(tokens: int, cache: torch.Tensor, exact: bool) -> Tile:
    """For a step of so many `tokens`: see `attend`."""
    rows = tiles.shared_memory(cache.device) // (cache.shape[-1] * cache.itemsize)
    if tokens <= SMALL_BATCH and rows >= 192 and cache.itemsize == 2 and not exact:
        found = 16, 64, 8, 2
    else:
        size = 32 if rows >= 112 else 16
        found = size, size, 8, 3 if rows >= 3.5 * size else 1
    return dict(zip(ATTENTION_NAMES, found, strict=True))


def by_head(weights: torch.Tensor) -> Tile:
    """For `multiply_by_head`. A tile of 16-bit weights spans all the inputs of the usual models."""
    depth = min(512 if weights.itemsize == 2 else 64, next_power_of_2(weights.shape[2]))
    tile = {"TOKENS": 16, "BLOCK": 32, "DEPTH": max(16, depth), "num_warps": 4}
    # With no bound on the registers, ptxas saves some by waiting for each load before the next.
    return tile | register_limit(168)
