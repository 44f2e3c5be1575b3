"""What `matvec` does with a narrow matrix."""

import triton
import triton.language as tl

from graphfence.inference.kernels.tuned.dependent import release_next
from graphfence.inference.kernels.tuned.weights import (
    DROP,
    Operand,
    as_scales,
    as_zeros,
    lifts,
    load_scales,
    load_words,
    raw_codes,
    scaled,
)


@triton.jit
def first_tile(
    weight: Operand,
    rows: tl.tensor,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    HOLDS: tl.constexpr,
    AHEAD: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tuple:
    release_next(PDL)
    if HOLDS:
        held = (
            load_words(weight, rows, 0, K, COLUMNS),
            load_scales(weight, rows, 0, K, COLUMNS, weight.SPAN),
        )
    else:
        held = 0.0  # type: ignore[assignment]
    return held


@triton.jit
def times_vector(
    held: tl.tuple,
    weight: Operand,
    rows: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    eps: float,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Scale and zero stay out of the inner sum: a span gives `s * (sum(q * x) - z * sum(x))`."""
    ROWS: tl.constexpr = rows.shape[0]
    SPAN: tl.constexpr = weight.SPAN
    SPANS: tl.constexpr = COLUMNS // SPAN
    sums = tl.zeros([ROWS, SPANS], tl.float32)
    squares = tl.zeros([1, SPANS], tl.float32)
    words, factors = held
    for start in range(0, K, COLUMNS):
        # The next tile is under way while this one is multiplied.
        next_words = load_words(weight, rows, start + COLUMNS, K, COLUMNS)
        next_factors = load_scales(weight, rows, start + COLUMNS, K, COLUMNS, SPAN)
        columns = start + tl.arange(0, COLUMNS)[None, :]
        vector = tl.load(x + columns, mask=columns < K, other=0.0).to(tl.float32)
        if norm is not None:
            squares += _by_span(vector * vector, SPAN)
            vector *= tl.load(norm + columns, mask=columns < K, other=0.0).to(tl.float32)
        if weight.CODE == "native fp8":
            partial = _by_span(raw_codes(weight, words) * vector, SPAN)
        else:
            lifted = vector * lifts(weight, COLUMNS)
            partial = _by_span(raw_codes(weight, words) * lifted, SPAN) * DROP
        if weight.zeros is not None:
            partial -= as_zeros(factors[1]) * _by_span(vector, SPAN)
        elif weight.MIDDLE:
            partial -= weight.MIDDLE * _by_span(vector, SPAN)
        sums += partial * as_scales(factors[0])
        words, factors = next_words, next_factors
    product = tl.sum(sums, 1)
    if weight.CODE == "lossless":
        places, missing = _outliers(weight, rows)
        found = tl.load(x + places).to(tl.float32)
        if norm is not None:
            found *= tl.load(norm + places).to(tl.float32)
        product += tl.sum(missing * found, 1)
    if norm is not None:
        product *= tl.rsqrt(tl.sum(squares, 1) / K + eps)
    return product[None, :]


@triton.jit
def _by_span(tile: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.reshape(tile, [tile.shape[0], tile.shape[1] // SPAN, SPAN]), 2)


@triton.jit
def _outliers(weight: Operand, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[rows, room]: each one's column, and what it adds to the number that its code makes."""
    places = tl.arange(0, triton.next_power_of_2(weight.OUTLIERS))[None, :]
    starts = weight.outliers + rows[:, None] * weight.OUTLIERS
    outliers = tl.load(starts + places, mask=places < weight.OUTLIERS, other=0)
    counted = (places + 1).to(tl.float32) / 128 * tl.load(weight.scales + rows)[:, None]
    values = (outliers & -65536).to(tl.float32, bitcast=True)
    return outliers & 65535, tl.where(outliers == 0, 0.0, values - counted)


@triton.jit
def times_batch(
    weight: Operand,
    rows: tl.tensor,
    vectors: tl.tensor,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICES: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = rows.shape[0]
    VECTORS: tl.constexpr = vectors.shape[0]
    WIDTH: tl.constexpr = COLUMNS // SLICES
    if SLICES == 1:
        product = tl.zeros([ROWS, VECTORS], tl.float32)
        members, offsets = vectors[None, :], tl.arange(0, COLUMNS)[:, None]
    else:
        product = tl.zeros([SLICES, ROWS, VECTORS], tl.float32)
        members = vectors[None, None, :]
        offsets = tl.arange(0, SLICES)[:, None, None] * WIDTH + tl.arange(0, WIDTH)[None, :, None]
    for start in range(0, K, COLUMNS):
        words = load_words(weight, rows, start, K, COLUMNS)
        tile = scaled(weight, words, rows, start, K, COLUMNS, 32).to(weight.DTYPE)
        if SLICES > 1:
            tile = tl.permute(tl.reshape(tile, [ROWS, SLICES, WIDTH]), [1, 0, 2])
        columns = start + offsets
        product = tl.dot(tile, tl.load(members + columns, mask=columns < K, other=0.0), product)
    if SLICES > 1:
        product = tl.sum(product, 0)
    if weight.CODE == "lossless":
        places, missing = _outliers(weight, rows)
        wanted = (missing != 0)[:, :, None]
        found = tl.load(vectors[None, None, :] + places[:, :, None], mask=wanted, other=0.0)
        product += tl.sum(missing[:, :, None] * found.to(tl.float32), 1)
    return tl.trans(product)
