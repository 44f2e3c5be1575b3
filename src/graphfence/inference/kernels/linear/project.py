"""A projection to float32, with a norm before it or the residual after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op, returns_nothing
from graphfence.inference.kernels.dependent_launch import await_inputs
from graphfence.inference.kernels.linear.formats import packed
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.matvec import first_tile, launch, multiply
from graphfence.inference.kernels.linear.prefetch import prefetch
from graphfence.inference.kernels.linear.weights import Operand, widened
from graphfence.inference.kernels.norm.rms_norm import narrowed
from graphfence.inference.kernels.ops import SMALL_BATCH


def project(x: Tensor, matrix: Linear, residual: Tensor | None, scale: float) -> Tensor:
    bias = None if residual is None else matrix.bias
    return product(x, None, *matrix.operands, bias, residual, 0.0, scale)


def project_into(
    x: Tensor, matrix: Linear, residual: Tensor | None, scale: float, out: Tensor
) -> None:
    product_into(
        x, *matrix.operands, None if residual is None else matrix.bias, residual, scale, out
    )


def total(summed: Tensor) -> Tensor:
    return summed


def head(hidden: Tensor, norm_weight: Tensor, matrix: Linear, eps: float, scale: float) -> Tensor:
    return product(hidden, norm_weight, *matrix.operands, None, None, eps, scale)


def _output(x: Tensor, norm: Tensor | None, tensors: list[Tensor], *_: object) -> Tensor:
    return x.new_empty((x.shape[0], tensors[0].shape[0]), dtype=torch.float32)


@custom_op(_output)
def product(
    x: Tensor,
    norm: Tensor | None,
    tensors: list[Tensor],
    format: str,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    scale: float,
) -> Tensor:
    weight = packed(tensors, format)
    if len(x) <= SMALL_BATCH:
        out = _output(x, norm, tensors)
        launch(_project, x, norm, weight, eps, bias, residual, out, scale)
        return out
    x = narrowed(x, norm, eps, weight.dtype)
    if residual is not None:
        out = torch.addmm(residual, x, widened(weight).T, out_dtype=torch.float32, alpha=scale)
    else:
        out = torch.mm(x, widened(weight).T, out_dtype=torch.float32)
        out = out if scale == 1 else out.mul_(scale)
    return out if bias is None else out.add_(bias, alpha=scale)


@custom_op(returns_nothing, mutates=["out"])
def product_into(
    x: Tensor,
    tensors: list[Tensor],
    format: str,
    bias: Tensor | None,
    residual: Tensor | None,
    scale: float,
    out: Tensor,
) -> None:
    launch(_project, x, None, packed(tensors, format), 0.0, bias, residual, out, scale)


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
    projected = multiply(tile, weight, rows, x, norm, eps, K, BATCH, VECTORS, COLUMNS, SLICES)
    tl.store(out + offsets, projected * scale + added, mask=inside)
