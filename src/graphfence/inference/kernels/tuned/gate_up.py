"""Norm, the gate and up projections and SwiGLU in one kernel."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels import reference
from graphfence.inference.kernels.tuned.dependent import await_inputs
from graphfence.inference.kernels.tuned.matvec import first_tile, launch, multiply, split_pairs
from graphfence.inference.kernels.tuned.rms_norm import rms_norm


def gate_up(
    hidden: Tensor, gain: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> Tensor:
    if hidden.shape[1] > 1:
        return reference.swiglu(F.linear(rms_norm(hidden, gain, eps), weight, bias))
    return gate_up_decode(hidden, gain, weight, bias, eps)


def _output(hidden: Tensor, gain: Tensor, weight: Tensor, *_: object) -> Tensor:
    return weight.new_empty((hidden.shape[0], 1, weight.shape[0] // 2))


@custom_op(_output)
def gate_up_decode(
    hidden: Tensor, gain: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> Tensor:
    out = _output(hidden, gain, weight)
    launch(_gate_up, hidden, gain, weight, eps, bias, out)
    return out


@triton.jit
def _gate_up(
    x: tl.tensor,
    gain: tl.tensor,
    weight: tl.tensor,
    eps: float,
    bias: tl.tensor,
    out: tl.tensor,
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
    HALF: tl.constexpr = N // 2
    first = tl.program_id(0) * (ROWS // 2)
    # A gate row, then its up row.
    slots = tl.arange(0, ROWS)
    rows = tl.minimum(first + slots // 2, HALF - 1) + slots % 2 * HALF
    starts = weight + rows.to(tl.int64) * K
    tile = first_tile(starts, K, COLUMNS, SLICES, HOLDS, AHEAD, PDL)
    await_inputs(PDL)
    product = multiply(tile, starts, x, gain, eps, K, BATCH, LANES, COLUMNS, SLICES)
    if bias is not None:
        product += tl.load(bias + rows).to(tl.float32)[None, :]
    gate, up = split_pairs(product)
    lanes = tl.arange(0, LANES)[:, None]
    columns = first + tl.arange(0, ROWS // 2)[None, :]
    inside = (lanes < BATCH) & (columns < HALF)
    tl.store(out + lanes * HALF + columns, gate * tl.sigmoid(gate) * up, mask=inside)
