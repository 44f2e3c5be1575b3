"""The tables of `tiles.product` for narrow weights.

They come from registers and instruction counts, not from timing. `benchmarks/tune_tiles.py`
searches the alternatives.
"""

import torch

from graphfence.inference.kernels.formats import BITS, Format

_BATCHES = {
    8: {
        (4096, 4096): (16, 512, 4, 0, (2048, 0, 0), 4, 4),
        (28672, 4096): (64, 128, 1, 0, (0, 0, 0), 4, 4),
    },
    32: {
        (4096, 4096): (32, 256, 1, 0, (2048, 0, 0), 8, 3),
        (28672, 4096): (64, 128, 1, 0, (0, 0, 0), 4, 4),
    },
}
# By a weight's bits, the batch size and the weight's (rows, columns).
PRODUCTS = {
    4: {
        # A matrix of more rows than columns follows a norm, whose work 16 rows share.
        1: {
            (4096, 4096): (8, 2048, 1, 1, (2048, 0, 0), 2, 1),
            (4096, 14336): (8, 2048, 1, 1, (8192, 0, 0), 2, 1),
            (6144, 4096): (16, 4096, 1, 1, (0, 0, 0), 4, 1),
            (28672, 4096): (16, 4096, 1, 1, (0, 0, 0), 4, 1),
        },
        **_BATCHES,
    },
    8: {1: {(4096, 4096): (8, 2048, 1, 1, (4096, 0, 0), 4, 1)}, **_BATCHES},
    12: {1: {(4096, 4096): (8, 2048, 1, 1, (2048, 0, 0), 4, 1)}, **_BATCHES},
}


def piece(format: Format) -> int:
    """The columns of a row that a thread takes at a time: a load's worth, with one scale."""
    return max(8, min(format.span, 32 if BITS[format.code] == 4 else 16))


def fitted(tile: dict[str, int], vectors: int, format: Format) -> dict[str, int]:
    """Gives each thread one piece of a row, and fewer weights where each has its own scale."""
    if vectors > 1:
        return tile | {"COLUMNS": 128} | _registers(255) if format.span < 8 else tile
    columns = min(tile["COLUMNS"], 32 * piece(format) * tile["num_warps"])
    rows = tile["ROWS"] if format.span >= 8 else 4
    warps = max(1, columns // (32 * piece(format)))
    # With 168 registers three programs of four warps share a multiprocessor.
    bound = _registers(168) if rows <= 8 else {}
    return tile | {"ROWS": rows, "COLUMNS": columns, "num_warps": warps} | bound


def _registers(most: int) -> dict[str, int]:
    """With no bound, ptxas spills a few to get under 128. ROCm refuses the keyword."""
    return {"maxnreg": most} if torch.version.hip is None else {}
