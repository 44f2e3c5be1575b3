"""The GEMM's tile sizes: the fastest found on Hopper. `benchmarks/tune_tiles.py` searches them.

A tile of few rows reads the activations many times, and from about 64 tokens L2 bounds the speed.
Time a small batch inside a step: programs that start early crowd onto the multiprocessors that are
free first, so a few large programs that use little shared memory end up unevenly spread.
Under `--exact`, no choice here changes a result.
"""

from math import inf
from typing import NamedTuple

from triton import next_power_of_2

from graphfence.inference.kernels import dependent_launch, tiles
from graphfence.inference.kernels.linear.formats import BITS, Packed


class GemmTile(NamedTuple):
    rows: int
    columns: int
    tokens: int
    warps: int
    stages: int
    # The columns are split until the grid has about this many programs. 0 never splits them.
    programs: int = 0
    # The two distances of `prefetch`.
    prefetch: tuple[int, int] = (0, 0)
    # For a fixed-point sum: the warps that take a chunk each.
    slices: int = 1
    registers: int | None = None


T = GemmTile
_QKV, _GATE_UP, _DOWN, _HEAD = (6144, 4096), (28672, 4096), (4096, 14336), (128256, 4096)
_OUT, _EARLY = (4096, 4096), (512, 0)
# By `kind_of`, by a bound on the tokens, and by the weight's shape, of which the nearest counts.
DENSE = {
    "4 bits": {
        8: {_QKV: T(64, 256, 8, 4, 3, 1056), _GATE_UP: T(32, 256, 8, 2, 4, 1056, _EARLY)},
        16: {_QKV: T(64, 256, 16, 4, 3, 528)},
        32: {_QKV: T(64, 256, 32, 4, 3, 528), _GATE_UP: T(128, 256, 32, 4, 3, 264)},
        64: {_QKV: T(128, 128, 64, 4, 4, 264), _DOWN: T(64, 256, 64, 4, 3, 132)},
        inf: {_QKV: T(128, 128, 128, 4, 3, 132), _GATE_UP: T(256, 128, 128, 8, 4, 132)},
    },
    "8 bits": {
        8: {
            _QKV: T(64, 128, 8, 4, 5, 528, _EARLY),
            _GATE_UP: T(64, 256, 8, 4, 2, 1056, _EARLY),
            _DOWN: T(64, 256, 8, 4, 3, 528, _EARLY),
        },
        32: {_QKV: T(64, 256, 32, 4, 3, 264, _EARLY), _GATE_UP: T(128, 256, 32, 4, 3, 264)},
        64: {_QKV: T(64, 128, 64, 4, 4, 264, _EARLY), _GATE_UP: T(128, 128, 64, 4, 4, 264)},
        inf: {_QKV: T(128, 64, 128, 8, 4, 264, registers=128)},
    },
    "lossless": {
        16: {_QKV: T(64, 256, 16, 4, 3, 264), _DOWN: T(64, 256, 16, 4, 3, 1056)},
        inf: {_QKV: T(64, 256, 64, 4, 3, 132), _GATE_UP: T(128, 128, 64, 4, 3, 264, _EARLY)},
    },
    "fp8": {
        32: {_QKV: T(64, 256, 32, 4, 4, 264, _EARLY)},
        64: {_QKV: T(64, 128, 64, 4, 5, 264, _EARLY), _GATE_UP: T(128, 128, 64, 8, 4, 264)},
        inf: {_QKV: T(64, 128, 128, 4, 4, 264)},
    },
    "natural": {inf: {_QKV: T(32, 128, 64, 4, 3, 528)}},
    "exact": {
        16: {
            _QKV: T(32, 512, 16, 2, 5, 0, (0, 8192)),
            _GATE_UP: T(16, 512, 16, 1, 4, 0, (0, 12288)),
            _HEAD: T(64, 256, 16, 4, 5, 0, _EARLY),
        },
        64: {_QKV: T(64, 128, 64, 4, 6, 0, (0, 16384)), _GATE_UP: T(64, 128, 64, 4, 3, 0, _EARLY)},
        256: {_QKV: T(128, 64, 128, 8, 6), _GATE_UP: T(128, 64, 256, 8, 4)},
        384: {_QKV: T(128, 64, 256, 8, 4), _GATE_UP: T(256, 64, 128, 8, 4)},
        inf: {_QKV: T(128, 64, 256, 8, 4)},
    },
    "fixed point": {
        16: {
            _OUT: T(16, 128, 16, 4, 5, 0, (0, 24576), slices=4),
            _DOWN: T(32, 128, 16, 4, 5, 0, (2048, 0), slices=4),
        },
        64: {_OUT: T(64, 128, 32, 4, 6, 0, (0, 12288)), _DOWN: T(64, 128, 32, 4, 6)},
        256: {_OUT: T(128, 128, 64, 8, 4)},
        inf: {_OUT: T(128, 64, 128, 8, 6)},
    },
}
_PLAIN_EXPERTS = {
    8: (T(64, 128, 16, 4, 4), T(64, 128, 16, 4, 4)),
    48: (T(128, 64, 32, 4, 4), T(128, 64, 32, 4, 4)),
    inf: (T(128, 64, 128, 8, 3), T(128, 64, 128, 8, 3)),
}
# By `kind_of` and by a bound on an expert's mean number of tokens: for gate and up, and for down.
GROUPED = {
    "4 bits": {
        2: (T(64, 256, 8, 4, 3), T(64, 256, 8, 4, 3)),
        8: (T(128, 128, 16, 4, 4), T(128, 128, 16, 4, 4)),
        16: (T(128, 128, 32, 4, 4), T(64, 128, 32, 4, 5)),
        inf: (T(128, 128, 64, 4, 3), T(128, 128, 64, 4, 3)),
    },
    "8 bits": {
        2: (T(64, 256, 8, 4, 3), T(128, 128, 8, 4, 4)),
        8: (T(64, 128, 16, 4, 4), T(128, 128, 16, 4, 4)),
        32: (T(128, 128, 32, 8, 4), T(128, 128, 32, 8, 4)),
        inf: (T(128, 64, 128, 8, 4, registers=128), T(128, 64, 128, 8, 4, registers=128)),
    },
    "lossless": {8: (T(64, 128, 16, 4, 3),) * 2, inf: (T(128, 128, 32, 8, 3),) * 2},
    "fp8": {
        2: (T(64, 256, 8, 4, 3), T(64, 128, 8, 4, 4)),
        32: (T(64, 128, 32, 4, 4), T(64, 128, 32, 4, 4)),
        inf: (T(128, 128, 64, 8, 4), T(64, 128, 64, 4, 4)),
    },
    "natural": _PLAIN_EXPERTS,
    "exact": _PLAIN_EXPERTS,
    "fixed point": _PLAIN_EXPERTS | {inf: (T(128, 64, 64, 8, 4),) * 2},
}


def kind_of(weight: Packed, loader: str, exact: bool, chunk: int) -> str:
    if exact:
        return "fixed point" if chunk else "exact"
    if loader != "shuffled" or weight.format is None:
        return loader
    return "lossless" if weight.format.code == "lossless" else f"{BITS[weight.format.code]} bits"


def dense_tile(kind: str, weight: Packed, tokens: int) -> GemmTile:
    tile = tiles.nearest(tiles.within(DENSE[kind], tokens), *weight.shape)
    if weight.format is not None and weight.format.code == "fp4":
        # Its small groups have many scales, which leave no registers for the sums of more tokens.
        tokens = min(tokens, 64)
    return tile._replace(tokens=min(tile.tokens, max(8, next_power_of_2(tokens))))


def grouped_tile(kind: str, tokens_per_expert: float, gated: bool) -> GemmTile:
    return tiles.within(GROUPED[kind], tokens_per_expert)[not gated]


def fitted(tile: GemmTile, weight: Packed, loader: str, chunk: int) -> GemmTile:
    """Cuts a tile down to the matrix, to its format's registers and to the card's shared memory."""
    format, size = weight.format, weight.dtype.itemsize
    least = 32 if loader == "natural" else 128
    columns = min(tile.columns, max(least, next_power_of_2(chunk or weight.shape[1])))
    if size == 4:
        # float32 does not run on tensor cores, so both operands are in registers.
        return GemmTile(rows=64, columns=32, tokens=16, warps=4, stages=3)
    if loader == "fp8" and format is not None and (format.group or format.input_group):
        # Each tile is scaled by itself.
        columns = 128
        if not _has_wgmma(weight):
            # For Ada, ptxas spills a register of the tile of 8 tokens under any bound.
            tile = tile._replace(tokens=max(16, tile.tokens))
    memory, stages = tiles.shared_memory(weight.device) - 4096, tile.stages
    if loader == "natural" and format is not None:
        # Its weights are float32 in registers, and then pass through shared memory.
        # With `orders`, each also has a scale and a zero of its own there.
        each_warp = 512 if format.orders else 1024
        columns = min(columns, max(32, each_warp * tile.warps // tile.rows))
        memory, stages = memory - 2 * tile.rows * columns, min(stages, 4)
    if loader == "shuffled" and not _has_wgmma(weight):
        # Warps then share rows, and each dequantizes more of them.
        tile = tile._replace(rows=min(tile.rows, 64), tokens=min(tile.tokens, 64), warps=4)
        columns = min(columns, 64 * 128 // tile.tokens)
    if not _has_wgmma(weight):
        # These cards hold both operands in registers. Left to itself, ptxas would spill a few of
        # a large tile's to fit one more program, for which their shared memory has little room.
        columns = min(columns, 256)
        tile = tile._replace(registers=255 if tile.tokens >= 64 else tile.registers)
    slices = tile.slices if format is None and chunk % columns == 0 else 1
    row_bytes = columns * (8 * size if format is None else BITS[format.code]) // 8
    if format is not None and format.group and loader != "natural":
        row_bytes += 8 * max(1, columns // format.span)
    stage = tile.rows * row_bytes + tile.tokens * columns * (1 if loader == "fp8" else size)
    stages = max(1, min(stages, memory // (stage * slices)))
    return tile._replace(columns=columns, stages=stages, slices=slices)


def column_run(tile: GemmTile, weight: Packed) -> int:
    """How many adjacent columns Triton gives a thread for this tile. Only the speed depends on it.

    It is 2 for Hopper's wgmma, which Triton uses for tiles of this size, and 4 for `mma.sync`.
    """
    is_large = tile.rows % 64 == 0 and tile.warps % 4 == 0 and tile.tokens >= 16
    return 2 if is_large and _has_wgmma(weight) else 4


def _has_wgmma(weight: Packed) -> bool:
    return dependent_launch.launch_options(weight.device)["PDL"]
