"""Tile sizes of latent attention. Under `--exact` they do not depend on the batch."""

import torch
from triton import next_power_of_2

from graphfence.inference.kernels import tiles
from graphfence.inference.kernels.batch import SMALL_BATCH
from graphfence.inference.kernels.dependent_launch import register_limit
from graphfence.inference.kernels.tiles import Tile

# `QUERIES` counts (token, head) pairs, and `TOKENS` cached tokens.
ATTENTION_NAMES = ("QUERIES", "TOKENS", "num_warps", "num_stages")
_FEW, _MANY = (16, 64, 8, 2), (32, 32, 8, 3)
# With no bound on the registers, ptxas saves some by waiting for each load before the next.
BY_HEAD_NAMES = ("TOKENS", "BLOCK", "DEPTH", "num_warps", "maxnreg")
_BY_HEAD = (16, 32, 512, 4, 168)


def attention(tokens: int, cache: torch.Tensor, exact: bool) -> Tile:
    """For a step of so many `tokens`: see `attend`."""
    rows = tiles.shared_memory(cache.device) // (cache.shape[-1] * cache.itemsize)
    if rows >= 192 and cache.itemsize == 2 and not exact:
        found = _FEW if tokens <= SMALL_BATCH else _MANY
    else:
        size = 32 if rows >= 112 else 16
        found = size, size, 8, 3 if rows >= 3.5 * size else 1
    return dict(zip(ATTENTION_NAMES, found, strict=True))


def by_head(weights: torch.Tensor, wanted: Tile | None = None) -> Tile:
    """For `multiply_by_head`. A tile of 16-bit weights spans all the inputs of the usual models."""
    tile = dict(wanted or zip(BY_HEAD_NAMES, _BY_HEAD, strict=True))
    deepest = tile["DEPTH"] if weights.itemsize == 2 else 64
    tile["DEPTH"] = max(16, min(deepest, next_power_of_2(weights.shape[2])))
    most = tile.pop("maxnreg")
    return tile | register_limit(most)
