"""The ops on experts: mat-vec kernels for one token, and a grouped GEMM for more."""

import torch
import triton
from torch import Tensor

from graphfence.compat.custom_op import custom_op, returns_nothing
from graphfence.inference.kernels.dependent_launch import launch_options
from graphfence.inference.kernels.experts import grouped
from graphfence.inference.kernels.experts import tiles as expert_tiles
from graphfence.inference.kernels.experts.batch_one import lone_gate_up, lone_project
from graphfence.inference.kernels.experts.route import group
from graphfence.inference.kernels.linear.formats import packed
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.weights import operand
from graphfence.inference.kernels.norm.rms_norm import narrowed
from graphfence.inference.kernels.ops import Activation, Routing

_BLOCK = 512


def experts_gate_up(
    hidden: Tensor,
    norm_weight: Tensor,
    matrix: Linear,
    eps: float,
    activation: Activation,
    routing: Routing,
) -> Tensor:
    tables = routing.experts, routing.weights, routing.groups
    return gated_experts(
        hidden, *matrix.operands, *tables, norm_weight, matrix.bias, eps, *activation
    )


def experts_project(
    x: Tensor, matrix: Linear, residual: Tensor | None, scale: float, routing: Routing
) -> Tensor:
    tables = routing.experts, routing.weights, routing.groups
    return summed_experts(x, *matrix.operands, *tables, matrix.bias, residual, scale)


def experts_project_into(
    x: Tensor, matrix: Linear, residual: Tensor | None, scale: float, routing: Routing, out: Tensor
) -> None:
    tables = routing.experts, routing.weights, routing.groups
    summed_experts_into(x, *matrix.operands, *tables, matrix.bias, residual, scale, out)


def expert_linear(x: Tensor, matrix: Linear, routing: Routing) -> Tensor:
    """For the reference ops in a CUDA graph. It also takes float32."""
    return expert_products(x, *matrix.operands, routing.experts, routing.count)


def _inner(
    hidden: Tensor,
    tensors: list[Tensor],
    format: str,
    experts: Tensor,
    shares: Tensor,
    groups: Tensor,
    *_: object,
) -> Tensor:
    weight = packed(tensors, format)
    columns = weight.shape[0] // groups.shape[0] // 2
    return hidden.new_empty((*experts.shape, columns), dtype=weight.dtype)


@custom_op(_inner)
def gated_experts(
    hidden: Tensor,
    tensors: list[Tensor],
    format: str,
    experts: Tensor,
    shares: Tensor,
    groups: Tensor,
    norm: Tensor,
    bias: Tensor | None,
    eps: float,
    kind: str,
    alpha: float,
    limit: float,
) -> Tensor:
    weight, out = packed(tensors, format), _inner(hidden, tensors, format, experts, shares, groups)
    (tokens, chosen, columns), activation = out.shape, (kind, alpha, limit)
    if tokens > 1:
        x = narrowed(hidden, norm, eps, weight.dtype)[:, None]
        grouped.launch(grouped.grouped_gate_up, x, weight, groups, out, bias, shares, *activation)
        return out
    tile = expert_tiles.lone(True, weight)
    lone_gate_up[(triton.cdiv(2 * columns, tile["ROWS"]), chosen)](
        *(hidden.contiguous(), norm, operand(weight), eps, experts, shares, bias, out),
        *(*activation, columns, weight.shape[1]),
        **tile,
        **launch_options(weight.device),
    )
    return out


def _sum(
    x: Tensor,
    tensors: list[Tensor],
    format: str,
    experts: Tensor,
    shares: Tensor,
    groups: Tensor,
    *_: object,
) -> Tensor:
    return shares.new_empty((x.shape[0], tensors[0].shape[0] // groups.shape[0]))


@custom_op(_sum)
def summed_experts(
    x: Tensor,
    tensors: list[Tensor],
    format: str,
    experts: Tensor,
    shares: Tensor,
    groups: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    scale: float,
) -> Tensor:
    out = _sum(x, tensors, format, experts, shares, groups)
    summed_experts_into(x, tensors, format, experts, shares, groups, bias, residual, scale, out)
    return out


@custom_op(returns_nothing, mutates=["out"])
def summed_experts_into(
    x: Tensor,
    tensors: list[Tensor],
    format: str,
    experts: Tensor,
    shares: Tensor,
    groups: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    scale: float,
    out: Tensor,
) -> None:
    weight, (tokens, chosen), width = packed(tensors, format), experts.shape, out.shape[1]
    rest = (
        experts,
        shares,
        None if residual is None else bias,
        residual,
        out,
        scale,
        chosen,
        width,
    )
    options = launch_options(weight.device)
    if tokens > 1:
        terms = out.new_empty((tokens, chosen, width))
        grouped.launch(grouped.grouped_product, x, weight, groups, terms)
        grouped.sum_experts[(tokens, triton.cdiv(width, _BLOCK))](terms, *rest, _BLOCK, **options)
        return
    tile = expert_tiles.lone(False, weight)
    lone_project[(triton.cdiv(width, tile["ROWS"]),)](
        x.contiguous(), operand(weight), *rest, weight.shape[1], **tile, **options
    )


def _products(x: Tensor, tensors: list[Tensor], format: str, experts: Tensor, count: int) -> Tensor:
    return x.new_empty((*experts.shape, tensors[0].shape[0] // count), dtype=torch.float32)


@custom_op(_products)
def expert_products(
    x: Tensor, tensors: list[Tensor], format: str, experts: Tensor, count: int
) -> Tensor:
    out, groups = (
        _products(x, tensors, format, experts, count),
        experts.new_empty((count, 1 + len(x))),
    )
    group(experts, groups)
    grouped.launch(grouped.grouped_product, x, packed(tensors, format), groups, out)
    return out
