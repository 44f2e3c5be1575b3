"""Row-parallel products: each rank multiplies its own columns, and the ranks add their results."""

from dataclasses import dataclass

from torch import Tensor

from graphfence.distributed.group import Group
from graphfence.distributed.symmetric import sum_buffer
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.ops import SMALL_BATCH, Ops, Routing


@dataclass(frozen=True, slots=True)
class RankContext:
    """What a forward pass runs on: this rank's kernels, and the ranks that share the model."""

    ops: Ops
    group: Group
    # If there is a buffer in symmetric memory, small batches are summed there instead of by NCCL.
    symmetric: Tensor | None


def row_parallel(
    rank: RankContext,
    x: Tensor,
    linear: Linear,
    *,
    residual: Tensor | None,
    scale: float,
    routing: Routing | None = None,
) -> Tensor:
    """`residual + scale * linear(x)` over all ranks, in float32. With `routing`, over experts too.

    Only rank 0 adds the residual, so the all-reduce itself yields the new residual stream. The ops
    add the bias along with the residual, and leave it out if there is none.
    """
    ops, group, buffer = rank.ops, rank.group, rank.symmetric
    if group.rank != 0:
        residual = None
    if buffer is None or group.name is None or x.shape[0] > SMALL_BATCH:
        if routing is None:
            partial = ops.project(x, linear, residual, scale)
        else:
            partial = ops.experts_project(x, linear, residual, scale, routing)
        return ops.total(group.sum_(partial))
    if routing is None:
        ops.project_into(x, linear, residual, scale, buffer)
    else:
        ops.experts_project_into(x, linear, residual, scale, routing, buffer)
    return ops.total(sum_buffer(buffer, x.shape[0], group.name))
