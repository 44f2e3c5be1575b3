"""The collectives at the two ends of a sharded region, with the gradients that belong there.

Outside such a region every rank computes the same values and the same loss. PyTorch's own
gradients for these collectives assume a loss per rank, and would be too large by the rank count.
"""

from typing import Any

import torch
from torch import Tensor

from graphfence.distributed.group import Group


def fan_out(x: Tensor, group: Group) -> Tensor:
    """Returns `x`, and sums its gradient over the ranks in the backward pass."""
    return _FanOut.apply(x, group) if _tracked(x, group) else x


def sum_shards(x: Tensor, group: Group) -> Tensor:
    return _Sum.apply(x, group) if _tracked(x, group) else group.sum(x)


def join_shards(x: Tensor, group: Group, widths: tuple[int, ...]) -> Tensor:
    return _Join.apply(x, group, widths) if _tracked(x, group) else group.concatenate(x, widths)


def float32_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` of 16-bit operands, with the float32 accumulator as its result."""
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        return _Float32Linear.apply(x, weight)
    return _float32_product(x, weight)


def _float32_product(x: Tensor, weight: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if x.is_cuda:
        with torch.autocast("cuda", enabled=False):
            out = torch.mm(rows, weight.T, out_dtype=torch.float32)
    else:
        # Only CUDA has out_dtype. The operands convert exactly, so the result is the same.
        with torch.autocast("cpu", enabled=False):
            out = torch.mm(rows.float(), weight.float().T)
    return out.view(*x.shape[:-1], len(weight))


def _tracked(x: Tensor, group: Group) -> bool:
    return group.name is not None and torch.is_grad_enabled() and x.requires_grad


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.group.sum(gradient), None


class _Float32Linear(torch.autograd.Function):
    """PyTorch has no derivative for `out_dtype`. The backward pass is a 16-bit linear layer's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _float32_product(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        gradient, (for_x, for_weight) = gradient.to(x.dtype), ctx.needs_input_grad
        rows, inputs = gradient.reshape(-1, len(weight)), x.reshape(-1, x.shape[-1])
        return gradient @ weight if for_x else None, rows.T @ inputs if for_weight else None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        return group.sum(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, widths: tuple[int, ...]) -> Tensor:
        ctx.start, ctx.width = sum(widths[: group.rank]), widths[group.rank]
        return group.concatenate(x, widths)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.narrow(-1, ctx.start, ctx.width), None, None
