"""Tile sizes of one token's experts. `benchmarks/tune_tiles.py` searches them."""

from math import inf

from triton import next_power_of_2

from graphfence.inference.kernels.linear import quantized_tiles
from graphfence.inference.kernels.linear.formats import BITS, Packed
from graphfence.inference.kernels.tiles import Tile, within

BATCH_ONE_NAMES = ("ROWS", "COLUMNS", "num_warps")
# By whether it is the gate and up projection, by a weight's bits, and by a bound on the columns.
# A down projection sums once for each expert, which one warp does with no barrier.
BATCH_ONE = {
    (True, 16): {2048: (2, 256, 1), inf: (8, 2048, 4)},
    (True, 8): {2048: (2, 256, 1), inf: (8, 1024, 1)},
    **{(True, bits): {inf: (8, 1024, 1)} for bits in (4, 12)},
    (False, 16): {1024: (2, 1024, 1), 2048: (1, 1024, 1), inf: (2, 2048, 4)},
    **{(False, bits): {inf: (2, 1024, 1)} for bits in (4, 8, 12)},
}


def batch_one(gated: bool, weight: Packed) -> Tile:
    """For one token: see `batch_one`."""
    bits = 16 if weight.format is None else BITS[weight.format.code]
    found = within(BATCH_ONE[gated, bits], weight.shape[1])
    tile: Tile = dict(zip(BATCH_ONE_NAMES, found, strict=True))
    tile["COLUMNS"] = min(tile["COLUMNS"], max(128, next_power_of_2(weight.shape[1])))
    if weight.format is None:
        return tile
    # `fitted` has only one product's registers in mind, and may give more rows.
    fitted = quantized_tiles.fitted(tile, weight.format)
    return fitted | {"ROWS": min(fitted["ROWS"], tile["ROWS"])}
