"""The tuned ops, with bits that depend on nothing but a token's own sequence."""

from functools import partial

import torch
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels import tuned
from graphfence.inference.kernels.attention.qkv_across import head_squares, rotated_across
from graphfence.inference.kernels.experts.exact import fixed_experts, ordered_gated_experts
from graphfence.inference.kernels.experts.route import best_experts
from graphfence.inference.kernels.linear.exact_products import (
    fixed_product,
    ordered_gate,
    ordered_product,
)
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.norm.rms_norm import narrowed
from graphfence.inference.kernels.ops import (
    SILU,
    Activation,
    Batch,
    HeadTable,
    Routing,
)


class TunedExact:
    """A rank that is `alone` rounds its own sums. Others hand theirs on in fixed point."""

    locate = staticmethod(tuned.locate)
    embed = staticmethod(tuned.embed)
    add_norm = staticmethod(tuned.add_norm)
    qkv_normed = staticmethod(tuned.qkv_normed)
    attend = staticmethod(partial(tuned.attend, exact=True))
    adjust = staticmethod(tuned.adjust)
    threshold = staticmethod(tuned.threshold)
    best_token = staticmethod(tuned.best_token)
    advance = staticmethod(tuned.advance)

    def __init__(self, alone: bool) -> None:
        self._dtype = torch.float32 if alone else torch.float64

    def qkv(
        self,
        hidden: Tensor,
        norm_weight: Tensor | None,
        matrix: Linear,
        head_norms: tuple[Tensor, Tensor] | None,
        eps: float,
        rotation: Tensor,
        batch: Batch,
        keys: Tensor,
        values: Tensor,
    ) -> Tensor:
        projected = _projected(hidden, norm_weight, matrix, eps)
        places = (rotation, batch.positions, batch.rows, keys, values)
        return rotated_across(projected, None, 0, *(head_norms or (None, None)), eps, *places)

    def qkv_squares(
        self,
        hidden: Tensor,
        norm_weight: Tensor | None,
        matrix: Linear,
        eps: float,
        table: HeadTable,
    ) -> tuple[Tensor, Tensor]:
        projected = _projected(hidden, norm_weight, matrix, eps)
        return projected, head_squares(projected, list(table))

    def gate_up(
        self,
        hidden: Tensor,
        norm_weight: Tensor | None,
        matrix: Linear,
        eps: float,
        activation: Activation = SILU,
    ) -> Tensor:
        x = operand_of(hidden, norm_weight, eps, matrix.packed.dtype)
        return ordered_gate(x, *matrix.operands, matrix.bias, *activation)

    def project(self, x: Tensor, matrix: Linear, residual: Tensor | None, scale: float) -> Tensor:
        out = x.new_empty((x.shape[0], matrix.shape[0]), dtype=self._dtype)
        self.project_into(x, matrix, residual, scale, out)
        return out

    def project_into(
        self, x: Tensor, matrix: Linear, residual: Tensor | None, scale: float, out: Tensor
    ) -> None:
        added = (None if residual is None else matrix.bias, residual)
        fixed_product(x, *matrix.operands, *added, matrix.chunk, scale, out)

    def route(
        self,
        hidden: Tensor,
        norm_weight: Tensor,
        router: Linear,
        eps: float,
        chosen: int,
        renormalizes: bool,
    ) -> Routing:
        logits = _projected(hidden, norm_weight, router, eps)
        return Routing(router.shape[0], *best_experts(logits, chosen, renormalizes, True))

    def experts_gate_up(
        self,
        hidden: Tensor,
        norm_weight: Tensor,
        matrix: Linear,
        eps: float,
        activation: Activation,
        routing: Routing,
    ) -> Tensor:
        x = operand_of(hidden, norm_weight, eps, norm_weight.dtype)
        tables = routing.weights, routing.groups
        return ordered_gated_experts(x, *matrix.operands, *tables, matrix.bias, *activation)

    def experts_project(
        self, x: Tensor, matrix: Linear, residual: Tensor | None, scale: float, routing: Routing
    ) -> Tensor:
        out = x.new_empty((x.shape[0], matrix.shape[0] // routing.count), dtype=self._dtype)
        self.experts_project_into(x, matrix, residual, scale, routing, out)
        return out

    def experts_project_into(
        self,
        x: Tensor,
        matrix: Linear,
        residual: Tensor | None,
        scale: float,
        routing: Routing,
        out: Tensor,
    ) -> None:
        tables = routing.experts, routing.weights, routing.groups
        added = (None if residual is None else matrix.bias, residual)
        fixed_experts(x, *matrix.operands, *tables, *added, matrix.chunk, scale, out)

    def total(self, summed: Tensor) -> Tensor:
        # Any order adds the limbs with no rounding.
        return (summed.sum(1, dtype=torch.float64) if summed.dim() == 3 else summed).float()

    def head(
        self, hidden: Tensor, norm_weight: Tensor, matrix: Linear, eps: float, scale: float
    ) -> Tensor:
        x = operand_of(hidden, norm_weight, eps, norm_weight.dtype)
        return ordered_product(x, *matrix.operands, None, scale)


def _projected(hidden: Tensor, norm: Tensor | None, matrix: Linear, eps: float) -> Tensor:
    x = operand_of(hidden, norm, eps, matrix.packed.dtype)
    return ordered_product(x, *matrix.operands, matrix.bias, 1.0)


@custom_op(lambda hidden, norm, eps, dtype: hidden.new_empty(hidden.shape, dtype=dtype))
def operand_of(hidden: Tensor, norm: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    return narrowed(hidden, norm, eps, dtype)
