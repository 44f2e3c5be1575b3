"""What becomes of a product's sums: the bias, then an activation or the residual, then the store.

The GEMM ends with this where one program has a whole sum. `finish` applies it to the parts of a
split product, and to what cuBLAS has computed.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.fixed_point import fixed, store_total
from graphfence.inference.kernels.linear.activation import activate
from graphfence.inference.kernels.linear.ops import Activation


class Epilogue(NamedTuple):
    """One argument of a kernel, made by `epilogue`."""

    out: Any
    bias: Any
    residual: Any
    shares: Any
    scale: Any
    KIND: Any
    ALPHA: Any
    LIMIT: Any
    # 2 with an activation, whose matrix has the gate's rows and then those of the up projection.
    HALVES: Any
    LIMBS: Any


def epilogue(
    out: Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
    activation: Activation | None = None,
    shares: Tensor | None = None,
    limbs: bool = False,
) -> Epilogue:
    """`out` gets `(product + bias) * scale + residual`, or the activation times the `shares`.

    With `limbs`, an exact sum is stored as `fixed_point.store_total` describes.
    """
    constants = (*(activation or Activation("")), 2 if activation else 1, limbs)
    return Epilogue(out, bias, residual, shares, float(scale), *map(tl.constexpr, constants))


@triton.jit
def store_result(
    end: Epilogue,
    sums: tl.tuple,
    tokens: tl.tensor,
    columns: tl.tensor,
    first_row: tl.tensor,
    inside: tl.tensor,
    N: int,
) -> None:
    """`sums` has a [tokens, columns] for each half: float32, or fixed point that is scaled already.

    `first_row` is where the expert's rows begin, and `N` is the width of the output.
    """
    result, places = sums[0], tokens * N + columns
    if end.bias is not None:
        biases = end.bias + first_row + columns
        bias = tl.load(biases, mask=columns < N).to(tl.float32)
    if result.dtype == tl.float64:
        if end.bias is not None:
            result += fixed(bias, end.scale)
        if end.residual is not None:
            result += fixed(tl.load(end.residual + places, mask=inside), 1.0)
    else:
        if end.bias is not None:
            # With one tile, Triton would make a plain addition the start of the running sum.
            result = tl.fma(result, 1.0, bias)
        if end.HALVES == 2:
            up = sums[1]
            if end.bias is not None:
                up = tl.fma(up, 1.0, tl.load(biases + N, mask=columns < N).to(tl.float32))
            result = activate(result, up, end.KIND, end.ALPHA, end.LIMIT)
            if end.shares is not None:
                result *= tl.load(end.shares + tokens)
        else:
            result *= end.scale
            if end.residual is not None:
                result += tl.load(end.residual + places, mask=inside)
    store_total(end.out, tokens, columns, result, inside, N, end.LIMBS)


def finish(
    parts: Tensor,
    end: Epilogue,
    token_scales: Tensor | None = None,
    row_scales: Tensor | None = None,
) -> None:
    """Adds the [splits, tokens, rows] of a product in order, scales them and stores the result."""
    splits, tokens, rows = parts.shape
    width = rows // end.HALVES.value
    block = 512 if tokens <= 64 else 2048
    _finish[(tokens, triton.cdiv(width, block))](
        parts,
        token_scales,
        row_scales,
        end,
        N=width,
        SPLITS=splits,
        BLOCK=block,
        **launch_options(parts.device),
    )


@triton.jit
def _finish(
    parts: tl.tensor,
    token_scales: tl.tensor,
    row_scales: tl.tensor,
    end: Epilogue,
    N: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    sums = ()
    for half in tl.static_range(end.HALVES):
        rows, total = half * N + columns, tl.zeros([BLOCK], tl.float32)
        for split in tl.static_range(SPLITS):
            part = parts + (split * tl.num_programs(0) + token) * (end.HALVES * N)
            total += tl.load(part + rows, mask=columns < N).to(tl.float32)
        if token_scales is not None:
            factors = tl.load(row_scales + rows, mask=columns < N).to(tl.float32)
            total *= factors * tl.load(token_scales + token)
        sums += (total,)  # type: ignore[assignment]
    store_result(end, sums, token, columns, 0, columns < N, N)
