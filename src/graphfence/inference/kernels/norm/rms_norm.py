"""RMS norm of float32 rows: into the weights' dtype, or added to the residual stream."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next


def normalized(x: Tensor, norm: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    """`x` in `dtype`, after an RMS norm if there is a `norm` weight."""
    if norm is None and x.dtype == dtype:
        return x
    return _launch(x, norm, None, x.new_empty(x.shape, dtype=dtype), eps)


def add_norm(
    hidden: Tensor | None, x: Tensor, norm_weight: Tensor, eps: float, factor: Tensor | None = None
) -> Tensor:
    return added_norm(hidden, x, norm_weight, eps, factor)


@custom_op(lambda _, x, *__: x.new_empty(x.shape))
def added_norm(
    hidden: Tensor | None, x: Tensor, norm: Tensor, eps: float, factor: Tensor | None
) -> Tensor:
    residual = None if hidden is None else hidden.contiguous()
    return _launch(x, norm, residual, x.new_empty(x.shape), eps, factor)


def _launch(
    x: Tensor,
    norm: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    eps: float,
    factor: Tensor | None = None,
) -> Tensor:
    width = x.shape[-1]
    _rms_norm[(x.numel() // width,)](
        x.contiguous(),
        norm,
        residual,
        factor,
        out,
        eps,
        width,
        triton.next_power_of_2(width),
        num_warps=8,
        **launch_options(x.device),
    )
    return out


@triton.jit
def _rms_norm(
    x: tl.tensor,
    norm: tl.tensor,
    residual: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    if norm is not None:
        weights = tl.load(norm + columns, mask=inside).to(tl.float32)
    await_inputs(PDL)
    offsets = tl.program_id(0) * WIDTH + columns
    row = tl.load(x + offsets, mask=inside, other=0.0)
    if residual is not None:
        added = tl.load(residual + offsets, mask=inside)
    if norm is not None:
        row = row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * weights
    if residual is not None:
        row += added
    if factor is not None:
        row *= tl.load(factor).to(tl.float32)
    tl.store(out + offsets, row, mask=inside)
