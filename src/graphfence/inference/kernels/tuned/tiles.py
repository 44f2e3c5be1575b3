"""Tile sizes, by shape. `benchmarks/tune_tiles.py` searches the alternatives inside a real step."""

import functools
import math
from typing import Any

import torch
from triton import next_power_of_2

Tile = dict[str, int]

_NAMES = ("ROWS", "COLUMNS", "SLICES", "HOLDS", "AHEAD", "num_warps", "num_stages")
# The best found on an H100, by batch size and the weight's (rows, columns).
_PRODUCTS = {
    1: {
        (768, 4096): (2, 2048, 1, 1, 4096, 4, 1),
        (2048, 2048): (8, 1024, 1, 1, 0, 4, 1),
        (2048, 8192): (4, 4096, 1, 1, 0, 4, 1),
        (3072, 2048): (4, 1024, 1, 1, 4096, 4, 1),
        (3584, 4096): (2, 2048, 1, 1, 0, 2, 1),
        (4096, 512): (4, 512, 1, 1, 0, 1, 1),
        (4096, 1792): (8, 1024, 1, 1, 4096, 4, 1),
        (4096, 4096): (8, 1024, 1, 1, 4096, 4, 1),
        (4096, 14336): (2, 4096, 1, 1, 0, 8, 1),
        (6144, 4096): (4, 2048, 1, 1, 0, 8, 1),
        (16032, 4096): (2, 2048, 1, 1, 0, 4, 1),
        (16384, 2048): (8, 2048, 1, 1, 0, 4, 1),
        (28672, 4096): (8, 2048, 1, 1, 0, 4, 1),
        (128256, 2048): (4, 2048, 1, 1, 0, 8, 1),
        (128256, 4096): (8, 4096, 1, 1, 0, 8, 1),
    },
    8: {
        (2048, 2048): (16, 2048, 8, 1, 0, 8, 1),
        (2048, 8192): (16, 1024, 8, 1, 2048, 8, 4),
        (3072, 2048): (16, 2048, 8, 1, 2048, 8, 1),
        (4096, 4096): (16, 512, 4, 0, 0, 4, 5),
        (4096, 14336): (16, 512, 4, 0, 1024, 4, 5),
        (6144, 4096): (16, 512, 4, 0, 0, 4, 5),
        (16384, 2048): (16, 256, 4, 0, 0, 4, 4),
        (28672, 4096): (16, 256, 4, 0, 1024, 4, 4),
        (128256, 2048): (64, 128, 1, 1, 0, 4, 6),
        (128256, 4096): (32, 512, 1, 0, 0, 4, 4),
    },
    32: {
        (2048, 2048): (16, 512, 1, 0, 0, 4, 4),
        (2048, 8192): (16, 512, 1, 0, 0, 4, 4),
        (3072, 2048): (64, 128, 1, 0, 0, 4, 6),
        (4096, 4096): (64, 128, 1, 0, 0, 4, 6),
        (4096, 14336): (32, 512, 1, 0, 0, 4, 4),
        (16384, 2048): (64, 128, 1, 0, 0, 4, 4),
        (28672, 4096): (128, 128, 1, 0, 0, 8, 3),
        (128256, 2048): (64, 128, 1, 0, 0, 4, 4),
    },
}


@functools.cache
def shared_memory(device: torch.device) -> int:
    """The bytes that one program may use. The interpreter is given a small card's."""
    if device.type != "cuda":
        return 99 * 1024
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin


def product(rows: int, columns: int, lanes: int, memory: int) -> Tile:
    """For a [rows, columns] weight times `lanes` vectors: the nearest shape's tile, cut to fit."""
    table = _PRODUCTS[1 if lanes == 1 else 8 if lanes <= 16 else 32]
    wanted = math.log(rows), math.log(columns)
    nearest = min(table, key=lambda shape: math.dist(wanted, list(map(math.log, shape))))
    tile = dict(zip(_NAMES, table[nearest], strict=True))
    tile["COLUMNS"] = min(tile["COLUMNS"], max(128, next_power_of_2(columns)))
    while lanes > 1 and _pipeline_bytes(tile, columns, lanes) > memory:
        tile["COLUMNS"] //= 2
    return tile


def _pipeline_bytes(tile: Tile, columns: int, lanes: int) -> int:
    # Hopper's 64-row products read their operands in place, and so hold one stage more.
    stages = max(1, tile["num_stages"] - (tile["ROWS"] < 64))
    loops = columns > tile["HOLDS"] * tile["COLUMNS"]
    buffers = tile["HOLDS"] + loops * stages
    return 2 * (tile["ROWS"] + lanes) * tile["COLUMNS"] * buffers + 4 * tile["ROWS"] * lanes


def attention(batch: int, heads: int, kv_heads: int, width: int, context: int, memory: int) -> Tile:
    """For one new token against at most `context` cached ones: see `attend_decode`."""
    if batch * heads <= 64 and context <= 256:
        grouped, tokens, splits, warps, stages = 0, 256, 1, 16 if width <= 64 else 8, 1
    elif batch * heads <= 64 and context <= 1024:
        grouped, tokens, splits, warps, stages = 0, 128, 4, 4, 1
    elif context <= 256 and batch * kv_heads * width <= 128 * 128:
        grouped, tokens, splits, warps, stages = 1, 256, 1, 4 if width <= 64 else 8, 1
    elif context <= 256:
        grouped, tokens, splits, warps, stages = 1, 128, 1, 4, 2
    else:
        idle = next_power_of_2(max(1, 256 // (batch * kv_heads)))
        splits = min(idle, next_power_of_2(context) // 256, 64)
        grouped, tokens, warps, stages = 1, 64, 4, 3
    # Keys and values for each stage, and a quarter as much again for queries and scores.
    while 5 * tokens * next_power_of_2(width) * stages > memory and tokens > 16:
        tokens //= 2
    tile = {"GROUPED": grouped, "TOKENS": tokens, "SPLITS": splits}
    return {**tile, "num_warps": warps, "num_stages": stages}
