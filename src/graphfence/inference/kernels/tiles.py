"""Tile sizes, by shape. `benchmarks/tune_tiles.py` searches the alternatives inside a real step."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from triton import next_power_of_2

from graphfence.inference.kernels.dependent_launch import register_limit
from graphfence.inference.kernels.linear import quantized_tiles
from graphfence.inference.kernels.linear.formats import BITS, Format

Tile = dict[str, Any]

NAMES = ("ROWS", "COLUMNS", "SLICES", "HOLDS", "early", "num_warps", "num_stages")
# The best found on an H100, by batch size and the weight's (rows, columns). Search again after any
# change to a kernel: two more registers can cost a program's place, and a third of its speed.
_PRODUCTS: dict[int, dict[tuple[int, int], tuple[Any, ...]]] = {
    1: {
        (32, 2880): (4, 4096, 1, 1, (1024, 0), 4, 1),
        (64, 2048): (4, 2048, 1, 1, (0, 0), 4, 1),
        (96, 5120): (2, 8192, 1, 1, (0, 0), 8, 1),
        (128, 2048): (4, 2048, 1, 1, (0, 8192), 8, 1),
        (576, 2048): (4, 2048, 1, 1, (0, 0), 4, 1),
        (768, 2048): (2, 2048, 1, 1, (0, 0), 4, 1),
        (768, 4096): (2, 4096, 1, 1, (0, 0), 8, 1),
        (2048, 1536): (8, 2048, 1, 1, (0, 0), 4, 1),
        (2048, 2048): (2, 2048, 1, 1, (0, 0), 2, 1),
        (2048, 4096): (4, 2048, 1, 1, (0, 0), 8, 1),
        (2048, 5120): (4, 2048, 1, 1, (0, 8192), 4, 1),
        (2048, 8192): (4, 2048, 1, 1, (2048, 0), 4, 1),
        (2048, 10240): (4, 4096, 1, 1, (512, 0), 8, 1),
        (2816, 4096): (4, 1024, 1, 1, (512, 0), 2, 1, 128),
        (2880, 4096): (4, 1024, 1, 1, (512, 0), 2, 1),
        (3072, 2048): (8, 2048, 1, 1, (1024, 0), 4, 1),
        (3584, 4096): (8, 2048, 1, 1, (0, 8192), 4, 1),
        (4096, 512): (4, 512, 1, 1, (0, 0), 1, 1),
        (4096, 1792): (4, 1024, 1, 1, (0, 0), 4, 1),
        (4096, 4096): (8, 2048, 1, 1, (0, 8192), 4, 1),
        (4096, 14336): (4, 4096, 1, 1, (2048, 0), 8, 1),
        (5120, 768): (4, 512, 1, 1, (512, 0), 1, 1),
        (5120, 2048): (8, 1024, 1, 1, (0, 0), 4, 1),
        (5120, 2880): (8, 1024, 1, 1, (0, 8192), 4, 1),
        (6144, 4096): (8, 2048, 1, 1, (0, 0), 4, 1),
        (16032, 4096): (2, 2048, 1, 1, (0, 0), 4, 1),
        (16384, 2048): (16, 512, 1, 1, (0, 8192), 4, 1),
        (28672, 4096): (4, 2048, 1, 1, (0, 0), 8, 1),
        (128256, 2048): (4, 2048, 1, 1, (0, 0), 8, 1),
        (128256, 4096): (8, 2048, 1, 1, (0, 0), 4, 1),
    },
    8: {
        (2048, 2048): (16, 2048, 8, 1, (512, 0), 8, 1),
        (2048, 8192): (16, 1024, 8, 0, (0, 12288), 8, 4),
        (3072, 2048): (16, 1024, 8, 1, (0, 0), 8, 2, 128),
        (4096, 4096): (16, 1024, 8, 1, (2048, 0), 8, 2),
        (4096, 14336): (16, 512, 4, 0, (1024, 0), 4, 5),
        (6144, 4096): (16, 512, 4, 0, (1024, 0), 4, 5),
        (16384, 2048): (128, 128, 1, 1, (0, 8192), 8, 3),
        (28672, 4096): (16, 512, 4, 1, (1024, 0), 4, 3),
        (128256, 2048): (64, 128, 1, 1, (0, 0), 4, 6),
        (128256, 4096): (32, 512, 1, 0, (0, 0), 4, 4),
    },
    32: {
        (2048, 2048): (16, 512, 1, 0, (1024, 0), 4, 4),
        (2048, 8192): (16, 256, 4, 0, (1024, 0), 4, 6),
        (3072, 2048): (64, 128, 1, 0, (0, 16384), 4, 6),
        (4096, 4096): (32, 512, 1, 0, (0, 8192), 4, 4),
        (4096, 14336): (32, 512, 1, 0, (1024, 0), 4, 4),
        (6144, 4096): (64, 128, 1, 1, (1024, 0), 4, 4),
        (16384, 2048): (128, 128, 1, 1, (512, 0), 8, 3),
        (28672, 4096): (128, 128, 1, 0, (512, 0), 8, 3),
        (128256, 2048): (64, 128, 1, 0, (0, 0), 4, 4),
    },
}
_BATCH_ONE_NAMES = ("MEMBERS", "TOKENS", "num_warps", "maxnreg")
# By the bound on the context, and by head width in 16 bits. `TOKENS` divides the bound. With 168
# registers three programs share a multiprocessor, so that none starts after the others have ended.
_BATCH_ONE = {
    256: {64: (1, 256, 8, 255), 128: (1, 256, 8, 255), 256: (1, 128, 8, 255)},
    512: {64: (1, 256, 8, 255), 128: (1, 256, 8, 255), 256: (1, 128, 8, 255)},
    1024: {64: (1, 256, 8, 255), 128: (1, 256, 8, 255), 256: (1, 128, 8, 255)},
    1536: {64: (1, 128, 4, 168), 128: (1, 128, 4, 168)},
    2048: {64: (1, 128, 4, 168), 128: (1, 128, 4, 168)},
}
_DECODE_NAMES = ("TOKENS", "num_warps", "num_stages", "HOLDS", "SPLITS")
# By whether the cache is in fp8, by a bound on the batch size, and by a bound on the head width.
_DECODES = {
    False: {
        1: {math.inf: (64, 2, 3, 0, 32)},
        32: {64: (256, 4, 1, 1, 32), math.inf: (128, 4, 3, 1, 32)},
        64: {64: (256, 4, 1, 1, 32), math.inf: (64, 2, 3, 1, 64)},
        math.inf: {math.inf: (64, 2, 3, 0, 64)},
    },
    True: {32: {math.inf: (64, 2, 5, 0, 64)}, math.inf: {math.inf: (64, 2, 5, 0, 128)}},
}


@functools.cache
def shared_memory(device: torch.device) -> int:
    """The bytes that one program may use. The interpreter is given a small card's."""
    if device.type != "cuda":
        return 99 * 1024
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin


def product(
    rows: int, columns: int, vectors: int, memory: int, format: Format | None = None
) -> Tile:
    """For a [rows, columns] weight times so many `vectors`: the nearest shape's, cut to fit."""
    table = _PRODUCTS[1 if vectors == 1 else 8 if vectors <= 16 else 32]
    if format is not None:
        table = quantized_tiles.PRODUCTS[BITS[format.code]]
    # Some entries end in a bound on the registers, without which ptxas would spill a few.
    tile = dict(zip((*NAMES, "maxnreg"), nearest(table, rows, columns), strict=False))
    tile |= register_limit(tile.pop("maxnreg", None))
    tile["COLUMNS"] = min(tile["COLUMNS"], max(128, next_power_of_2(columns)))
    if format is not None:
        tile = quantized_tiles.fitted(tile, format)
    while vectors > 1 and _pipeline_bytes(tile, columns, vectors) > memory:
        tile["COLUMNS"] //= 2
    return tile


def nearest(table: Mapping[tuple[int, int], Any], *shape: int) -> Any:
    """The entry of the most similar shape."""
    wanted = list(map(math.log, shape))
    return table[min(table, key=lambda known: math.dist(wanted, list(map(math.log, known))))]


def within(table: Mapping[Any, Any], size: float) -> Any:
    """The entry of the least bound that `size` does not pass."""
    return table[min(bound for bound in table if bound >= size)]


def _pipeline_bytes(tile: Tile, columns: int, vectors: int) -> int:
    # Hopper's 64-row products read their operands in place, and so hold one stage more.
    stages = max(1, tile["num_stages"] - (tile["ROWS"] < 64))
    loops = columns > tile["HOLDS"] * tile["COLUMNS"]
    buffers = tile["HOLDS"] + loops * stages
    return 2 * (tile["ROWS"] + vectors) * tile["COLUMNS"] * buffers + 4 * tile["ROWS"] * vectors


def batch_one_attention(context: int, width: int, itemsize: int) -> Tile | None:
    """For one decode: see `attend_batch_one`. None if its tile would not fit into registers."""
    found = within(_BATCH_ONE, context).get(max(64, next_power_of_2(width * itemsize // 2)))
    return None if found is None else dict(zip(_BATCH_ONE_NAMES, found, strict=True))


def decode_attention(tokens: int, width: int, itemsize: int, memory: int) -> Tile:
    """For the decodes in a batch of `tokens`: see `attend_decode`."""
    found = within(within(_DECODES[itemsize == 1], tokens), width)
    tile = dict(zip(_DECODE_NAMES, found, strict=True))
    if width > 256:
        # One tile of such heads fills a small card's shared memory, and needs many threads.
        tile |= {"TOKENS": 32, "num_warps": 8, "num_stages": 3, "HOLDS": 0}
    elif itemsize == 1:
        # Wider heads need more threads' registers. The loads of pages take two of the stages.
        return tile | {"TOKENS": 32, "num_warps": 4} if width > 128 else tile
    elif width > 128 and tile["num_warps"] < 4:
        # So few threads have no registers for a tile of such heads that is loaded early.
        tile["HOLDS"] = 0
    # Keys and values for each stage, and a quarter as much again for queries and scores.
    token_bytes = 5 * itemsize * next_power_of_2(width) * max(1, tile["num_stages"] - 1) // 2
    while tile["TOKENS"] * (token_bytes + 2 * itemsize * width) > memory and tile["TOKENS"] > 16:
        tile["TOKENS"] //= 2
    # So few of these programs fit into a small card that a spill would make room for no other.
    return tile | register_limit(255) if tile["TOKENS"] == 16 else tile


def prefill_attention(
    tokens: int, width: int, keys: torch.dtype, queries: torch.dtype, device: torch.device
) -> Tile:
    """For a step of so many `tokens`: see `attend_prefill`."""
    row_bytes = queries.itemsize * next_power_of_2(width)
    size = 64 if queries.itemsize == 2 and row_bytes <= 256 else 32 if row_bytes <= 512 else 16
    tile = {"QUERIES": size, "TOKENS": size, "num_warps": 4, "num_stages": 2}
    if width > 256:
        roomy = tokens and queries.itemsize == 2 and shared_memory(device) >= 160 * 1024
        return tile | {"num_warps": 8} | ({"QUERIES": 32, "TOKENS": 32} if roomy else {})
    if size < 64 or shared_memory(device) < 200 * 1024:
        return tile
    # With 64 queries a program, a long context is bound by L2 and not by the tensor cores.
    large = tile | {"QUERIES": 128, "num_warps": 8}
    if keys.itemsize == 1:
        return large | {"TOKENS": 128, "num_stages": 5}
    # Two programs share a multiprocessor, so that one's softmax overlaps the other's products.
    return large | register_limit(128) if tokens >= 1024 else tile
