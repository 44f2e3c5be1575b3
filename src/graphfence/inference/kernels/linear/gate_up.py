"""Norm, the gate and up projections and their activation: in one kernel for a small batch."""

import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.dependent_launch import await_inputs
from graphfence.inference.kernels.linear import matvec
from graphfence.inference.kernels.linear.activation import activate
from graphfence.inference.kernels.linear.epilogue import epilogue
from graphfence.inference.kernels.linear.formats import packed
from graphfence.inference.kernels.linear.inputs import Source
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.matvec import first_tile, split_pairs, times_inputs
from graphfence.inference.kernels.linear.multiply import multiply, uses_matvec
from graphfence.inference.kernels.linear.ops import SILU, Activation
from graphfence.inference.kernels.linear.prefetch import prefetch
from graphfence.inference.kernels.linear.weights import Operand


def gate_up(
    hidden: Tensor,
    norm_weight: Tensor | None,
    matrix: Linear,
    eps: float,
    activation: Activation = SILU,
) -> Tensor:
    return gated_product(
        hidden,
        *matrix.operands,
        norm=norm_weight,
        eps=eps,
        bias=matrix.bias,
        exact=matrix.exact,
        **activation._asdict(),
    )


def _output(hidden: Tensor, tensors: list[Tensor], format: str, *_: object) -> Tensor:
    weight = packed(tensors, format)
    return hidden.new_empty((hidden.shape[0], weight.shape[0] // 2), dtype=weight.dtype)


@custom_op(_output)
def gated_product(
    hidden: Tensor,
    tensors: list[Tensor],
    format: str,
    norm: Tensor | None,
    eps: float,
    bias: Tensor | None,
    exact: bool,
    kind: str,
    alpha: float,
    limit: float,
) -> Tensor:
    weight, out = packed(tensors, format), _output(hidden, tensors, format)
    source = Source(hidden, norm, eps)
    if uses_matvec(weight, len(hidden), exact):
        matvec.launch(_gate_up, source, weight, bias, out, kind, alpha, limit)
    else:
        end = epilogue(out, bias=bias, activation=Activation(kind, alpha, limit))
        multiply(source, weight, end, exact=exact)
    return out


@triton.jit
def _gate_up(
    x: tl.tensor,
    norm: tl.tensor,
    weight: Operand,
    eps: float,
    bias: tl.tensor,
    out: tl.tensor,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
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
    HALF: tl.constexpr = N // 2
    first = tl.program_id(0) * (ROWS // 2)
    # A gate row, then its up row.
    slots = tl.arange(0, ROWS)
    rows = tl.minimum(first + slots // 2, HALF - 1) + slots % 2 * HALF
    tile = first_tile(weight, rows, K, COLUMNS, SLICES, HOLDS, PDL)
    prefetch(weight, rows, early, N, K, HOLDS * COLUMNS, True, PDL)
    await_inputs(PDL)
    product = times_inputs(tile, weight, rows, x, norm, eps, K, BATCH, VECTORS, COLUMNS, SLICES)
    if bias is not None:
        product += tl.load(bias + rows).to(tl.float32)[None, :]
    gate, up = split_pairs(product)
    members = tl.arange(0, VECTORS)[:, None]
    columns = first + tl.arange(0, ROWS // 2)[None, :]
    inside = (members < BATCH) & (columns < HALF)
    tl.store(out + members * HALF + columns, activate(gate, up, KIND, ALPHA, LIMIT), mask=inside)
