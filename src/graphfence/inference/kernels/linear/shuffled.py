"""The fast weight loader: dequantizes a tile in the registers from which tensor cores read it.

A tensor core wants four neighbouring threads to take turns along a row, `RUN` columns at a time.
A thread reads fastest, and needs only one scale, if it takes 16 consecutive bytes instead. A dot
product does not depend on the order of its terms, so the weights stay as they lie in memory and
the activations are shuffled to match (`shuffle_inputs`). The batch-1 kernels read the same weights.

Codes are decoded two at a time, with no conversion instruction. A code that is masked into a
16-bit float's low bits is a subnormal number proportional to the code, which a power of two lifts.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from graphfence.inference.kernels.linear.codes import as_scales, as_zeros, lossless_numbers
from graphfence.inference.kernels.linear.formats import BITS, Packed
from graphfence.inference.kernels.linear.weights import (
    Operand,
    load_outliers,
    load_scales,
    load_words,
    missing_from_codes,
    scale_places,
)


def can_shuffle(weight: Packed) -> bool:
    """Whether each thread's 16 bytes share one scale, which can be loaded as part of a word."""
    format = weight.format
    if format is None or weight.dtype.itemsize != 2:
        return False
    whole_words = not format.group or weight.shape[0] * format.groups % 4 == 0
    return format.span >= (16 if BITS[format.code] == 8 else 32) and whole_words


@triton.jit
def shuffle_inputs(
    row: tl.tensor, EACH: tl.constexpr, RUN: tl.constexpr, LOSSLESS: tl.constexpr
) -> tl.tensor:
    """Puts one token's activations into the order of `shuffled_tile`. A word has `EACH` columns."""
    COLUMNS: tl.constexpr = row.shape[0]
    if not LOSSLESS:
        # A pair takes one column from each half of a word.
        row = tl.permute(tl.reshape(row, [COLUMNS // EACH, 2, EACH // 2]), [0, 2, 1])
    return tl.reshape(_deal(tl.reshape(row, [1, COLUMNS]), EACH, RUN), [COLUMNS])


@triton.jit
def _deal(tile: tl.tensor, EACH: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Interleaves the columns of four threads, which hold four words each, `RUN` at a time."""
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    by_thread = tl.reshape(tile, [ROWS, COLUMNS // (16 * EACH), 4, 4 * EACH // RUN, RUN])
    return tl.reshape(tl.permute(by_thread, [0, 1, 3, 2, 4]), [ROWS, COLUMNS])


@triton.jit
def shuffled_tile(
    weight: Operand,
    rows: tl.tensor,
    start: int,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """[rows, COLUMNS] from column `start`. A scale for the whole row is left to `row_factors`."""
    words = load_words(weight, rows, start, K, COLUMNS)
    if weight.CODE == "lossless":
        tile = lossless_numbers(words, weight.DTYPE)
    else:
        SPAN: tl.constexpr = min(weight.SPAN, COLUMNS)
        SHAPE: tl.constexpr = (rows.shape[0], COLUMNS // SPAN, SPAN)
        UNIT: tl.constexpr = _unit(weight.DTYPE)
        places = scale_places(weight, rows, start, K, COLUMNS, SPAN)
        codes = tl.reshape(_subnormals(weight, words[0]), SHAPE)
        if weight.zeros is not None:
            zeros = as_zeros(_load_in_word(weight.zeros, places, weight.GROUP))
        else:
            zeros = tl.full(places.shape, weight.MIDDLE, tl.float32)
        lift = tl.full([1, 1, 1], _lift(weight.CODE, weight.DTYPE), weight.DTYPE)
        numbers = _fma(codes, lift, (zeros * -UNIT).to(weight.DTYPE)[:, :, None])
        if weight.GROUP:
            stored = _load_in_word(weight.scales, places, True)
            numbers = _times_scales(numbers, stored, UNIT)
        tile = tl.reshape(numbers, [rows.shape[0], COLUMNS])
    return _deal(tile, weight.EACH, RUN)


@triton.constexpr_function
def _unit(dtype: tl.dtype) -> float:
    """A code of 1 after its lift: the least subnormal number times the greatest power of two."""
    return 2.0**-6 if dtype == tl.bfloat16 else 2.0**-9


@triton.constexpr_function
def _lift(code: str, dtype: tl.dtype) -> float:
    bias = 127 if dtype == tl.bfloat16 else 15
    if code.startswith("int"):
        return 2.0**bias
    own_bias = 1 if code == "fp4" else 7
    return 2.0 ** (bias - own_bias) * _unit(dtype)


@triton.jit
def _subnormals(weight: Operand, words: tl.tensor) -> tl.tensor:
    """[rows, columns] of 16-bit floats with the codes' bits, in the order of their pairs."""
    if weight.EACH == 4:
        pairs = tl.interleave(_pair(weight, words, 0), _pair(weight, words, 8))
    else:
        even = tl.interleave(_pair(weight, words, 0), _pair(weight, words, 8))
        odd = tl.interleave(_pair(weight, words, 4), _pair(weight, words, 12))
        pairs = tl.interleave(even, odd)
    if is_cuda():
        # This hides the masks from the compiler, which would apply them to each half in turn.
        pairs = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [pairs], tl.int32, True, 1)
    halves = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return halves.to(weight.DTYPE, bitcast=True)


@triton.jit
def _pair(weight: Operand, words: tl.tensor, FIRST_BIT: tl.constexpr) -> tl.tensor:
    """The two codes that start at `FIRST_BIT` of each half of a word."""
    if weight.MIDDLE:
        pair = words >> FIRST_BIT & (0x00FF00FF if weight.EACH == 4 else 0x000F000F)
    else:
        # A float's sign goes to the top, and its mantissa to the top of the wider mantissa.
        BITS: tl.constexpr = 32 // weight.EACH
        PLACE: tl.constexpr = _mantissa_bits(weight.DTYPE) - (1 if BITS == 4 else 3)
        moved = words << PLACE - FIRST_BIT if PLACE >= FIRST_BIT else words >> FIRST_BIT - PLACE
        signs = words << 16 - BITS - FIRST_BIT & -0x7FFF8000
        pair = signs | moved & _magnitude_mask(BITS, PLACE)
    return pair


@triton.constexpr_function
def _mantissa_bits(dtype: tl.dtype) -> int:
    return dtype.fp_mantissa_width


@triton.constexpr_function
def _magnitude_mask(bits: int, place: int) -> int:
    return ((1 << bits - 1) - 1 << place) * 0x10001


@triton.jit
def _load_in_word(pointer: tl.tensor, places: tl.tensor, PIPELINED: tl.constexpr) -> tl.tensor:
    """Loads the 32-bit word around each element: Triton pipelines no smaller load."""
    DTYPE: tl.constexpr = pointer.dtype.element_ty
    BITS: tl.constexpr = DTYPE.primitive_bitwidth
    if BITS == 32 or not PIPELINED:
        loaded = tl.load(pointer + places)
    else:
        EACH: tl.constexpr = 32 // BITS
        words = tl.load(pointer.to(tl.pointer_type(tl.int32)) + (places >> EACH // 2))
        bits = words >> (places & EACH - 1) * BITS
        loaded = bits.to(tl.uint8 if BITS == 8 else tl.uint16).to(DTYPE, bitcast=True)
    return loaded


@triton.jit
def _times_scales(numbers: tl.tensor, stored: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    scales = (as_scales(stored) * (1 / UNIT))[:, :, None]
    high = scales.to(numbers.dtype)
    rest = tl.zeros([1, 1, 1], numbers.dtype)
    if stored.dtype != tl.uint8 and stored.dtype != numbers.dtype:
        # The scale has more bits than the activations. As two terms it loses none that matter.
        rest = _fma(numbers, (scales - high.to(tl.float32)).to(numbers.dtype), rest)
    return _fma(numbers, high, rest)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """`a * b + c` in 16 bits. Left to itself, the compiler swaps each pair's halves and back."""
    if is_cuda():
        TYPE: tl.constexpr = "bf16x2" if a.dtype == tl.bfloat16 else "f16x2"
        result = tl.inline_asm_elementwise(
            "fma.rn." + TYPE + " $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], a.dtype, True, pack=2
        )
    else:
        result = (a.to(tl.float32) * b.to(tl.float32) + c.to(tl.float32)).to(a.dtype)
    return result


@triton.jit
def row_factors(weight: Operand, rows: tl.tensor) -> tl.tensor:
    """float32 [rows]: what `shuffled_tile` leaves out where one scale serves a whole row."""
    scales = as_scales(load_scales(weight, rows)[0])
    return scales if weight.CODE == "lossless" else scales * (1 / _unit(weight.DTYPE))


@triton.jit
def outlier_products(
    weight: Operand, rows: tl.tensor, vectors: tl.tensor, RUN: tl.constexpr
) -> tl.tensor:
    """float32 [rows, tokens]: what a lossless matrix's outliers add to the products of its codes.

    `vectors` points to each token's shuffled activations.
    """
    scales = row_factors(weight, rows)
    room = load_outliers(weight, rows, 0, triton.next_power_of_2(weight.OUTLIERS))
    products = tl.zeros([rows.shape[0], vectors.shape[0]], tl.float32)
    # A row's outliers come first in its room, and most of the room is empty.
    index, most = 0, tl.max(tl.sum((room != 0).to(tl.int32), 1))
    while index < most:
        outliers = load_outliers(weight, rows, index, 1)
        missing, column = missing_from_codes(outliers, index, scales), outliers & 65535
        shuffled = (
            column // 128 * 128 + (column % 32 // RUN * 4 + column // 32 % 4) * RUN + column % RUN
        )
        found = tl.load(vectors[None, :] + shuffled, mask=missing != 0, other=0.0)
        products += missing * found.to(tl.float32)
        index += 1
    return products
