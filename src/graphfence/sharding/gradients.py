"""The collectives at the two ends of a sharded region, with the gradients that belong there.

Outside such a region every rank computes the same values and the same loss. PyTorch's own
gradients for these collectives assume a loss per rank, and would be too large by the rank count.
"""

from typing import Any

import torch
from torch import Tensor

from graphfence.distributed.group import Group


def fan_out(x: Tensor, group: Group) -> Tensor:
    """`x` itself. Its gradient is the sum of all shards'."""
    return _FanOut.apply(x, group) if _tracked(x, group) else x


def sum_shards(x: Tensor, group: Group) -> Tensor:
    return _Sum.apply(x, group) if _tracked(x, group) else group.sum(x)


def join_shards(x: Tensor, group: Group, widths: tuple[int, ...]) -> Tensor:
    return _Join.apply(x, group, widths) if _tracked(x, group) else group.concatenate(x, widths)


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
