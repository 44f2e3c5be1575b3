"""Prepares activations for the GEMM in one pass: the norm, then fp8 or the shuffled order."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.linear.formats import BITS, FP8_MAX, MIN_INPUT_SCALE, Packed
from graphfence.inference.kernels.linear.shuffled import shuffle_inputs
from graphfence.inference.kernels.norm.rms_norm import normalized

# Shuffled and fp8 rows are padded with zeros to the widest tile, so the GEMM needs no mask.
WIDEST_TILE = 256
# The columns of one program, where no result depends on the whole row.
_PART = 4096
_FP8_MAX, _MIN_SCALE = tl.constexpr(FP8_MAX), tl.constexpr(MIN_INPUT_SCALE)


class Inputs(NamedTuple):
    """Activations as one argument of a kernel. `data` has a row of `STRIDE` for each token.

    | `LOADER` | `data` is | The GEMM's weights are |
    |---|---|---|
    | `natural` | 16-bit or float32 | Of any format, and dequantized through float32 |
    | `shuffled` | 16-bit, in the order of `shuffled_tile` | Dequantized in pairs |
    | `fp8` | e4m3, with float32 `scales` of [`GROUPS`, tokens] | e4m3, as they are |
    """

    data: Any
    scales: Any
    tokens: Any
    LOADER: Any
    STRIDE: Any
    GROUPS: Any
    # See `gemm_tiles.column_run`.
    RUN: Any = None


class Source(NamedTuple):
    """A product's activations before they are prepared, and the RMS norm that they need first."""

    x: Tensor
    norm: Tensor | None = None
    eps: float = 0.0
    # The magnitudes that set the fp8 scales, if other ranks' columns count too.
    peaks: Tensor | None = None


def for_matvec(source: Source, weight: Packed) -> Source:
    """One token's mat-vec applies the norm itself, unless its inputs are to be rounded to fp8."""
    if len(source.x) == 1 and (weight.format is None or weight.format.input_group is None):
        return source._replace(x=source.x.contiguous())
    return Source(prepare_inputs(source, weight, "natural").data)


def prepare_inputs(
    source: Source, weight: Packed, loader: str, *, run: int = 2, one: Tensor | None = None
) -> Inputs:
    """Where the weight's format asks for fp8 inputs, every loader gets the same rounded values.

    `one` is set to 1 for cuBLAS, which insists on a scale. That saves a launch.
    """
    x, norm, eps, peaks = source
    format, columns = weight.format, x.shape[-1]
    group = None if format is None else format.input_group
    if loader == "natural" and group is None:
        data = normalized(x, norm, eps, weight.dtype).contiguous().view(-1, columns)
        return Inputs(data, None, None, *map(tl.constexpr, (loader, columns, 0)))
    assert format is not None
    tokens, skew = x.numel() // columns, format.input_skew
    stride = columns if loader == "natural" else triton.cdiv(columns, WIDEST_TILE) * WIDEST_TILE
    groups = triton.cdiv(columns + skew, group) if group else 1
    dtype = torch.float8_e4m3fn if loader == "fp8" else weight.dtype
    data = x.new_empty((tokens, stride), dtype=dtype)
    scales = x.new_empty((groups, tokens), dtype=torch.float32) if loader == "fp8" else None
    block = max(triton.next_power_of_2(stride + skew), group or 0)
    if norm is None and group != 0:
        block = min(block, max(_PART, group or 0))
    _prepare_inputs[(tokens, triton.cdiv(stride + skew, block))](
        x.contiguous(),
        norm,
        None if peaks is None else peaks.contiguous(),
        data,
        scales,
        one,
        eps,
        K=columns,
        STRIDE=stride,
        BLOCK=block,
        GROUP=None if group is None else group or block,
        GROUPS=groups,
        SKEW=skew,
        EACH=(4 if BITS[format.code] == 8 else 8) if loader == "shuffled" else None,
        RUN=run,
        LOSSLESS=format.code == "lossless",
        num_warps=min(16, max(1, block // 512)),
        **launch_options(x.device, fused=False),
    )
    return Inputs(
        data,
        scales,
        tokens if groups > 1 else None,
        *map(tl.constexpr, (loader, stride, groups, run)),
    )


@triton.jit
def round_to_fp8(x: tl.tensor) -> tl.tensor:
    """The nearest e4m3 value, ties to even, as float32. Any card can compute it."""
    exponent = tl.maximum(x.to(tl.int32, bitcast=True) & 0x7F800000, 121 << 23)
    # Beside this number, a float32 keeps three bits of the mantissa of `x`.
    large = (exponent + (20 << 23 | 1 << 22)).to(tl.float32, bitcast=True)
    return x + large - large


@triton.jit
def _prepare_inputs(
    x: tl.tensor,
    norm: tl.tensor,
    peaks: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    one: tl.tensor,
    eps: float,
    K: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    SKEW: tl.constexpr,
    EACH: tl.constexpr,
    RUN: tl.constexpr,
    LOSSLESS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK) - SKEW
    inside = (columns >= 0) & (columns < K)
    if norm is not None:
        weights = tl.load(norm + columns, mask=inside, other=0.0).to(tl.float32)
    await_inputs(PDL)
    if one is not None:
        tl.store(one, 1.0, mask=token == 0)
    row = tl.load(x + token * K + columns, mask=inside, other=0.0).to(tl.float32)
    if norm is not None:
        row = row * tl.rsqrt(tl.sum(row * row) / K + eps) * weights
    if GROUP is not None:
        blocks = tl.reshape(row, [BLOCK // GROUP, GROUP])
        groups = tl.program_id(1) * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
        if peaks is None:
            peak = tl.max(tl.abs(blocks), 1)
        else:
            peak = tl.load(peaks + token * GROUPS + groups, mask=groups < GROUPS, other=0.0)
        scales = tl.maximum(peak / _FP8_MAX, _MIN_SCALE)
        blocks = round_to_fp8(blocks * (1 / scales)[:, None])
        if out_scales is None:
            blocks *= scales[:, None]
        else:
            tl.store(out_scales + groups * tl.num_programs(0) + token, scales, mask=groups < GROUPS)
        row = tl.reshape(blocks, [BLOCK])
    row = row.to(out.dtype.element_ty)
    if EACH is not None:
        row = shuffle_inputs(row, EACH, RUN, LOSSLESS)
    tl.store(out + token * STRIDE + columns, row, mask=(columns >= 0) & (columns < STRIDE))
