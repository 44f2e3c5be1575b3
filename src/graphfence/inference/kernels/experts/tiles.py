"""Tile sizes for experts. `benchmarks/tune_tiles.py` searches them."""

from math import inf

from triton import next_power_of_2

from graphfence.inference.kernels.linear import quantized_tiles
from graphfence.inference.kernels.linear.formats import Packed
from graphfence.inference.kernels.tiles import Tile, within

LONE_NAMES = ("ROWS", "COLUMNS", "num_warps")
# By whether it is the gate and up projection, whether the weights are narrow, and a bound on the
# columns. A down projection sums once for each expert, which one warp does with no barrier.
LONE = {
    (True, False): {2048: (2, 256, 1), inf: (8, 2048, 4)},
    (False, False): {1024: (2, 1024, 1), inf: (2, 2048, 4)},
    (True, True): {inf: (8, 1024, 1)},
    (False, True): {inf: (2, 1024, 1)},
}
GROUPED_NAMES = ("PAIRS", "ROWS", "COLUMNS", "num_warps", "num_stages")
# By the same two, and by a bound on the pairs that an expert has on average.
GROUPED = {
    (True, False): {8: (16, 64, 128, 4, 3), 48: (32, 128, 64, 4, 4), inf: (128, 128, 64, 8, 3)},
    (False, False): {8: (16, 64, 128, 4, 4), 48: (32, 128, 64, 4, 4), inf: (128, 128, 64, 4, 3)},
    (True, True): {8: (16, 64, 128, 4, 3), 48: (64, 64, 64, 4, 4), inf: (128, 64, 64, 8, 4)},
    (False, True): {8: (16, 64, 256, 4, 3), 48: (64, 128, 64, 8, 4), inf: (128, 128, 64, 8, 3)},
}


def lone(gated: bool, weight: Packed) -> Tile:
    """For one token: see `lone_experts`."""
    found = within(LONE[gated, weight.format is not None], weight.shape[1])
    tile: Tile = dict(zip(LONE_NAMES, found, strict=True))
    tile["COLUMNS"] = min(tile["COLUMNS"], max(128, next_power_of_2(weight.shape[1])))
    if weight.format is None:
        return tile
    # `fitted` has only one product's registers in mind, and may give more rows.
    fitted = quantized_tiles.fitted(tile, 1, weight.format)
    return fitted | {"ROWS": min(fitted["ROWS"], tile["ROWS"])}


def grouped(gated: bool, pairs: float, weight: Packed, memory: int) -> Tile:
    """For experts with so many `pairs` each, cut to fit the shared `memory`: see `grouped`."""
    found = within(GROUPED[gated, weight.format is not None], pairs)
    tile: Tile = dict(zip(GROUPED_NAMES, found, strict=True))
    if weight.dtype.itemsize == 4:
        # Without tensor cores, the operands of a product are all in registers.
        tile |= {"PAIRS": 16, "ROWS": 64, "COLUMNS": 32, "num_warps": 4}
    if weight.format is not None and weight.format.code == "lossless":
        # Its outliers take the registers of a wider tile.
        tile |= {"ROWS": min(tile["ROWS"], 8 * tile["num_warps"]), "COLUMNS": 64}
    column_bytes = weight.dtype.itemsize * ((1 + gated) * tile["ROWS"] + tile["PAIRS"])
    while tile["COLUMNS"] > 32 and column_bytes * tile["COLUMNS"] * tile["num_stages"] > memory:
        tile["COLUMNS"] //= 2
    return tile
