"""The tiles that `tune_tiles.py` tries."""

import triton

from graphfence.inference.kernels import tiles
from graphfence.inference.kernels.batch import SMALL_BATCH
from graphfence.inference.kernels.experts import tiles as expert_tiles
from graphfence.inference.kernels.latent import tiles as latent_tiles
from graphfence.inference.kernels.linear import gemm_tiles, quantized_tiles
from graphfence.inference.kernels.linear.gemm_tiles import GemmTile

# rows, columns, warps
VECTOR = [
    *[(4, 512, 1), (8, 512, 2), (16, 512, 4), (4, 1024, 2), (4, 1024, 4), (8, 1024, 4)],
    *[(2, 2048, 2), (2, 2048, 4), (4, 2048, 4), (4, 2048, 8), (8, 2048, 4), (8, 2048, 8)],
    *[(16, 2048, 8), (2, 4096, 4), (2, 4096, 8), (4, 4096, 4), (4, 4096, 8), (8, 4096, 8)],
    *[(8, 4096, 16), (2, 8192, 8), (4, 8192, 8), (4, 8192, 16)],
]
# rows, columns, slices, warps, stages
BATCH = [
    *[(16, 256, 4, 4, 4), (16, 256, 4, 4, 6), (16, 512, 4, 4, 3), (16, 512, 4, 4, 5)],
    *[(16, 512, 1, 4, 4), (32, 256, 4, 4, 4), (32, 256, 1, 4, 4), (32, 512, 1, 4, 4)],
    *[(64, 128, 1, 4, 4), (64, 128, 1, 4, 6), (64, 256, 1, 4, 4), (128, 128, 1, 8, 3)],
    *[(16, 512, 8, 8, 4), (16, 1024, 8, 8, 2), (16, 1024, 8, 8, 4), (16, 2048, 8, 8, 1)],
]
# rows, columns for each thread, warps
QUANTIZED_VECTOR = [
    *[(4, 32, 1), (4, 32, 2), (4, 32, 4), (4, 32, 8), (8, 32, 1), (8, 32, 2), (8, 32, 4)],
    *[(8, 32, 8), (16, 16, 1), (16, 16, 4), (16, 32, 2), (16, 32, 4), (16, 16, 8), (2, 32, 4)],
]
# rows, columns, warps, stages
FEW_QUANTIZED = [
    *[(32, 256, 2, 4), (64, 128, 4, 5), (64, 256, 4, 2), (64, 256, 4, 3), (64, 256, 4, 4)],
    *[(128, 128, 4, 4), (128, 256, 4, 3)],
]
# rows, columns, tokens, warps, stages
MANY_QUANTIZED = [
    *[(64, 128, 64, 4, 4), (64, 256, 64, 4, 3), (128, 128, 64, 4, 4), (128, 128, 64, 8, 4)],
    *[(64, 128, 128, 4, 4), (128, 128, 128, 4, 3), (128, 128, 128, 8, 4), (256, 128, 128, 8, 4)],
]
# For how many programs the columns are split.
PROGRAMS = (132, 264, 528, 1056)
# rows, columns, slices, warps, stages
FEW_WHOLE = [
    *[(16, 256, 1, 1, 6), (16, 512, 1, 1, 4), (16, 512, 1, 2, 4), (32, 256, 1, 2, 5)],
    *[(32, 512, 1, 2, 3), (64, 128, 1, 4, 4), (64, 128, 1, 4, 6), (64, 256, 1, 4, 3)],
    *[(64, 256, 1, 4, 5), (32, 512, 1, 2, 4), (32, 512, 1, 2, 2), (32, 1024, 1, 2, 2)],
    *[(16, 1024, 1, 1, 3), (16, 512, 1, 1, 3), (64, 512, 1, 4, 3), (32, 256, 1, 2, 3)],
    *[(16, 512, 1, 1, 5), (16, 256, 1, 1, 8), (16, 1024, 1, 1, 2), (64, 256, 1, 4, 6)],
    *[(16, 512, 1, 1, 7), (32, 512, 1, 2, 5), (16, 1024, 1, 1, 4), (64, 128, 1, 4, 10)],
]
FEW_CHUNKED = [
    *[(16, 128, 4, 4, 3), (16, 128, 4, 4, 5), (16, 64, 4, 4, 6), (16, 128, 8, 8, 3)],
    *[(16, 64, 8, 8, 4), (16, 256, 4, 4, 3), (32, 128, 4, 4, 4), (32, 128, 8, 8, 3)],
    *[(16, 128, 4, 4, 4), (16, 128, 4, 4, 6), (16, 128, 2, 2, 6), (16, 256, 2, 2, 4)],
    *[(16, 256, 4, 4, 2), (16, 256, 2, 2, 5), (32, 128, 4, 4, 6), (32, 256, 4, 4, 3)],
]
# rows, columns, vectors, warps, stages
SOME_EXACT = [
    *[(32, 256, 32, 4, 4), (32, 128, 64, 4, 6), (64, 128, 32, 4, 6), (64, 256, 32, 4, 4)],
    *[(64, 128, 64, 4, 3), (64, 128, 64, 4, 6), (128, 128, 64, 8, 3), (128, 64, 64, 4, 4)],
]
MANY_EXACT = [
    *[(64, 128, 64, 4, 3), (64, 128, 64, 4, 6), (64, 64, 128, 4, 4), (64, 128, 128, 8, 4)],
    *[(128, 64, 64, 8, 4), (128, 128, 64, 8, 4), (128, 64, 128, 8, 3), (128, 64, 128, 8, 6)],
    *[(128, 128, 128, 8, 3), (128, 64, 256, 8, 4), (256, 64, 128, 8, 4)],
]
# See `prefetch`. A tile is first tried with a few, and the best tiles with all.
FEW_EARLY = [(0, 0), (1024, 0)]
EARLY = [*FEW_EARLY, (2048, 0), (4096, 0), (512, 0), (0, 8192), (0, 12288), (0, 16384), (0, 24576)]
# members, tokens, warps
LONE = [
    *[(1, 256, 8), (1, 256, 16), (1, 128, 4), (1, 128, 8), (1, 128, 16), (1, 64, 4), (1, 64, 8)],
    *[(2, 256, 16), (2, 128, 8), (2, 128, 16), (2, 64, 4), (2, 64, 8), (4, 128, 8), (4, 128, 16)],
    *[(4, 64, 4), (4, 64, 8)],
]
# tokens, warps, stages, holds
FEW_DECODES = [
    *[(256, 8, 1, 1), (256, 4, 1, 1), (128, 4, 1, 1), (128, 4, 3, 1), (64, 4, 3, 1)],
    *[(64, 4, 3, 0), (64, 4, 5, 0), (128, 4, 3, 0), (64, 2, 3, 0), (32, 2, 3, 0)],
]
MANY_DECODES = [(64, 2, 3, 0), (64, 4, 3, 0), (32, 2, 3, 0), (32, 1, 3, 0)]
# queries, tokens, warps, stages
PREFILLS = [
    *[(128, 64, 8, 3), (128, 64, 4, 3), (128, 128, 8, 3), (128, 64, 8, 5), (128, 32, 4, 3)],
    *[(64, 64, 4, 2), (64, 64, 4, 3), (64, 64, 4, 5), (64, 32, 4, 3), (64, 128, 4, 3)],
]
# queries, tokens, warps, stages
LATENTS = [
    *[(16, 16, 4, 3), (16, 32, 4, 3), (16, 32, 8, 3), (16, 64, 8, 2), (16, 64, 8, 3)],
    *[(32, 32, 8, 3), (32, 32, 8, 5), (32, 64, 8, 3), (64, 32, 8, 3), (64, 32, 8, 5)],
    *[(64, 64, 8, 2), (64, 64, 8, 3), (16, 16, 8, 2)],
]
# outputs, warps, registers
BY_HEAD = [(16, 2, 255), (16, 4, 168), (32, 4, 168), (64, 8, 128)]
# outputs, inputs, warps
LONE_BY_HEAD = [(4, 256, 1), (8, 256, 4), (16, 512, 4), (16, 64, 4), (32, 64, 4), (32, 32, 2)]
# rows, columns, warps
LONE_EXPERTS = [
    *[(1, 256, 1), (2, 256, 1), (4, 256, 1), (1, 1024, 1), (2, 1024, 1), (4, 1024, 1)],
    *[(8, 1024, 1), (2, 1024, 4), (4, 1024, 4), (2, 2048, 4), (4, 2048, 2), (4, 2048, 4)],
    *[(8, 2048, 2), (8, 2048, 4), (8, 2048, 8), (8, 4096, 4), (16, 4096, 4)],
    *[(2, 512, 1), (4, 512, 1), (4, 1024, 2), (8, 1024, 2)],
]
# rows, columns, tokens, warps, stages
GROUPED = [
    *[(64, 256, 8, 4, 3), (64, 128, 16, 4, 4), (128, 128, 16, 4, 4), (64, 128, 32, 4, 4)],
    *[(128, 128, 32, 4, 4), (64, 128, 64, 4, 4), (128, 128, 64, 4, 3), (128, 128, 128, 8, 3)],
]


def named(names, found):
    return [dict(zip(names, tile, strict=True)) for tile in found]


def plain(columns, batch):
    if batch > 1:
        found = [
            (r, c, s, holds, FEW_EARLY[0], *rest) for r, c, s, *rest in BATCH for holds in (0, 1)
        ]
    else:
        found = [
            (r, c, 1, 1, FEW_EARLY[0], w, 1) for r, c, w in VECTOR if columns / 8 <= c < 2 * columns
        ]
    return named(tiles.NAMES, found)


def gemm(batch, rows, columns, tokens, *rest, **more):
    tokens = min(tokens, max(8, triton.next_power_of_2(batch)))
    return GemmTile(rows, columns, tokens, *rest, **more)._asdict()


def quantized(format, batch):
    if batch > 1:
        shapes = (
            MANY_QUANTIZED if batch > 32 else [(r, c, 32, w, s) for r, c, w, s in FEW_QUANTIZED]
        )
        return [gemm(batch, *shape, programs) for shape in shapes for programs in PROGRAMS]
    piece = quantized_tiles.piece(format)
    shapes = sorted({(rows, 32 * min(each, piece) * w, w) for rows, each, w in QUANTIZED_VECTOR})
    found = [(r, c, 1, 1, FEW_EARLY[0], w, 1) for r, c, w in shapes if c < 2 * format.columns]
    fitted = [quantized_tiles.fitted(tile, format) for tile in named(tiles.NAMES, found)]
    return fitted + [tile | {"maxnreg": 96} for tile in fitted if tile["ROWS"] <= 8]


def exact(matrix, batch):
    if batch <= 16:
        few = FEW_CHUNKED if matrix.chunk else FEW_WHOLE
        return [gemm(batch, r, c, 16, *rest, slices=s) for r, c, s, *rest in few]
    # A chunked sum has a float64 beside each float32, and they must fit into registers.
    return [
        gemm(batch, rows, columns, tokens, warps, stages)
        for rows, columns, tokens, warps, stages in (SOME_EXACT if batch <= 64 else MANY_EXACT)
        if not matrix.chunk or rows * tokens <= 2048 * warps
    ]


def memory(matrix):
    return tiles.shared_memory(matrix.packed.device)


def current(matrix, batch):
    if matrix.exact:
        kind = gemm_tiles.kind_of(matrix.packed, "natural", True, matrix.chunk)
        return [gemm_tiles.dense_tile(kind, matrix.packed, batch)._asdict()]
    vectors = 1 if batch == 1 else max(8, triton.next_power_of_2(batch))
    return [tiles.product(*matrix.shape, vectors, memory(matrix), matrix.format)]


def experts(matrix, gated, batch):
    if batch > 1:
        return [GemmTile(*tile)._asdict() for tile in GROUPED]
    return [
        quantized_tiles.fitted(tile, matrix.format) if matrix.format else tile
        for tile in named(expert_tiles.BATCH_ONE_NAMES, LONE_EXPERTS)
        if tile["ROWS"] > gated and matrix.shape[1] / 8 <= tile["COLUMNS"] < 2 * matrix.shape[1]
    ]


def dense_matrices(decoder):
    declared = decoder.spec.matrices(decoder.shard).items()
    dense = (name for name, each in declared if each.role not in ("experts", "absorbed"))
    return [decoder.get_submodule(name) for name in dense if name.startswith("layers.")]


def candidates(decoder, kind, batch):
    """By what `tune_tiles.follow_chosen` looks up."""
    if kind == "latent":
        by_head = named(("BLOCK", "num_warps", "maxnreg"), BY_HEAD)
        if batch == 1:
            by_head = named(latent_tiles.BY_HEAD_NAMES[1:], LONE_BY_HEAD)
        found = {("by head", along_inputs): by_head for along_inputs in (False, True)}
        return {kind: named(latent_tiles.ATTENTION_NAMES, LATENTS), **found}
    if kind == "experts":
        layer = decoder.layers[-1]
        matrices = {True: layer.experts.gate_up, False: layer.experts.down}
        return {("gated", key): experts(m, key, batch) for key, m in matrices.items()}
    if kind == "prefill":
        return {kind: named(("QUERIES", "TOKENS", "num_warps", "num_stages"), PREFILLS)}
    if kind == "lone":
        found = [
            (*tile, most) for tile in LONE for most in (128, 168, 255) if most * tile[2] <= 2048
        ]
        return {kind: named(("MEMBERS", "TOKENS", "num_warps", "maxnreg"), found)}
    if kind == "decode":
        shapes = MANY_DECODES if batch > SMALL_BATCH else FEW_DECODES
        counts = (64,) if batch > SMALL_BATCH else (16, 32) if batch == 1 else (32,)
        found = [(*tile, splits) for tile in shapes for splits in counts]
        return {kind: named(("TOKENS", "num_warps", "num_stages", "HOLDS", "SPLITS"), found)}
    matrices = [decoder.embedding] if kind == "head" else dense_matrices(decoder)
    if kind == "early":
        return {m.shape: current(m, batch) for m in matrices}
    if decoder.spec.exact:
        return {m.shape: exact(m, batch) for m in matrices}
    return {
        m.shape: quantized(m.format, batch) if m.format else plain(m.shape[1], batch)
        for m in matrices
    }
