"""Tile sizes of the exact products. No choice here changes a result.

`benchmarks/tune_tiles.py` searches them.
"""

import math

from triton import next_power_of_2

from graphfence.inference.kernels.linear.formats import Packed
from graphfence.inference.kernels.tiles import Tile, nearest, within

NAMES = ("ROWS", "COLUMNS", "VECTORS", "SLICES", "early", "num_warps", "num_stages")
# The best found on an H100: by whether the sum is in chunks, by a bound on the tokens, and by the
# weight's (rows, columns).
TILES = {
    False: {
        16: {
            (6144, 4096): (32, 512, 16, 1, (0, 8192), 2, 5),
            (28672, 4096): (16, 512, 16, 1, (0, 12288), 1, 4),
            (128256, 4096): (64, 256, 16, 1, (512, 0), 4, 5),
        },
        64: {
            (6144, 4096): (64, 128, 64, 1, (0, 16384), 4, 6),
            (28672, 4096): (64, 128, 64, 1, (512, 0), 4, 3),
        },
        256: {
            (6144, 4096): (128, 64, 128, 1, (0, 0), 8, 6),
            (28672, 4096): (128, 64, 256, 1, (0, 0), 8, 4),
        },
        384: {
            (6144, 4096): (128, 64, 256, 1, (0, 0), 8, 4),
            (28672, 4096): (256, 64, 128, 1, (0, 0), 8, 4),
        },
        math.inf: {(6144, 4096): (128, 64, 256, 1, (0, 0), 8, 4)},
    },
    True: {
        16: {
            (4096, 4096): (16, 128, 16, 4, (0, 24576), 4, 5),
            (4096, 14336): (32, 128, 16, 4, (2048, 0), 4, 5),
        },
        64: {
            (4096, 4096): (64, 128, 32, 1, (0, 12288), 4, 6),
            (4096, 14336): (64, 128, 32, 1, (0, 0), 4, 6),
        },
        256: {(4096, 4096): (128, 128, 64, 1, (0, 0), 8, 4)},
        math.inf: {(4096, 4096): (128, 64, 128, 1, (0, 0), 8, 6)},
    },
}


def product(weight: Packed, tokens: int, chunk: int, memory: int) -> Tile:
    """The nearest shape's, cut to fit into so many bytes of shared `memory`."""
    table = within(TILES[chunk > 0], tokens)
    tile = dict(zip(NAMES, nearest(table, *weight.shape), strict=True))
    return fitted(tile, weight, tokens, chunk, memory)


def fitted(tile: Tile, weight: Packed, tokens: int, chunk: int, memory: int) -> Tile:
    tile = tile | {
        "VECTORS": min(tile["VECTORS"], max(8, next_power_of_2(tokens))),
        "COLUMNS": min(tile["COLUMNS"], max(32, next_power_of_2(chunk or weight.shape[1]))),
    }
    slices = tile.pop("SLICES")
    if weight.format is not None:
        # A narrow tile is widened in registers, and its scales take shared memory too.
        tile["COLUMNS"] = min(tile["COLUMNS"], max(32, 1024 * tile["num_warps"] // tile["ROWS"]))
        tile["num_stages"] = min(tile["num_stages"], 4)
    elif slices > 1 and chunk % tile["COLUMNS"] == 0:
        tile["SLICES"] = slices
    stage = 2 * (tile["ROWS"] + tile["VECTORS"]) * tile["COLUMNS"] * tile.get("SLICES", 1)
    # One stage is left for a narrow matrix's widened tile.
    spare = weight.format is not None
    tile["num_stages"] = max(1, min(tile["num_stages"], (memory - 2048) // stage - spare))
    return tile
