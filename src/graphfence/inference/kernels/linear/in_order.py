"""A product whose bits do not follow its tile, and so not the batch or the shard.

Tensor cores add 16 columns at a time to a running sum. Every tile goes through the columns from
left to right, so every tile makes the same additions.
"""

import triton
import triton.language as tl

from graphfence.inference.kernels.fixed_point import fixed
from graphfence.inference.kernels.linear.weights import Operand, load_tile, tile_scales


@triton.jit
def ordered_tile(
    weight: Operand,
    rows: tl.tensor,
    start: int,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    factors: tl.tuple,
    ORDERED: tl.constexpr = True,
) -> tl.tensor:
    """`load_tile`, for a product that keeps neighbouring columns together.

    Where Triton sees that a small tile was unpacked from bytes, it deals 32 columns to two
    instructions in turns. It does not look past a reduction, not even one of a single element.
    """
    tile = load_tile(weight, rows, start, K, COLUMNS, factors)
    if ORDERED and weight.CODE != "plain":
        tile = tl.sum(tile[:, :, None], 2)
    return tile


@triton.jit
def _step(
    weight: Operand,
    rows: tl.tensor,
    vectors: tl.tensor,
    real: tl.tensor,
    start: int,
    stop: int,
    product: tl.tensor,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Adds the products of a tile of columns, as far as those are before `stop`.

    Vectors that are not `real` are not read: all programs would ask for the same lines at once.
    """
    factors = tile_scales(weight, rows, start, K, COLUMNS, min(CHUNK & -CHUNK, COLUMNS))
    tile = ordered_tile(weight, rows, start, K, COLUMNS, factors)
    columns = start + tl.arange(0, COLUMNS)
    places = vectors[None, :] + columns[:, None]
    if K % COLUMNS == 0 and CHUNK % COLUMNS == 0:
        x = tl.load(places, mask=real[None, :], other=0.0)
    else:
        x = tl.load(places, mask=real[None, :] & (columns < stop)[:, None], other=0.0)
    if CHUNK % COLUMNS != 0:
        tile = tl.where((columns < stop)[None, :], tile, 0.0)
    return tl.dot(tile, x, product)


@triton.jit
def whole_product(
    weight: Operand,
    rows: tl.tensor,
    vectors: tl.tensor,
    real: tl.tensor,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """float32 [vectors, rows], where no other rank has any of the columns."""
    product = tl.zeros([rows.shape[0], vectors.shape[0]], tl.float32)
    for start in range(0, K, COLUMNS):
        product = _step(weight, rows, vectors, real, start, K, product, K, COLUMNS, COLUMNS)
    return tl.trans(product)


@triton.jit
def chunked_product(
    weight: Operand,
    rows: tl.tensor,
    vectors: tl.tensor,
    real: tl.tensor,
    scale: float,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Fixed-point [vectors, rows]: the sum of a term for each `CHUNK` columns."""
    STEPS: tl.constexpr = (CHUNK + COLUMNS - 1) // COLUMNS
    product = tl.zeros([rows.shape[0], vectors.shape[0]], tl.float32)
    total = tl.zeros(product.shape, tl.float64)
    # One loop, because only the innermost has its loads run ahead.
    for step in range((K + CHUNK - 1) // CHUNK * STEPS):
        first = step // STEPS * CHUNK
        start = step * COLUMNS if CHUNK % COLUMNS == 0 else first + step % STEPS * COLUMNS
        stop = K if CHUNK % COLUMNS == 0 else tl.minimum(first + CHUNK, K)
        product = _step(weight, rows, vectors, real, start, stop, product, K, COLUMNS, CHUNK)
        if STEPS == 1 or step % STEPS == STEPS - 1:
            total += fixed(product, scale)
            product = tl.zeros(product.shape, tl.float32)
    return tl.trans(total)


@triton.jit
def sliced_product(
    weight: Operand,
    rows: tl.tensor,
    vectors: tl.tensor,
    real: tl.tensor,
    scale: float,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    SLICES: tl.constexpr,
) -> tl.tensor:
    """`chunked_product` where the output is one warp's tile: `SLICES` warps take a chunk each.

    The weights are plain, and `COLUMNS` divides `CHUNK`.
    """
    STEPS: tl.constexpr = CHUNK // COLUMNS
    starts = weight.data + rows.to(tl.int64)[None, :, None] * K
    offsets = tl.arange(0, SLICES)[:, None] * CHUNK + tl.arange(0, COLUMNS)[None, :]
    product = tl.zeros([SLICES, rows.shape[0], vectors.shape[0]], tl.float32)
    total = tl.zeros(product.shape, tl.float64)
    for step in range(tl.cdiv(K, SLICES * CHUNK) * STEPS):
        columns = step // STEPS * (SLICES * CHUNK) + step % STEPS * COLUMNS + offsets
        inside = (columns < K) | (K % (SLICES * CHUNK) == 0)
        tile = tl.load(starts + columns[:, None, :], mask=inside[:, None, :], other=0.0)
        places = vectors[None, None, :] + columns[:, :, None]
        x = tl.load(places, mask=real[None, None, :] & inside[:, :, None], other=0.0)
        product = tl.dot(tile, x, product)
        if STEPS == 1 or step % STEPS == STEPS - 1:
            total += fixed(product, scale)
            product = tl.zeros(product.shape, tl.float32)
    return tl.trans(tl.sum(total, 0))
