"""A tile of a matrix in any of `kernels.formats`, for a Triton kernel.

Integer conversions would bound the speed. So a code is masked into a float32's bits where it lies,
which makes a tiny number that is linear in the code, and a power of two makes up the difference.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.inference.kernels.formats import ALIGNMENT, BITS, Format, Packed, converts_fp8

_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
# `raw_codes` times `lifts` is this much too small: the whole factor is more than a float32 holds.
DROP = tl.constexpr(2.0**64)


class Operand(NamedTuple):
    """A matrix as one argument of a kernel. `CODE` is "plain", or a format's."""

    # `Packed.values`: a tuple of Triton has a `values` of its own.
    data: Any
    scales: Any
    zeros: Any
    orders: Any
    outliers: Any
    CODE: Any
    DTYPE: Any
    # The elements of a row of `data`.
    STRIDE: Any = None
    GROUP: Any = None
    SKEW: Any = None
    GROUPS: Any = None
    # So many aligned columns, a power of two, always have one scale.
    SPAN: Any = None
    MIDDLE: Any = None
    # The rows that share a row of `orders`.
    RUN: Any = None
    OUTLIERS: Any = None


def operand(weight: Packed) -> Operand:
    format, values = weight.format, weight.values
    if format is None:
        constants = map(tl.constexpr, ("plain", _DTYPES[weight.dtype]))
        return Operand(values, None, None, None, None, *constants)
    native = format.code == "fp8" and converts_fp8(weight.device)
    values = values.view(torch.float8_e4m3fn if native else torch.int32)
    return Operand(values, *weight[2:], *_constants(format, len(values), native))


@functools.cache
def _constants(format: Format, rows: int, native: bool) -> tuple[tl.constexpr, ...]:
    constants = (
        "native fp8" if native else format.code,
        _DTYPES[getattr(torch, format.dtype)],
        format.padded * BITS[format.code] // (8 if native else 32),
        *(format.group, format.skew, format.groups),
        1 if format.orders else math.gcd(format.group, format.skew, ALIGNMENT),
        format.middle,
        rows // max(1, format.orders),
        format.outliers,
    )
    return tuple(map(tl.constexpr, constants))


def widened(weight: Packed) -> Tensor:
    """The whole matrix in the activations' dtype, for cuBLAS. A narrow one's is a passing copy."""
    if weight.format is None:
        return weight.values
    (rows, columns), out = weight.shape, weight.values.new_empty(weight.shape, dtype=weight.dtype)
    width = min(512, max(ALIGNMENT, triton.next_power_of_2(columns)))
    height = 4096 // width
    grid = (triton.cdiv(rows, height) * triton.cdiv(columns, width),)
    _widen[grid](operand(weight), out, rows, columns, height, width)
    return out


@triton.jit
def _widen(
    weight: Operand,
    out: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (K + COLUMNS - 1) // COLUMNS
    rows = tl.program_id(0) // ACROSS * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(0) % ACROSS * COLUMNS
    tile = load_tile(weight, tl.minimum(rows, N - 1), start, K, COLUMNS)
    columns = start + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < N)[:, None] & (columns < K)
    tl.store(out + rows.to(tl.int64)[:, None] * K + columns, tile, mask=inside)


@triton.jit
def load_tile(
    weight: Operand,
    rows: tl.tensor,
    start: int,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr = 32,
) -> tl.tensor:
    """[rows, COLUMNS] from column `start`, as `Matrix.dense` has them, and zeros past column `K`.

    All `rows` exist. `start` is a multiple of `ALIGNED`, which is 8, 16 or 32.
    """
    columns = start + tl.arange(0, COLUMNS)[None, :]
    if weight.CODE == "plain":
        places = weight.data + rows.to(tl.int64)[:, None] * K + columns
        tile = tl.load(places, mask=columns < K, other=0.0)
    else:
        words = load_words(weight, rows, start, K, COLUMNS)
        values = scaled(weight, words, rows, start, K, COLUMNS, ALIGNED)
        if weight.CODE == "lossless":
            place = raw_codes(weight, words).to(tl.int32, bitcast=True) >> 16
            outside = (place > 0) & (place < 128)
            outliers = weight.outliers + rows[:, None] * weight.OUTLIERS - 1
            outlier = tl.load(outliers + place, mask=outside, other=0) & -65536
            values = tl.where(outside, outlier.to(tl.float32, bitcast=True), values)
        tile = tl.where(columns < K, values, 0.0).to(weight.DTYPE)
    return tile


@triton.jit
def scaled(
    weight: Operand,
    words: tl.tuple,
    rows: tl.tensor,
    start: int,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """float32 [rows, COLUMNS] of `words`, but for the outliers. Past column `K` they are finite."""
    ROWS: tl.constexpr = rows.shape[0]
    SPAN: tl.constexpr = min(min(weight.SPAN, ALIGNED), COLUMNS)
    codes = raw_codes(weight, words)
    if weight.CODE != "native fp8":
        codes = codes * lifts(weight, COLUMNS) * DROP
    scales, zeros = load_scales(weight, rows, start, K, COLUMNS, SPAN)
    codes = tl.reshape(codes, [ROWS, COLUMNS // SPAN, SPAN])
    if weight.zeros is not None:
        codes -= as_zeros(zeros)[:, :, None]
    elif weight.MIDDLE:
        codes -= weight.MIDDLE
    return tl.reshape(codes * as_scales(scales)[:, :, None], [ROWS, COLUMNS])


@triton.jit
def load_words(
    weight: Operand, rows: tl.tensor, start: int, K: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """A tile's `data` as they lie, for `raw_codes`. Past the row's end they are zeros."""
    starts = weight.data + rows.to(tl.int64)[:, None] * weight.STRIDE
    PLANE: tl.constexpr = weight.STRIDE // 3 if weight.CODE == "lossless" else weight.STRIDE
    EACH: tl.constexpr = (K + 31) // 32 * 32 // PLANE
    places = start // EACH + tl.arange(0, COLUMNS // EACH)[None, :]
    if weight.CODE == "lossless":
        words = (
            _load(starts, places, PLANE),
            _load(starts + PLANE, places, PLANE),
            _load(starts + 2 * PLANE, places, PLANE),
        )
    else:
        words = (_load(starts, places, PLANE),)  # type: ignore[assignment]
    return words


@triton.jit
def _load(starts: tl.tensor, places: tl.tensor, END: tl.constexpr) -> tl.tensor:
    return tl.load(starts + places, mask=places < END, other=0.0, eviction_policy="evict_first")


@triton.jit
def load_scales(
    weight: Operand,
    rows: tl.tensor,
    start: int,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Scales and zeros as they lie: one for each `SPAN` columns of a row, or one for the row."""
    places = rows.to(tl.int64)[:, None] * weight.GROUPS
    columns = tl.minimum(start + tl.arange(0, COLUMNS // SPAN)[None, :] * SPAN, K - 1)
    if weight.orders is not None:
        orders = weight.orders + (rows // weight.RUN)[:, None] * ((K + 31) // 32 * 32)
        places += tl.load(orders + columns)
    elif weight.GROUP:
        places += (columns + weight.SKEW) // weight.GROUP
    zeros = 0
    if weight.zeros is not None:
        zeros = tl.load(weight.zeros + places)
    return tl.load(weight.scales + places), zeros


@triton.jit
def as_scales(scales: tl.tensor) -> tl.tensor:
    if scales.dtype == tl.uint8:
        scales = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return scales.to(tl.float32)


@triton.jit
def as_zeros(zeros: tl.tensor) -> tl.tensor:
    return (zeros.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def raw_codes(weight: Operand, words: tl.tuple) -> tl.tensor:
    """float32 [rows, columns]. Times `lifts` and `DROP`, they are the codes' numbers."""
    w = words[0]
    if weight.CODE == "native fp8":
        codes = w.to(tl.float32)
    else:
        if weight.CODE == "int8":
            bits = _four(w & 0xFF, w & 0xFF00, w & 0xFF0000, w >> 8 & 0xFF0000)
        elif weight.CODE == "int4":
            high = w >> 8
            even = _four(w & 0xF, w & 0xF00, w & 0xF0000, high & 0xF0000)
            bits = tl.interleave(even, _four(w & 0xF0, w & 0xF000, w & 0xF00000, high & 0xF00000))
        elif weight.CODE == "fp8":
            # The shift to the right copies the sign, and the mask is 0x87F00000.
            bits = _four(w << 24, w << 16, w << 8, w) >> 4 & -0x78100000
        elif weight.CODE == "fp4":
            even = _four(w << 28, w << 20, w << 12, w << 4)
            # 0x81C00000
            bits = tl.interleave(even, _four(w << 24, w << 16, w << 8, w)) >> 6 & -0x7E400000
        else:
            v, u = words[1], words[2]
            rest = w >> 11 & 0x000F000F | v >> 7 & 0x00F000F0
            rest |= u >> 3 & 0x07000700 | (u & 0x40004000) << 1
            pairs = _four(w, v, u, rest)
            # 0x87FF0000
            bits = tl.interleave(pairs << 16, pairs) & -0x78010000
        codes = bits.to(tl.float32, bitcast=True)
    return codes


@triton.jit
def _four(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@triton.jit
def lifts(weight: Operand, COLUMNS: tl.constexpr) -> tl.tensor:
    """float32 [1, COLUMNS] or a scalar: see `raw_codes`. Not for native fp8, which needs none."""
    columns = tl.arange(0, COLUMNS)[None, :]
    if weight.CODE == "int8":
        exponent = 149 - tl.minimum(columns & 3, 2) * 8
    elif weight.CODE == "int4":
        exponent = 149 - ((columns & 7) - tl.where(columns & 7 < 6, 0, 2)) * 4
    else:
        exponent = tl.full([], 120 if weight.CODE == "fp8" else 126, tl.int32)
    return (exponent - 64 + 127 << 23).to(tl.float32, bitcast=True)
