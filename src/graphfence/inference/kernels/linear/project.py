"""A projection to float32, with a norm before it or the residual after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op, returns_nothing
from graphfence.inference.kernels.dependent_launch import await_inputs
from graphfence.inference.kernels.linear import matvec
from graphfence.inference.kernels.linear.epilogue import epilogue
from graphfence.inference.kernels.linear.formats import packed
from graphfence.inference.kernels.linear.inputs import Source
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.matvec import first_tile, times_inputs
from graphfence.inference.kernels.linear.multiply import multiply, uses_matvec
from graphfence.inference.kernels.linear.prefetch import prefetch
from graphfence.inference.kernels.linear.weights import Operand


def product(
    hidden: Tensor, norm_weight: Tensor | None, matrix: Linear, eps: float, scale: float = 1.0
) -> Tensor:
    """float32: the normalized stream times a matrix whose columns no other rank shares."""
    out = hidden.new_empty((hidden.shape[0], matrix.shape[0]), dtype=torch.float32)
    linear_product(
        out,
        hidden,
        *matrix.operands,
        norm=norm_weight,
        eps=eps,
        bias=matrix.bias,
        scale=scale,
        exact=matrix.exact,
    )
    return out


def head(hidden: Tensor, norm_weight: Tensor, matrix: Linear, eps: float, scale: float) -> Tensor:
    out = hidden.new_empty((hidden.shape[0], matrix.shape[0]), dtype=torch.float32)
    linear_product(
        out, hidden, *matrix.operands, norm=norm_weight, eps=eps, scale=scale, exact=matrix.exact
    )
    return out


@custom_op(returns_nothing, mutates=["out"])
def linear_product(
    out: Tensor,
    x: Tensor,
    tensors: list[Tensor],
    format: str,
    norm: Tensor | None = None,
    eps: float = 0.0,
    peaks: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
    exact: bool = False,
    chunk: int = 0,
    limbs: bool = False,
) -> None:
    """Writes `(norm(x) @ weight.T + bias) * scale + residual` to the first rows of `out`."""
    weight, source = packed(tensors, format), Source(x, norm, eps, peaks)
    if uses_matvec(weight, len(x), exact):
        matvec.launch(_project, source, weight, bias, residual, out, scale)
    else:
        end = epilogue(out[: len(x)], bias=bias, residual=residual, scale=scale, limbs=limbs)
        multiply(source, weight, end, exact=exact, chunk=chunk)


@triton.jit
def _project(
    x: tl.tensor,
    norm: tl.tensor,
    weight: Operand,
    eps: float,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    scale: float,
    N: tl.constexpr,
    K: tl.constexpr,
    BATCH: tl.constexpr,
    VECTORS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICES: tl.constexpr,
    HOLDS: tl.constexpr,
    early: tl.tuple,
    PDL: tl.constexpr,
) -> None:
    wanted = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(wanted, N - 1)
    tile = first_tile(weight, rows, K, COLUMNS, SLICES, HOLDS, PDL)
    prefetch(weight, rows, early, N, K, HOLDS * COLUMNS, False, PDL)
    await_inputs(PDL)
    members = tl.arange(0, VECTORS)[:, None]
    offsets = members * N + wanted[None, :]
    inside = (members < BATCH) & (wanted < N)[None, :]
    added = tl.zeros([VECTORS, ROWS], tl.float32)
    if residual is not None:
        added = tl.load(residual + offsets, mask=inside)
    if bias is not None:
        added += tl.load(bias + rows).to(tl.float32)[None, :] * scale
    projected = times_inputs(tile, weight, rows, x, norm, eps, K, BATCH, VECTORS, COLUMNS, SLICES)
    tl.store(out + offsets, projected * scale + added, mask=inside)
