"""A projection, with a norm before it or the residual after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op, returns_nothing
from graphfence.inference.kernels import reference
from graphfence.inference.kernels.tuned.dependent import await_inputs
from graphfence.inference.kernels.tuned.matvec import first_tile, launch, multiply


def project(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, scale: float
) -> Tensor:
    return project_decode(x, None, weight, bias, residual, 0.0, scale)


def head(hidden: Tensor, gain: Tensor, weight: Tensor, eps: float, scale: float) -> Tensor:
    if hidden.shape[1] > 1:
        return reference.head(hidden, gain, weight, eps, scale)
    return project_decode(hidden, gain, weight, None, None, eps, scale)


def _output(x: Tensor, gain: Tensor | None, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((x.shape[0], 1, weight.shape[0]), dtype=torch.float32)


@custom_op(_output)
def project_decode(
    x: Tensor,
    gain: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    scale: float,
) -> Tensor:
    out = _output(x, gain, weight)
    launch(_project, x, gain, weight, eps, bias, residual, out, scale)
    return out


@custom_op(returns_nothing, mutates=["out"])
def project_into(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    scale: float,
    out: Tensor,
) -> None:
    """`project`, written to the start of a float32 buffer."""
    launch(_project, x, None, weight, 0.0, bias, residual, out, scale)


@triton.jit
def _project(
    x: tl.tensor,
    gain: tl.tensor,
    weight: tl.tensor,
    eps: float,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    scale: float,
    N: tl.constexpr,
    K: tl.constexpr,
    BATCH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICES: tl.constexpr,
    HOLDS: tl.constexpr,
    AHEAD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wanted = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(wanted, N - 1)
    starts = weight + rows.to(tl.int64) * K
    tile = first_tile(starts, K, COLUMNS, SLICES, HOLDS, AHEAD, PDL)
    await_inputs(PDL)
    lanes = tl.arange(0, LANES)[:, None]
    offsets = lanes * N + wanted[None, :]
    inside = (lanes < BATCH) & (wanted < N)[None, :]
    added = tl.zeros([LANES, ROWS], tl.float32)
    if residual is not None:
        added = tl.load(residual + offsets, mask=inside)
    if bias is not None:
        added += tl.load(bias + rows).to(tl.float32)[None, :] * scale
    product = multiply(tile, starts, x, gain, eps, K, BATCH, LANES, COLUMNS, SLICES)
    tl.store(out + offsets, product * scale + added, mask=inside)
