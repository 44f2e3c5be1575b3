"""Tile sizes of the exact products: reasoned, not measured. No choice here changes a result.

`benchmarks/tune_exact.py` searches them.
"""

from triton import cdiv, next_power_of_2

from graphfence.inference.kernels.formats import Packed
from graphfence.inference.kernels.ops import SMALL_BATCH
from graphfence.inference.kernels.tuned.tiles import Tile

NAMES = ("ROWS", "COLUMNS", "VECTORS", "AHEAD", "num_warps", "num_stages")
# By whether the sum is in chunks, then by the most tokens. The first choice that gives `_PROGRAMS`
# programs is taken, or else the last.
TILES = {
    False: {
        16: [(64, 128, 16, 512, 4, 6), (32, 256, 16, 1024, 2, 5), (16, 512, 16, 2048, 2, 4)],
        SMALL_BATCH: [(128, 128, 64, 0, 8, 3), (64, 128, 64, 0, 4, 5), (32, 256, 32, 0, 4, 4)],
        1 << 30: [(128, 64, 256, 0, 8, 3), (128, 64, 128, 0, 8, 4), (64, 64, 64, 0, 4, 5)],
    },
    True: {
        16: [(16, 256, 16, 2048, 2, 6)],
        SMALL_BATCH: [(64, 128, 32, 0, 4, 6), (32, 256, 32, 0, 4, 4)],
        1 << 30: [(128, 64, 64, 0, 8, 4), (64, 128, 64, 0, 4, 4)],
    },
}
_PROGRAMS = 128


def product(weight: Packed, tokens: int, chunk: int, memory: int) -> Tile:
    """Cut to fit into so many bytes of shared `memory`."""
    rows, columns = weight.shape
    choices = next(each for most, each in TILES[chunk > 0].items() if tokens <= most)
    for choice in choices:
        tile = dict(zip(NAMES, choice, strict=True))
        tile["VECTORS"] = min(tile["VECTORS"], max(8, next_power_of_2(tokens)))
        if cdiv(rows, tile["ROWS"]) * cdiv(tokens, tile["VECTORS"]) >= _PROGRAMS:
            break
    tile["COLUMNS"] = min(tile["COLUMNS"], max(32, next_power_of_2(chunk or columns)))
    if weight.format is not None:
        # A narrow tile is widened in registers, and its scales take shared memory too.
        tile["COLUMNS"] = min(tile["COLUMNS"], max(32, 1024 * tile["num_warps"] // tile["ROWS"]))
        tile["num_stages"] = min(tile["num_stages"], 4)
    stage = 2 * (tile["ROWS"] + tile["VECTORS"]) * tile["COLUMNS"]
    # One stage is left for a narrow matrix's widened tile.
    tile["num_stages"] = max(1, min(tile["num_stages"], memory // stage - 1))
    return tile
