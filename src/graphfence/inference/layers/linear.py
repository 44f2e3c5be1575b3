"""Row-parallel products: each rank multiplies its own columns, and the ranks add their results."""

from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from graphfence.distributed.group import Group
from graphfence.distributed.symmetric import sum_buffer
from graphfence.inference.kernels.batch import SMALL_BATCH
from graphfence.inference.kernels.experts.routing import Routing
from graphfence.inference.kernels.linear.fp8_inputs import input_peaks
from graphfence.inference.kernels.linear.linear import Linear, add_limbs
from graphfence.inference.kernels.ops import Ops


@dataclass(frozen=True, slots=True)
class RankContext:
    """What a forward pass runs on: this rank's kernels, and the ranks that share the model."""

    ops: Ops
    group: Group
    # If there is a buffer in symmetric memory, small batches are summed there instead of by NCCL.
    symmetric: Tensor | None


class Product(NamedTuple):
    """`linear(x)` on this rank's columns. With a `routing`, it is summed over a token's experts."""

    x: Tensor
    linear: Linear
    routing: Routing | None = None


def row_parallel(
    rank: RankContext,
    x: Tensor,
    linear: Linear,
    *,
    residual: Tensor | None,
    scale: float,
    routing: Routing | None = None,
    beside: Product | None = None,
) -> Tensor:
    """`residual + scale * linear(x)` over all ranks, in float32. With `routing`, over experts too.

    Only rank 0 adds the residual, so the all-reduce itself yields the new residual stream. The ops
    add the bias along with the residual, and leave it out if there is none. A second product
    `beside` the first has no bias, and is summed in the same all-reduce.
    """
    group, last = rank.group, Product(x, linear, routing)
    if group.rank != 0:
        residual = None
    if beside is not None:
        own = _partial(rank, last, residual, scale)
        if linear.chunk:
            # A kernel would round a residual to float32, so fixed-point sums are added here.
            return add_limbs(group.sum_(own + _partial(rank, beside, None, scale)))
        last, residual = beside, own
    if group.name is None:
        return rank.ops.project(last.x, last.linear, residual, scale, routing=last.routing)
    tokens = x.shape[0]
    out = rank.symmetric if tokens <= SMALL_BATCH else None
    part = _partial(rank, last, residual, scale, out)
    total = group.sum_(part) if out is None else sum_buffer(out, tokens, group.name)
    return add_limbs(total) if linear.chunk else total


def _partial(
    rank: RankContext,
    product: Product,
    residual: Tensor | None,
    scale: float,
    out: Tensor | None = None,
) -> Tensor:
    x, linear, routing = product
    peaks = _shared_input_peaks(x, linear, rank.group)
    return rank.ops.project(
        x, linear, residual, scale, routing=routing, peaks=peaks, partial=True, out=out
    )


def _shared_input_peaks(x: Tensor, linear: Linear, group: Group) -> Tensor | None:
    """Where ranks share a scale of fp8 inputs, they agree on it, as one rank would compute it."""
    if linear.shared_input_groups is None or linear.format is None:
        return None
    (first, count), own = linear.shared_input_groups, input_peaks(x, linear.format)
    last = first + own.shape[-1]
    return group.stack(F.pad(own, (first, count - last))).amax(0)[..., first:last]
