"""Tile sizes of the batch-1 mat-vec with quantized weights.

They are the best found on an H100, or a neighbour where that spills registers in some format.
"""

from typing import Any

from graphfence.inference.kernels.dependent_launch import register_limit
from graphfence.inference.kernels.linear.formats import BITS, Format

# By a weight's bits and its (rows, columns): `tiles.NAMES`, and then any bound on the registers.
PRODUCTS: dict[int, dict[tuple[int, int], tuple[Any, ...]]] = {
    4: {
        # A matrix of more rows than columns follows a norm, whose work 16 rows share.
        (4096, 4096): (8, 4096, 1, 1, (0, 0), 4, 1),
        (4096, 14336): (4, 2048, 1, 1, (0, 0), 2, 1, 96),
        (6144, 4096): (16, 2048, 1, 1, (0, 0), 2, 1),
        (28672, 4096): (16, 4096, 1, 1, (0, 0), 4, 1),
    },
    8: {
        (1024, 2048): (8, 2048, 1, 1, (0, 0), 4, 1),
        (2048, 512): (4, 512, 1, 1, (0, 0), 1, 1, 96),
        (2048, 4096): (4, 4096, 1, 1, (0, 0), 8, 1),
        (4096, 4096): (16, 4096, 1, 1, (0, 0), 8, 1),
        (4096, 14336): (4, 1024, 1, 1, (0, 0), 2, 1),
        (5120, 2048): (8, 2048, 1, 1, (0, 0), 4, 1, 96),
        (5120, 6144): (4, 1024, 1, 1, (0, 12288), 2, 1),
        (5120, 17408): (4, 1024, 1, 1, (0, 0), 2, 1),
        (6144, 4096): (8, 1024, 1, 1, (0, 0), 2, 1),
        (6144, 5120): (8, 1024, 1, 1, (4096, 0), 2, 1),
        (8192, 5120): (4, 512, 1, 1, (512, 0), 1, 1, 96),
        (12288, 2048): (4, 512, 1, 1, (0, 0), 1, 1),
        (16384, 5120): (4, 512, 1, 1, (0, 8192), 1, 1),
        (28672, 4096): (4, 512, 1, 1, (0, 8192), 1, 1, 96),
        (34816, 5120): (8, 512, 1, 1, (0, 16384), 1, 1),
        (128256, 4096): (4, 512, 1, 1, (0, 8192), 1, 1, 96),
    },
    12: {
        (4096, 4096): (4, 1024, 1, 1, (0, 12288), 2, 1),
        (4096, 14336): (4, 1024, 1, 1, (0, 0), 2, 1),
        (6144, 4096): (4, 512, 1, 1, (0, 0), 1, 1),
        (28672, 4096): (4, 512, 1, 1, (0, 8192), 1, 1, 104),
    },
}


def piece(format: Format) -> int:
    """The columns of a row that a thread takes at a time: a load's worth, with one scale."""
    return max(8, min(format.span, 32 if BITS[format.code] == 4 else 16))


def fitted(tile: dict[str, int], format: Format) -> dict[str, int]:
    """Gives each thread one piece of a row, and fewer weights where each has its own scale."""
    tile = dict(tile)
    most = tile.pop("maxnreg", None)
    columns = min(tile["COLUMNS"], 32 * piece(format) * tile["num_warps"])
    rows = tile["ROWS"] if format.span >= 8 else 4
    warps = max(1, columns // (32 * piece(format)))
    tile = tile | {"ROWS": rows, "COLUMNS": columns, "num_warps": warps}
    # With no bound, ptxas spills a few registers to get under 128.
    # With 168 registers three programs of four warps share a multiprocessor. Fewer are enough only
    # where a whole piece has one scale.
    if rows > 8:
        return tile | register_limit(255) if format.skew else tile
    return tile | register_limit(most if most and format.span >= 16 else 168)
