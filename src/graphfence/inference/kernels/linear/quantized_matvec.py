"""The mat-vec of one token with a quantized matrix: see `matvec`."""

import triton
import triton.language as tl

from graphfence.inference.kernels.linear.codes import (
    as_scales,
    as_zeros,
    lifts,
    raw_codes,
)
from graphfence.inference.kernels.linear.weights import (
    Operand,
    load_outliers,
    load_planes,
    load_scales,
    missing_from_codes,
    scale_places,
    scaled,
)

# From Triton 3.9 `tl.sum` adds in a tree, which takes more instructions and spills registers.
_SUMS_IN_A_TREE = tl.constexpr(tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9))


@triton.jit
def first_tile(
    weight: Operand, rows: tl.tensor, K: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    # What the end needs is asked for now: by then nothing else would be in flight.
    by_row = () if weight.GROUP else load_scales(weight, rows)
    outliers = 0
    if weight.CODE == "lossless":
        outliers = load_outliers(weight, rows, 0, triton.next_power_of_2(weight.OUTLIERS))
    return _load_pieces(weight, rows, 0, K, COLUMNS), by_row, outliers


@triton.jit
def _load_pieces(
    weight: Operand, rows: tl.tensor, start: int, K: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    PIECE: tl.constexpr = min(weight.PIECE, max(8, COLUMNS // 32))
    PIECES: tl.constexpr = COLUMNS // PIECE
    WORDS: tl.constexpr = PIECE // weight.EACH
    # Rows and pieces are one dimension. As two, Triton would spread a warp over the rows.
    firsts = start + tl.arange(0, rows.shape[0] * PIECES) % PIECES * PIECE
    starts = _each_piece(rows.to(tl.int64) * weight.STRIDE, PIECES) + firsts // weight.EACH
    places = tl.multiple_of(starts, WORDS)[:, None] + tl.arange(0, WORDS)[None, :]
    words = load_planes(weight, weight.data + places, (firsts < K)[:, None])
    # Scales that change inside a piece would not fit into registers beside the next tile.
    factors = ()
    if weight.GROUP and weight.SPAN >= 8:
        factors = load_scales(
            weight,
            tl.ravel(scale_places(weight, rows, start, K, COLUMNS, PIECE), can_reorder=False),
        )
    return words, factors


@triton.jit
def _each_piece(by_row: tl.tensor, PIECES: tl.constexpr) -> tl.tensor:
    return tl.reshape(
        tl.broadcast_to(by_row[:, None], by_row.shape[0], PIECES), by_row.shape[0] * PIECES
    )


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
    """A thread has one piece of each row, and meets the others only at the end.

    Scale and zero stay out of the inner sum: a piece gives `s * (sum(q * x) - z * sum(x))`.
    """
    PIECE: tl.constexpr = min(weight.PIECE, max(8, COLUMNS // 32))
    PIECES: tl.constexpr = COLUMNS // PIECE
    ROWS: tl.constexpr = rows.shape[0]
    sums = tl.zeros([ROWS, PIECES], tl.float32)
    totals = tl.zeros([1, PIECES], tl.float32)
    squares = tl.zeros([1, PIECES], tl.float32)
    pieces, by_row, outliers = held
    if weight.CODE == "lossless":
        found = tl.load(x + (outliers & 65535)).to(tl.float32)
        if norm is not None:
            found *= tl.load(norm + (outliers & 65535)).to(tl.float32)
        found *= missing_from_codes(outliers, 0, by_row[0])
    for start in range(0, K, COLUMNS):
        words, factors = pieces
        if K > COLUMNS:
            # The next tile is under way while this one is multiplied.
            pieces = _load_pieces(weight, rows, start + COLUMNS, K, COLUMNS)
        firsts = start + tl.arange(0, PIECES)[None, :, None] * PIECE
        vector = _load_vector(x, firsts, K, COLUMNS, PIECE)
        if norm is not None:
            squares += tl.sum(vector * vector, 2)
            vector *= _load_vector(norm, firsts, K, COLUMNS, PIECE)
        if weight.SPAN < 8:
            tile = scaled(weight, words, rows, start, K, COLUMNS, 1)
            sums += tl.sum(tl.reshape(tile, [ROWS, PIECES, PIECE]) * vector, 2)
        else:
            lifted = vector * lifts(weight.CODE, PIECE)[None, None, :]
            codes = tl.reshape(raw_codes(weight.CODE, words), [ROWS, PIECES, PIECE])
            if weight.CODE == "fp4" and not _SUMS_IN_A_TREE:
                # The arithmetic is the same, but for fp4 ptxas then starts the loads earlier.
                partial = tl.sum(codes * lifted, 2)
            else:
                partial = _chain(codes, lifted, None)
            total = tl.sum(vector, 2)
            if weight.GROUP:
                sums += _scale(weight, partial, total, factors)
            else:
                sums += partial
                totals += total
    product = tl.sum(sums, 1)
    if not weight.GROUP:
        product = _scale(weight, product, tl.sum(totals, 1), by_row)
    if weight.CODE == "lossless":
        product += tl.sum(found, 1)
    if norm is not None:
        product *= tl.rsqrt(tl.sum(squares, 1) / K + eps)
    return product[None, :]


@triton.jit
def _chain(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + tl.sum(a * b, 2)` as one chain of multiply-adds."""
    if a.shape[2] == 1:
        x, y = tl.reshape(a, a.shape[0], a.shape[1]), tl.reshape(b, 1, b.shape[1])
        result = x * y if total is None else tl.fma(x, y, total)
    else:
        first_a, second_a = _halves(a)
        first_b, second_b = _halves(b)
        result = _chain(second_a, second_b, _chain(first_a, first_b, total))
    return result


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    halves = tl.reshape(x, x.shape[0], x.shape[1], 2, x.shape[2] // 2)
    return tl.split(tl.permute(halves, 0, 1, 3, 2))


@triton.jit
def _scale(weight: Operand, partial: tl.tensor, total: tl.tensor, factors: tl.tuple) -> tl.tensor:
    partial *= weight.DROP
    if weight.zeros is not None:
        partial -= tl.reshape(as_zeros(factors[1]), partial.shape) * total
    elif weight.MIDDLE:
        partial -= weight.MIDDLE * total
    return partial * tl.reshape(as_scales(factors[0]), partial.shape)


@triton.jit
def _load_vector(
    x: tl.tensor, firsts: tl.tensor, K: tl.constexpr, COLUMNS: tl.constexpr, PIECE: tl.constexpr
) -> tl.tensor:
    """float32 [1, pieces, PIECE]. Triton would spread a load of over 16 bytes across threads."""
    if PIECE * x.dtype.element_ty.primitive_bitwidth <= 128:
        columns = firsts + tl.arange(0, PIECE)[None, None, :]
        if K % COLUMNS == 0:
            loaded = tl.load(x + columns).to(tl.float32)
        else:
            loaded = tl.load(x + columns, mask=columns < K, other=0.0).to(tl.float32)
    else:
        low = _load_vector(x, firsts, K, COLUMNS, PIECE // 2)
        high = _load_vector(x, firsts + PIECE // 2, K, COLUMNS, PIECE // 2)
        loaded = tl.reshape(tl.permute(tl.join(low, high), 0, 1, 3, 2), 1, firsts.shape[1], PIECE)
    return loaded
