"""Turns a quantized matrix's words, scales and zeros into float32.

Integer conversions would bound the speed. So a code is masked into a float32's bits where it lies,
which makes a tiny number that is linear in the code, and a power of two makes up the difference.
"""

import triton
import triton.language as tl

# A word's four bytes. Triton's own conversion takes them apart and puts them together again.
_FROM_FP8 = tl.constexpr("""{
    .reg .b16 a, b, c, d; .reg .b32 low, high;
    mov.b32 {a, b}, $4; cvt.rn.f16x2.e4m3x2 low, a; cvt.rn.f16x2.e4m3x2 high, b;
    mov.b32 {a, b}, low; mov.b32 {c, d}, high;
    cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; cvt.f32.f16 $2, c; cvt.f32.f16 $3, d;
}""")


@triton.jit
def as_scales(scales: tl.tensor) -> tl.tensor:
    if scales.dtype == tl.uint8:
        scales = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return scales.to(tl.float32)


@triton.jit
def as_zeros(zeros: tl.tensor) -> tl.tensor:
    return (zeros.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def raw_codes(CODE: tl.constexpr, words: tl.tuple) -> tl.tensor:
    """float32 [rows, columns]. Times `lifts` and `Operand.DROP`, they are the codes' numbers."""
    w = words[0]
    if CODE == "native fp8":
        a, b, c, d = tl.inline_asm_elementwise(
            _FROM_FP8, "=f,=f,=f,=f,r", [w], (tl.float32,) * 4, is_pure=True, pack=1
        )
        codes = _four(a, b, c, d)
    else:
        if CODE == "int8":
            bits = _four(w & 0xFF, w & 0xFF00, w & 0xFF0000, w >> 8 & 0xFF0000)
        elif CODE == "int4":
            high = w >> 8
            even = _four(w & 0xF, w & 0xF00, w & 0xF0000, high & 0xF0000)
            bits = tl.interleave(even, _four(w & 0xF0, w & 0xF000, w & 0xF00000, high & 0xF00000))
        elif CODE == "fp8":
            # The shift to the right copies the sign, and the mask is 0x87F00000.
            bits = _four(w << 24, w << 16, w << 8, w) >> 4 & -0x78100000
        elif CODE == "fp4":
            even = _four(w << 28, w << 20, w << 12, w << 4)
            # 0x81C00000
            bits = tl.interleave(even, _four(w << 24, w << 16, w << 8, w)) >> 6 & -0x7E400000
        else:
            pairs = _lossless_pairs(words)
            # 0x87FF0000
            bits = tl.interleave(pairs << 16, pairs) & -0x78010000
        codes = bits.to(tl.float32, bitcast=True)
    return codes


@triton.jit
def _lossless_pairs(words: tl.tuple) -> tl.tensor:
    w, v, u = words
    rest = w >> 11 & 0x000F000F | v >> 7 & 0x00F000F0
    return _four(w, v, u, rest | u >> 3 & 0x07000700 | (u & 0x40004000) << 1)


@triton.jit
def lossless_numbers(words: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    """[rows, columns], before the rows' scales."""
    if tl.bfloat16 == DTYPE:
        # Masked with 0x87FF87FF, a pair is two tiny numbers, which one instruction lifts.
        pairs = _lossless_pairs(words) & -0x78007801
        codes = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
        numbers = codes.to(DTYPE, bitcast=True) * tl.full([1, 1], 2.0**126, DTYPE)
    else:
        numbers = (raw_codes("lossless", words) * 2.0**126).to(DTYPE)
    return numbers


@triton.jit
def _four(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@triton.jit
def lifts(CODE: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """float32 [COLUMNS]: see `raw_codes`."""
    columns = tl.arange(0, COLUMNS)
    if CODE == "int8":
        exponent = 85 - tl.minimum(columns & 3, 2) * 8
    elif CODE == "int4":
        exponent = 85 - ((columns & 7) - tl.where(columns & 7 < 6, 0, 2)) * 4
    elif CODE == "native fp8":
        exponent = tl.zeros([COLUMNS], tl.int32)
    else:
        exponent = tl.full([COLUMNS], 56 if CODE == "fp8" else 62, tl.int32)
    return (exponent + 127 << 23).to(tl.float32, bitcast=True)
