"""The tables of `tiles.product` for narrow weights.

They are the best found on an H100, or a neighbour where that spills registers in some format.
`_MANY` was timed with int4 alone.
"""

from typing import Any

import torch

from graphfence.inference.kernels.linear.formats import BITS, Format

_MANY = {
    (4096, 4096): (16, 512, 4, 0, (512, 0), 4, 3),
    (4096, 14336): (16, 512, 4, 0, (4096, 0), 4, 3),
    (28672, 4096): (32, 256, 4, 0, (512, 0), 4, 3),
}
# By a weight's bits, the batch size and the weight's (rows, columns). An eighth number bounds the
# registers.
PRODUCTS: dict[int, dict[int, dict[tuple[int, int], tuple[Any, ...]]]] = {
    4: {
        # A matrix of more rows than columns follows a norm, whose work 16 rows share.
        1: {
            (4096, 4096): (8, 4096, 1, 1, (0, 0), 4, 1),
            (4096, 14336): (4, 2048, 1, 1, (0, 0), 2, 1, 96),
            (6144, 4096): (16, 2048, 1, 1, (0, 0), 2, 1),
            (28672, 4096): (16, 4096, 1, 1, (0, 0), 4, 1),
        },
        8: {
            (4096, 4096): (16, 1024, 8, 0, (1024, 0), 8, 3),
            (28672, 4096): (32, 256, 4, 0, (1024, 0), 4, 4),
        },
        32: _MANY,
    },
    8: {
        1: {
            (4096, 4096): (16, 4096, 1, 1, (0, 0), 8, 1),
            (4096, 14336): (4, 1024, 1, 1, (0, 0), 2, 1),
            (6144, 4096): (8, 1024, 1, 1, (0, 0), 2, 1),
            (28672, 4096): (4, 512, 1, 1, (0, 8192), 1, 1, 96),
        },
        8: {
            (4096, 4096): (16, 1024, 8, 0, (2048, 0), 8, 3),
            (6144, 4096): (16, 512, 4, 0, (1024, 0), 4, 3),
            (28672, 4096): (32, 256, 4, 0, (512, 0), 4, 4),
        },
        32: _MANY,
    },
    12: {
        1: {
            (4096, 4096): (4, 1024, 1, 1, (0, 12288), 2, 1),
            (4096, 14336): (4, 1024, 1, 1, (0, 0), 2, 1),
            (6144, 4096): (4, 512, 1, 1, (0, 0), 1, 1),
            (28672, 4096): (4, 512, 1, 1, (0, 8192), 1, 1, 104),
        },
        8: {
            (4096, 4096): (16, 512, 4, 0, (0, 8192), 4, 4),
            (4096, 14336): (16, 1024, 8, 0, (1024, 0), 8, 3),
            (6144, 4096): (16, 512, 4, 0, (512, 0), 4, 3),
            (28672, 4096): (32, 256, 4, 0, (512, 0), 4, 3, 128),
        },
        32: _MANY,
    },
}


def piece(format: Format) -> int:
    """The columns of a row that a thread takes at a time: a load's worth, with one scale."""
    return max(8, min(format.span, 32 if BITS[format.code] == 4 else 16))


def fitted(tile: dict[str, int], vectors: int, format: Format) -> dict[str, int]:
    """Gives each thread one piece of a row, and fewer weights where each has its own scale."""
    tile = dict(tile)
    most = tile.pop("maxnreg", None)
    if vectors > 1 and format.span < 8:
        return tile | {"ROWS": 16, "COLUMNS": 128} | _registers(255)
    if vectors > 1:
        return tile | _registers(most)
    columns = min(tile["COLUMNS"], 32 * piece(format) * tile["num_warps"])
    rows = tile["ROWS"] if format.span >= 8 else 4
    warps = max(1, columns // (32 * piece(format)))
    tile = tile | {"ROWS": rows, "COLUMNS": columns, "num_warps": warps}
    # With 168 registers three programs of four warps share a multiprocessor. Fewer are enough only
    # where a whole piece has one scale.
    if rows > 8:
        return tile | _registers(255) if format.skew else tile
    return tile | _registers(most if most and format.span >= 16 else 168)


def _registers(most: int | None) -> dict[str, int]:
    """With no bound, ptxas spills a few to get under 128. ROCm refuses the keyword."""
    return {"maxnreg": most} if most and torch.version.hip is None else {}
