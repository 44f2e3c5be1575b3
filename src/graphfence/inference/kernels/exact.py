"""The reference ops on a CPU, with bits that depend on nothing but a token's own sequence.

Each step that sums or is transcendental is a custom op, because the compiler has its own versions.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.experts import reference as reference_experts
from graphfence.inference.kernels.experts.reference import by_expert
from graphfence.inference.kernels.experts.routing import Routing
from graphfence.inference.kernels.linear import exact_sums
from graphfence.inference.kernels.linear.formats import Packed, dequantize, packed
from graphfence.inference.kernels.linear.fp8_inputs import round_inputs
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.ops import Activation
from graphfence.inference.kernels.norm import exact as exact_rows
from graphfence.inference.kernels.reference import Reference
from graphfence.inference.kernels.sampling import reference as reference_sampling

# So many weights are converted to float64 at a time, which keeps them in a CPU's cache.
_BLOCK = 1 << 16


def _blocks(weight: Packed) -> Iterator[Tensor]:
    rows, step = weight.shape[0], max(16, _BLOCK // weight.shape[1])
    for first in range(0, rows, step):
        yield dequantize(weight, slice(first, min(first + step, rows)))


def _products(x: Tensor, tensors: list[Tensor], _: str) -> Tensor:
    return x.new_empty((x.shape[0], tensors[0].shape[0]), dtype=torch.float64)


@custom_op(_products)
def exact_products(x: Tensor, tensors: list[Tensor], format: str) -> Tensor:
    """float64: `x` times a matrix whose columns no other rank shares."""
    halves, blocks = exact_sums.halves(x), _blocks(packed(tensors, format))
    return torch.cat([exact_sums.product(halves, block) for block in blocks], dim=1)


def _partial_sum(x: Tensor, tensors: list[Tensor], *_: object) -> Tensor:
    return x.new_empty((x.shape[0], 2, tensors[0].shape[0]), dtype=torch.float64)


@custom_op(_partial_sum)
def exact_partial_sum(
    x: Tensor,
    tensors: list[Tensor],
    format: str,
    bias: Tensor | None,
    residual: Tensor | None,
    chunk: int,
    scale: float,
) -> Tensor:
    weight, halves = packed(tensors, format), exact_sums.halves(x, chunk)
    terms = (exact_sums.chunk_products(halves, b) for b in _blocks(weight))
    out = torch.cat([exact_sums.fixed_sum(each * scale) for each in terms], dim=2)
    if bias is not None:
        out += exact_sums.fixed_sum(bias.double()[None, None] * scale)
    if residual is not None:
        out += exact_sums.fixed_sum(residual[None])
    return out


@custom_op(reference_experts.products_like)
def exact_expert_products(
    x: Tensor, tensors: list[Tensor], format: str, experts: Tensor, count: int
) -> Tensor:
    out = reference_experts.products_like(x, tensors, format, experts, count)
    for places, inputs, weight in by_expert(x, packed(tensors, format), experts, count):
        out[places] = exact_sums.product(exact_sums.halves(inputs), weight).float()
    return out


def _expert_sum(x: Tensor, tensors: list[Tensor], _: str, count: int, *__: object) -> Tensor:
    return x.new_empty((x.shape[0], 2, tensors[0].shape[0] // count), dtype=torch.float64)


@custom_op(_expert_sum)
def exact_expert_sum(
    x: Tensor,
    tensors: list[Tensor],
    format: str,
    count: int,
    experts: Tensor,
    shares: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    chunk: int,
    scale: float,
) -> Tensor:
    out = _expert_sum(x, tensors, format, count).zero_()
    for (tokens, _), inputs, weight in by_expert(x, packed(tensors, format), experts, count):
        terms = exact_sums.chunk_products(exact_sums.halves(inputs, chunk), weight)
        out[tokens] += exact_sums.fixed_sum(terms * scale)
    if bias is not None:
        biases = bias.view(count, -1)[experts.T].double() * shares.T[..., None]
        out += exact_sums.fixed_sum(biases * scale)
    return out if residual is None else out + exact_sums.fixed_sum(residual[None])


def _expert_linear(x: Tensor, matrix: Linear, routing: Routing) -> Tensor:
    return exact_expert_products(x, *matrix.operands, routing.experts, routing.count)


class Exact(Reference):
    """A partial product is a fixed-point [tokens, 2, width].

    What passes from step to step is float32, since the compiler skips roundings to 16 bits.
    """

    row_sums = staticmethod(exact_rows.row_sums)
    inverse_root = staticmethod(exact_rows.inverse_root)
    softmax = staticmethod(exact_rows.softmax)
    soft_cap = staticmethod(exact_rows.soft_cap)
    normed = rms_norm = staticmethod(exact_rows.normed)
    adjust = staticmethod(custom_op(exact_rows.like, prefix="exact_")(reference_sampling.adjust))
    threshold = staticmethod(
        custom_op(lambda x, *_: x.new_empty(x.shape[0]), prefix="exact_")(
            reference_sampling.threshold
        )
    )
    best_token = staticmethod(
        custom_op(lambda x, *_: x.new_empty((x.shape[0], 2)), prefix="exact_")(
            reference_sampling.best_token
        )
    )

    def __init__(self) -> None:
        super().__init__(expert_linear=_expert_linear)

    def activate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        return exact_rows.activate(gate, up, *activation)

    @staticmethod
    def linear(x: Tensor, matrix: Linear, bias: Tensor | None) -> Tensor:
        product = exact_products(x, *matrix.operands)
        return (product if bias is None else product + bias).float()

    def summed(
        self,
        x: Tensor,
        matrix: Linear,
        bias: Tensor | None,
        residual: Tensor | None,
        scale: float,
        routing: Routing | None,
    ) -> Tensor:
        if routing is None:
            return exact_partial_sum(x, *matrix.operands, bias, residual, matrix.chunk, scale)
        tables = routing.count, routing.experts, routing.weights
        return exact_expert_sum(x, *matrix.operands, *tables, bias, residual, matrix.chunk, scale)

    def head(
        self, hidden: Tensor, norm_weight: Tensor, matrix: Linear, eps: float, scale: float
    ) -> Tensor:
        x = round_inputs(self.rms_norm(hidden, norm_weight, eps), matrix.format)
        return (exact_products(x, *matrix.operands) * scale).float()
