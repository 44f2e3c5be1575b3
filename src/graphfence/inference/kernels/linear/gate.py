"""A projection that gates values which were computed elsewhere, such as attention's output."""

import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.linear.activation import activate
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.ops import Activation
from graphfence.inference.kernels.linear.project import product

_BLOCK = 1024


def gate(
    hidden: Tensor,
    norm_weight: Tensor | None,
    matrix: Linear,
    eps: float,
    activation: Activation,
    up: Tensor,
) -> Tensor:
    return apply_gate(product(hidden, norm_weight, matrix, eps), up, *activation)


@custom_op(lambda _, up, *__: up.new_empty(up.shape))
def apply_gate(gates: Tensor, up: Tensor, kind: str, alpha: float, limit: float) -> Tensor:
    out, (tokens, width) = up.new_empty(up.shape), up.shape
    _apply_gate[(tokens, triton.cdiv(width, _BLOCK))](
        gates.contiguous(),
        up.contiguous(),
        out,
        KIND=kind,
        ALPHA=alpha,
        LIMIT=limit,
        WIDTH=width,
        GATES=gates.shape[1],
        BLOCK=_BLOCK,
        **launch_options(up.device, fused=False),
    )
    return out


@triton.jit
def _apply_gate(
    gates: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    GATES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0) * WIDTH + columns, columns < WIDTH
    await_inputs(PDL)
    gate = tl.load(gates + tl.program_id(0) * GATES + columns % GATES, mask=inside, other=0.0)
    values = tl.load(up + offsets, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + offsets, activate(gate, values, KIND, ALPHA, LIMIT), mask=inside)
