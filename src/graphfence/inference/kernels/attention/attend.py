"""Attention over the paged KV cache: chooses a step's kernels. It also takes float32."""

import math

from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels import tiles
from graphfence.inference.kernels.attention.arguments import AttentionArguments
from graphfence.inference.kernels.attention.batch_one import attend_batch_one
from graphfence.inference.kernels.attention.decode import attend_decode
from graphfence.inference.kernels.attention.exact_decode import attend_exactly
from graphfence.inference.kernels.attention.ops import UNSCALED, CacheScales
from graphfence.inference.kernels.attention.prefill import attend_prefill
from graphfence.inference.kernels.batch import CONTEXT_BUCKETS, PAGE_TOKENS, SMALL_BATCH, Batch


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
    cache_scales: CacheScales = UNSCALED,
) -> Tensor:
    return paged_attention(
        queries,
        keys,
        values,
        sinks,
        slots=batch.slots,
        positions=batch.positions,
        cache_rows=batch.rows,
        layout=batch.layout,
        page_table=batch.page_table,
        arrivals=batch.arrivals,
        first_pages=batch.first_pages,
        scale=scale * cache_scales.keys,
        value_scale=cache_scales.values,
        window=window,
        group=group,
        skipped=skipped,
        exact=exact,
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
    value_scale: float,
    window: int,
    group: int,
    skipped: int,
    exact: bool,
) -> Tensor:
    out, (tokens, heads, width) = _output(queries), queries.shape
    common = AttentionArguments(
        queries=queries.contiguous(),
        keys=keys,
        values=values,
        sinks=sinks,
        slots=slots,
        positions=positions,
        page_table=page_table,
        result=(out, None if value_scale == 1 else value_scale),
        scale=scale * math.log2(math.e),
        stride=page_table.stride(0),
        skipped=skipped,
        WINDOW=window,
        HEADS=heads,
        KV_HEADS=keys.shape[1],
        GROUP=group,
        WIDTH=width,
    )
    bucket = len(first_pages) * PAGE_TOKENS
    context, tile = min(bucket, window or bucket), None
    if tokens == 1 and context <= CONTEXT_BUCKETS[-2] and not exact:
        tile = tiles.batch_one_attention(context, width, queries.itemsize)
    if tile is not None:
        # A window that covers the whole bucket hides nothing.
        common = common._replace(WINDOW=window if context < bucket else 0)
        attend_batch_one(common, tile, context, cache_rows, first_pages, arrivals)
        return out
    if exact:
        attend_exactly(common, layout, arrivals)
    else:
        attend_decode(common, layout, cache_rows, arrivals)
    if tokens > SMALL_BATCH:
        attend_prefill(common, layout, exact)
    return out
