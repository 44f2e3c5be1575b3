"""A matrix as a kernel's argument, and the general loader, which takes a tile in any format."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.inference.kernels.dependent_launch import FUSED
from graphfence.inference.kernels.linear.codes import as_scales, as_zeros, lifts, raw_codes
from graphfence.inference.kernels.linear.formats import (
    ALIGNMENT,
    BITS,
    Format,
    Packed,
    converts_fp8,
)
from graphfence.inference.kernels.linear.quantized_tiles import piece

_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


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
    # The words of a row of `data`.
    STRIDE: Any = None
    # So many words, one from each plane of a row, hold `EACH` columns.
    PLANES: Any = None
    EACH: Any = None
    GROUP: Any = None
    SKEW: Any = None
    GROUPS: Any = None
    # So many aligned columns, a power of two, always have one scale.
    SPAN: Any = None
    # The columns that a thread takes at a time from a row.
    PIECE: Any = None
    # `raw_codes` times `lifts` is this much too small: a float32 cannot hold the whole factor.
    DROP: Any = None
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
    return Operand(values.view(torch.int32), *weight[2:], *_constants(format, len(values), native))


@functools.cache
def _constants(format: Format, rows: int, native: bool) -> tuple[tl.constexpr, ...]:
    constants = (
        "native fp8" if native else format.code,
        _DTYPES[getattr(torch, format.dtype)],
        format.padded * BITS[format.code] // 32,
        3 if format.code == "lossless" else 1,
        4 if BITS[format.code] == 8 else 8,
        *(format.group, format.skew, format.groups),
        *(format.span, piece(format)),
        1.0 if native else 2.0**64,
        format.middle,
        rows // max(1, format.orders),
        format.outliers,
    )
    return tuple(map(tl.constexpr, constants))


def dequantized(weight: Packed) -> Tensor:
    """The whole matrix in the activations' dtype, for cuBLAS. If quantized, a copy is made."""
    if weight.format is None:
        return weight.values
    (rows, columns), out = weight.shape, weight.values.new_empty(weight.shape, dtype=weight.dtype)
    width = min(512, max(ALIGNMENT, triton.next_power_of_2(columns)))
    height = 4096 // width
    grid = (triton.cdiv(rows, height) * triton.cdiv(columns, width),)
    _dequantize[grid](operand(weight), out, rows, columns, height, width, **FUSED)
    return out


@triton.jit
def _dequantize(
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
    inside, rows = (rows < N)[:, None], tl.minimum(rows, N - 1)
    starts, columns = out + rows.to(tl.int64)[:, None] * K, start + tl.arange(0, COLUMNS)[None, :]
    tile = scaled(weight, load_words(weight, rows, start, K, COLUMNS), rows, start, K, COLUMNS)
    tl.store(starts + columns, tile, mask=inside & (columns < K))
    if weight.CODE == "lossless":
        # Writing the outliers over their codes is cheaper than looking up every weight.
        tl.debug_barrier()
        found = load_outliers(weight, rows, 0, triton.next_power_of_2(weight.OUTLIERS))
        places, values = found & 65535, (found & -65536).to(tl.float32, bitcast=True)
        here = inside & (found != 0) & (places >= start) & (places < start + COLUMNS)
        tl.store(starts + places, values, mask=here)


@triton.jit
def load_tile(
    weight: Operand,
    rows: tl.tensor,
    start: int,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    factors: tl.tuple,
) -> tl.tensor:
    """[rows, COLUMNS] from column `start`, as `Linear.dense` has them, and finite past column `K`.

    All `rows` exist, and `factors` are from `tile_scales`.
    """
    if weight.CODE == "plain":
        columns = start + tl.arange(0, COLUMNS)[None, :]
        places = weight.data + rows.to(tl.int64)[:, None] * K + columns
        tile = tl.load(places, mask=columns < K, other=0.0)
    else:
        words = load_words(weight, rows, start, K, COLUMNS)
        values = scaled_by(weight, words, factors, COLUMNS)
        if weight.CODE == "lossless":
            place = raw_codes(weight.CODE, words).to(tl.int32, bitcast=True) >> 16
            outside = (place > 0) & (place < 128)
            outliers = weight.outliers + rows[:, None] * weight.OUTLIERS - 1
            # Not `tl.where`: Triton fails to lay out its condition as an operand of tensor cores.
            bits = tl.load(outliers + place, outside, other=values.to(tl.int32, bitcast=True))
            values = (bits & -65536).to(tl.float32, bitcast=True)
        tile = values.to(weight.DTYPE)
    return tile


@triton.jit
def scaled(
    weight: Operand,
    words: tl.tuple,
    rows: tl.tensor,
    start: int,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr = None,
) -> tl.tensor:
    """float32 [rows, COLUMNS] of `words`, but for the outliers. Past column `K` they are finite."""
    return scaled_by(weight, words, tile_scales(weight, rows, start, K, COLUMNS, ALIGNED), COLUMNS)


@triton.jit
def tile_scales(
    weight: Operand,
    rows: tl.tensor,
    start: int,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr = None,
) -> tl.tuple:
    """`start` is a multiple of `COLUMNS`, or else of `ALIGNED`, a power of two from 8.

    A loop asks for them a tile early: Triton runs ahead only with loads of 4 bytes or more.
    """
    factors = 0, 0
    if weight.CODE != "plain":
        SPAN: tl.constexpr = min(weight.SPAN, COLUMNS if ALIGNED is None else ALIGNED)
        factors = load_scales(weight, scale_places(weight, rows, start, K, COLUMNS, SPAN))
    return factors


@triton.jit
def scaled_by(
    weight: Operand, words: tl.tuple, factors: tl.tuple, COLUMNS: tl.constexpr
) -> tl.tensor:
    scales, zeros = factors
    ROWS: tl.constexpr = scales.shape[0]
    SPAN: tl.constexpr = COLUMNS // scales.shape[1]
    codes = tl.reshape(raw_codes(weight.CODE, words), [ROWS, COLUMNS])
    # Integers are lifted in two steps, each of which joins a step that is needed anyway.
    LATER: tl.constexpr = weight.DROP if weight.MIDDLE else 1.0
    codes *= lifts(weight.CODE, COLUMNS)[None, :] * (weight.DROP / LATER)
    codes = tl.reshape(codes, [ROWS, COLUMNS // SPAN, SPAN])
    if weight.zeros is not None:
        codes -= (as_zeros(zeros) * (1 / LATER))[:, :, None]
    elif weight.MIDDLE:
        codes -= weight.MIDDLE / LATER
    return tl.reshape(codes * (as_scales(scales) * LATER)[:, :, None], [ROWS, COLUMNS])


@triton.jit
def load_words(
    weight: Operand, rows: tl.tensor, start: int, K: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """A tile's `data` as they lie, for `raw_codes`. Past the row's end they are zeros."""
    places = start // weight.EACH + tl.arange(0, COLUMNS // weight.EACH)[None, :]
    starts = weight.data + rows.to(tl.int64)[:, None] * weight.STRIDE
    return load_planes(weight, starts + places, places < (K + 31) // 32 * 32 // weight.EACH)


@triton.jit
def load_planes(weight: Operand, words: tl.tensor, inside: tl.tensor) -> tl.tuple:
    loaded = ()
    for plane in tl.static_range(weight.PLANES):
        places = words + plane * (weight.STRIDE // weight.PLANES)
        loaded += (tl.load(places, mask=inside, other=0, eviction_policy="evict_first"),)  # type: ignore[assignment]
    return loaded


@triton.jit
def scale_places(
    weight: Operand,
    rows: tl.tensor,
    start: int,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """Where the scale and the zero are: for each `SPAN` columns of a row, or once for the row."""
    places = rows[:, None] * weight.GROUPS
    columns = tl.minimum(start + tl.arange(0, COLUMNS // SPAN)[None, :] * SPAN, K - 1)
    if weight.orders is not None:
        orders = weight.orders + (rows // weight.RUN)[:, None] * ((K + 31) // 32 * 32)
        places += tl.load(orders + columns)
    elif weight.GROUP:
        places += ((columns + weight.SKEW).to(tl.uint32) // weight.GROUP).to(tl.int32)
    return places


@triton.jit
def load_scales(weight: Operand, places: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    zeros = 0
    if weight.zeros is not None:
        zeros = tl.load(weight.zeros + places)
    return tl.load(weight.scales + places), zeros


@triton.jit
def load_outliers(weight: Operand, rows: tl.tensor, first: int, COUNT: tl.constexpr) -> tl.tensor:
    places = first + tl.arange(0, COUNT)[None, :]
    starts = weight.outliers + rows[:, None] * weight.OUTLIERS
    return tl.load(starts + places, mask=places < weight.OUTLIERS, other=0)


@triton.jit
def missing_from_codes(outliers: tl.tensor, first: int, scales: tl.tensor) -> tl.tensor:
    """What each outlier, from a row's `first`, adds to the number that its code makes."""
    places = first + tl.arange(0, outliers.shape[1])[None, :]
    counted = (places + 1).to(tl.float32) / 128 * scales[:, None]
    values = (outliers & -65536).to(tl.float32, bitcast=True)
    return tl.where(outliers == 0, 0.0, values - counted)
