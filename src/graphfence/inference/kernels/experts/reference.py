"""Products with experts in plain PyTorch, one expert at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.linear.formats import Packed, dequantize, packed
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.ops import Routing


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
