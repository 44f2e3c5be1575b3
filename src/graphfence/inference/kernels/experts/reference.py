"""Sigmoid routing, and products with one expert at a time, in plain PyTorch."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.experts.routing import Routing
from graphfence.inference.kernels.linear.exact_sums import in_order
from graphfence.inference.kernels.linear.formats import Packed, dequantize, packed
from graphfence.inference.kernels.linear.linear import Linear


def expert_linear(x: Tensor, matrix: Linear, routing: Routing) -> Tensor:
    """float32 [tokens, chosen, an expert's rows], with no bias.

    `x` is [tokens, chosen, columns], or [tokens, 1, columns] where a token's experts share it.
    """
    return experts_in_turn(x, *matrix.operands, routing.experts, routing.count)


def by_expert(
    x: Tensor, weight: Packed, experts: Tensor, count: int
) -> Iterator[tuple[tuple[Tensor, ...], Tensor, Tensor]]:
    """For each expert in use: its places in `experts`, their inputs, and its weights."""
    x, rows = x.expand(*experts.shape, -1), weight.shape[0] // count
    for expert in experts.unique().tolist():
        places = torch.where(experts == expert)
        yield places, x[places], dequantize(weight, slice(expert * rows, (expert + 1) * rows))


def products_like(
    x: Tensor, tensors: list[Tensor], format: str, experts: Tensor, count: int
) -> Tensor:
    return x.new_empty((*experts.shape, tensors[0].shape[0] // count), dtype=torch.float32)


# Opaque to the compiler, because its shapes follow the routing.
@custom_op(products_like)
def experts_in_turn(
    x: Tensor, tensors: list[Tensor], format: str, experts: Tensor, count: int
) -> Tensor:
    out = products_like(x, tensors, format, experts, count)
    for places, inputs, weight in by_expert(x, packed(tensors, format), experts, count):
        out[places] = F.linear(inputs, weight).float()
    return out


def _routing_like(logits: Tensor, _: Tensor | None, chosen: int, *__: object) -> tuple[Tensor, ...]:
    shape = logits.shape[0], chosen
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape)


# Opaque to the compiler and in float64, so that it also serves `--exact`.
@custom_op(_routing_like)
def routed_by_sigmoid(
    logits: Tensor,
    correction_bias: Tensor | None,
    chosen: int,
    renormalizes: bool,
    groups: int,
    chosen_groups: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The experts and the weights of a `Routing`: see `SigmoidRouting`."""
    scores = 1 / (1 + (-logits.double()).exp())
    merits = scores if correction_bias is None else scores + correction_bias
    if chosen_groups < groups:
        grouped = merits.unflatten(-1, (groups, -1))
        order = _best_first(grouped.topk(2).values.sum(-1))
        dropped = order[:, chosen_groups:, None].expand(-1, -1, grouped.shape[-1])
        merits = grouped.scatter(1, dropped, -torch.inf).flatten(1)
    experts = _best_first(merits)[:, :chosen]
    weights = scores.gather(1, experts)
    if renormalizes:
        weights = weights / (in_order(weights) + 1e-20)
    return experts.int().contiguous(), (weights * scale).float().contiguous()


def _best_first(merits: Tensor) -> Tensor:
    # `topk` does not say who wins a tie.
    return merits.argsort(dim=-1, descending=True, stable=True)
