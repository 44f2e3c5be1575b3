"""Attention over the live pages of the cache. It also takes float32."""

import math

from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels import tiles
from graphfence.inference.kernels.attention.batch_one import attend_alone
from graphfence.inference.kernels.attention.decode import attend_decode
from graphfence.inference.kernels.attention.exact_decode import attend_exactly
from graphfence.inference.kernels.attention.prefill import attend_prefill
from graphfence.inference.kernels.ops import PAGE_TOKENS, REACHES, SMALL_BATCH, Batch


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    scale: float,
    window: int,
    group: int,
    skipped: int,
    sinks: Tensor | None = None,
    exact: bool = False,
) -> Tensor:
    places = (batch.slots, batch.positions, batch.rows, batch.layout, batch.page_table)
    return paged_attention(
        *(queries, keys, values, sinks, *places, batch.arrivals, batch.first_pages),
        *(scale, window, group, skipped, exact),
    )


def _output(queries: Tensor, *_: object) -> Tensor:
    tokens, heads, width = queries.shape
    return queries.new_empty((tokens, heads * width))


@custom_op(_output, mutates=["arrivals"])
def paged_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor | None,
    slots: Tensor,
    positions: Tensor,
    cache_rows: Tensor,
    layout: Tensor,
    page_table: Tensor,
    arrivals: Tensor,
    first_pages: Tensor,
    scale: float,
    window: int,
    group: int,
    skipped: int,
    exact: bool,
) -> Tensor:
    out = _output(queries)
    inputs = (queries.contiguous(), keys, values, sinks, slots, positions)
    # The kernels take powers of 2, which the hardware computes directly.
    scale *= math.log2(math.e)
    settings = (scale, window, group, skipped)
    reach = len(first_pages) * PAGE_TOKENS
    context = min(reach, window or reach)
    tile = None
    if len(queries) == 1 and context <= REACHES[-2] and not exact:
        tile = tiles.lone_attention(context, queries.shape[2], keys.itemsize)
    if tile is not None:
        tensors = (*inputs, cache_rows, first_pages, page_table, out)
        # A window that covers the reach hides nothing.
        window = window if context < reach else 0
        attend_alone(tensors, arrivals, context, tile, scale, window, group, skipped)
        return out
    if exact:
        attend_exactly((*inputs, layout, page_table, out), arrivals, *settings)
    else:
        attend_decode((*inputs, cache_rows, layout, page_table, out), arrivals, *settings)
    if len(queries) > SMALL_BATCH:
        attend_prefill((*inputs, layout, page_table, out), *settings, exact)
    return out
