"""The products with experts: mat-vec kernels for one token, and the grouped GEMM for more."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op, returns_nothing
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.experts import batch_one
from graphfence.inference.kernels.experts.route import group
from graphfence.inference.kernels.experts.routing import Routing
from graphfence.inference.kernels.fixed_point import fixed
from graphfence.inference.kernels.linear.epilogue import Epilogue, epilogue, store_result
from graphfence.inference.kernels.linear.formats import packed
from graphfence.inference.kernels.linear.inputs import Source
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.multiply import multiply, sum_dtype
from graphfence.inference.kernels.linear.ops import Activation

_BLOCK = 512


def experts_gate_up(
    hidden: Tensor,
    norm_weight: Tensor,
    matrix: Linear,
    eps: float,
    activation: Activation,
    routing: Routing,
) -> Tensor:
    columns = matrix.shape[0] // routing.count // 2
    out = norm_weight.new_empty((*routing.experts.shape, columns))
    gated_experts(
        out,
        hidden,
        *matrix.operands,
        experts=routing.experts,
        shares=routing.weights,
        groups=routing.groups,
        norm=norm_weight,
        eps=eps,
        bias=matrix.bias,
        exact=matrix.exact,
        **activation._asdict(),
    )
    return out


@custom_op(returns_nothing, mutates=["out"])
def gated_experts(
    out: Tensor,
    hidden: Tensor,
    tensors: list[Tensor],
    format: str,
    experts: Tensor,
    shares: Tensor,
    groups: Tensor,
    norm: Tensor,
    eps: float,
    bias: Tensor | None,
    exact: bool,
    kind: str,
    alpha: float,
    limit: float,
) -> None:
    weight, source = packed(tensors, format), Source(hidden, norm, eps)
    end = epilogue(out, bias=bias, shares=shares, activation=Activation(kind, alpha, limit))
    if len(hidden) == 1 and not exact:
        batch_one.gate_up(source, weight, end, experts)
    else:
        multiply(source, weight, end, groups=groups, exact=exact)


@custom_op(returns_nothing, mutates=["out"])
def summed_experts(
    out: Tensor,
    x: Tensor,
    tensors: list[Tensor],
    format: str,
    experts: Tensor,
    shares: Tensor,
    groups: Tensor,
    peaks: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    scale: float,
    chunk: int,
    limbs: bool,
) -> None:
    """`LinearOps.project` with a routing. With a `chunk`, the sum is in fixed point."""
    weight, source = packed(tensors, format), Source(x, peaks=peaks)
    (tokens, chosen), width = experts.shape, out.shape[-1]
    end = epilogue(out, residual=residual, scale=scale, limbs=limbs)
    if tokens == 1 and not chunk:
        batch_one.project(source, weight, end._replace(bias=bias, shares=shares), experts)
        return
    terms = x.new_empty(
        (tokens, chosen, width), dtype=torch.float64 if chunk else sum_dtype(weight)
    )
    # Fixed-point terms are scaled before they are rounded, and a float sum after it is made.
    own_end = epilogue(terms, scale=scale if chunk else 1.0)
    multiply(source, weight, own_end, groups=groups, exact=chunk > 0, chunk=chunk)
    _sum_experts[(tokens, triton.cdiv(width, _BLOCK))](
        terms,
        experts,
        shares,
        bias,
        end,
        CHOSEN=chosen,
        N=width,
        BLOCK=_BLOCK,
        **launch_options(out.device, fused=False),
    )


def expert_linear(x: Tensor, matrix: Linear, routing: Routing) -> Tensor:
    """Stands in for the reference's inside a CUDA graph. It also takes float32."""
    return expert_products(x, *matrix.operands, routing.experts, routing.count)


def _products(x: Tensor, tensors: list[Tensor], format: str, experts: Tensor, count: int) -> Tensor:
    return x.new_empty((*experts.shape, tensors[0].shape[0] // count), dtype=torch.float32)


@custom_op(_products)
def expert_products(
    x: Tensor, tensors: list[Tensor], format: str, experts: Tensor, count: int
) -> Tensor:
    weight, out = packed(tensors, format), _products(x, tensors, format, experts, count)
    if weight.format is not None:
        # The reference ops have rounded the inputs already.
        weight = weight._replace(format=replace(weight.format, input_group=None))
    group(experts, groups := experts.new_empty((count, 1 + len(x))))
    multiply(Source(x), weight, epilogue(out), groups=groups)
    return out


@triton.jit
def _sum_experts(
    terms: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    bias: tl.tensor,
    end: Epilogue,
    CHOSEN: tl.constexpr,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Adds each token's experts in order. An expert's bias counts by its routing weight."""
    release_next(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    IS_FIXED: tl.constexpr = terms.dtype.element_ty == tl.float64
    inside, total = columns < N, tl.zeros([BLOCK], tl.float64 if IS_FIXED else tl.float32)
    await_inputs(PDL)
    for rank in tl.static_range(CHOSEN):
        pair = token * CHOSEN + rank
        total += tl.load(terms + pair * N + columns, mask=inside)
        if bias is not None:
            own = tl.load(bias + tl.load(experts + pair) * N + columns, mask=inside)
            own = own.to(tl.float32) * tl.load(shares + pair)
            total += fixed(own, end.scale) if IS_FIXED else own
    store_result(end, (total,), token, columns, 0, inside, N)
