"""Attention over the live pages of the cache. It also takes float32."""

import math

from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.ops import SMALL_BATCH, Batch
from graphfence.inference.kernels.tuned.attend_decode import attend_decode
from graphfence.inference.kernels.tuned.attend_prefill import attend_prefill


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    scale: float,
    window: int,
    group: int,
    skipped: int,
) -> Tensor:
    places = (batch.slots, batch.positions, batch.layout, batch.page_table, batch.arrivals)
    return paged_attention(queries, keys, values, *places, scale, window, group, skipped)


def _output(queries: Tensor, *_: object) -> Tensor:
    tokens, heads, width = queries.shape
    return queries.new_empty((tokens, heads * width))


@custom_op(_output, mutates=["arrivals"])
def paged_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    positions: Tensor,
    layout: Tensor,
    page_table: Tensor,
    arrivals: Tensor,
    scale: float,
    window: int,
    group: int,
    skipped: int,
) -> Tensor:
    out = _output(queries)
    tensors = (queries.contiguous(), keys, values, slots, positions, layout, page_table, out)
    # The kernels take powers of 2, which the hardware computes directly.
    settings = (scale * math.log2(math.e), window, group, skipped)
    attend_decode(tensors, arrivals, *settings)
    if len(queries) > SMALL_BATCH:
        attend_prefill(tensors, *settings)
    return out
