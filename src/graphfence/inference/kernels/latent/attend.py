"""Attention of absorbed queries over the cached latents, for decodes and chunks of prompts alike.

All heads read the same rows of the cache. So a program takes a tile of queries that are successive
(token, head) pairs of one sequence. Few decodes would leave the card idle, so their contexts are
split into parts, which a second kernel joins. Under `--exact` nothing is split. A query then meets
the same tiles of the cache in the same kernel, whether it is part of a prompt or a decode.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import num_threads

from graphfence.inference.kernels.attention.pages import cache_row
from graphfence.inference.kernels.batch import (
    CONTEXT_BUCKETS,
    PAGE_TOKENS,
    QUERY_BLOCK_TOKENS,
    SMALL_BATCH,
)
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.latent import tiles
from graphfence.inference.kernels.linear.prefetch import fetch

# How many parts the decodes of a step have in all, if they are few enough to be split.
_PARTS = 128
# Each prompt ends in a partial block. With more prompts than this, programs take a second tile.
_SPARE_BLOCKS = 4
_PAGE = tl.constexpr(PAGE_TOKENS)
_BLOCK_TOKENS = tl.constexpr(QUERY_BLOCK_TOKENS)


def attend(
    queries: Tensor,
    cache: Tensor,
    *,
    slots: Tensor,
    positions: Tensor,
    layout: Tensor,
    page_table: Tensor,
    bucket: int,
    rank: int,
    scale: float,
    exact: bool,
) -> Tensor:
    """Each query's weighted mean of the latents, as [tokens, heads, `rank`].

    The `bucket` is one of `CONTEXT_BUCKETS`, and counts only for a single token.
    """
    tokens, heads, width = queries.shape
    out = queries.new_empty((tokens, heads, rank))
    tile = tiles.attention(tokens, bucket, cache, exact)
    options = launch_options(cache.device, fused=not exact)
    size, all_parts = tile["QUERIES"], 1 if exact else _PARTS
    if tokens == 1 and bucket < CONTEXT_BUCKETS[-1]:
        # Even idle programs need room, and the next kernel cannot start until they have had it.
        all_parts = min(all_parts, triton.next_power_of_2(bucket // tile["TOKENS"]))
    parts = log_weights = None
    if not exact:
        parts = queries.new_empty((all_parts, heads, rank), dtype=torch.float32)
        log_weights = parts.new_empty((all_parts, heads))
    most_decodes = min(tokens, len(page_table) - 1)
    # Any number of programs gives the same result, since each takes work until none is left.
    programs = max(most_decodes, all_parts) * triton.cdiv(heads, size)
    if tokens > SMALL_BATCH:
        blocks = triton.cdiv(tokens, QUERY_BLOCK_TOKENS) + _SPARE_BLOCKS
        programs += blocks * triton.cdiv(QUERY_BLOCK_TOKENS * heads, size)
    _attend_latents[(programs,)](
        queries,
        cache,
        slots,
        positions,
        layout,
        page_table,
        out,
        parts,
        log_weights,
        # Scores are in base 2, whose powers the hardware computes directly.
        scale * math.log2(math.e),
        page_table.stride(0),
        HEADS=heads,
        RANK=rank,
        ROTATED=width - rank,
        PARTS=all_parts,
        **tile,
        **options,
    )
    if not exact:
        join = tiles.join(all_parts)
        _join_latents[(min(tokens, all_parts // 2), heads, triton.cdiv(rank, join["BLOCK"]))](
            parts,
            log_weights,
            positions,
            layout,
            out,
            HEADS=heads,
            RANK=rank,
            TOKENS=tile["TOKENS"],
            PARTS=all_parts,
            **join,
            **options,
        )
    return out


@triton.jit
def _split(
    position: tl.tensor, decodes: tl.tensor, TOKENS: tl.constexpr, PARTS: tl.constexpr
) -> tl.tuple:
    """For a decode at this position: the length of a part, and how many parts it uses."""
    span = tl.cdiv(position + 1, tl.maximum(PARTS // decodes, 1) * TOKENS) * TOKENS
    return span, tl.cdiv(position + 1, span)


@triton.jit
def _load_rows(
    starts: tl.tensor, wanted: tl.tensor, RANK: tl.constexpr, ROTATED: tl.constexpr
) -> tl.tuple:
    """The two parts of queries or of rows of the cache, with zeros where they are not `wanted`."""
    # Tensor cores take no fewer than 16 columns.
    first = tl.arange(0, max(16, triton.next_power_of_2(RANK)))[None, :]
    second = tl.arange(0, max(16, triton.next_power_of_2(ROTATED)))[None, :]
    starts, wanted = starts[:, None], wanted[:, None]
    return (
        tl.load(starts + first, mask=wanted & (first < RANK), other=0.0),
        tl.load(starts + RANK + second, mask=wanted & (second < ROTATED), other=0.0),
    )


@triton.jit(do_not_specialize=["stride"])
def _attend_latents(
    queries: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    layout: tl.tensor,
    page_table: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    log_weights: tl.tensor,
    scale: float,
    stride: int,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROTATED: tl.constexpr,
    QUERIES: tl.constexpr,
    TOKENS: tl.constexpr,
    PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    WIDTH: tl.constexpr = RANK + ROTATED
    DECODE_TILES: tl.constexpr = (HEADS + QUERIES - 1) // QUERIES
    BLOCK_TILES: tl.constexpr = (_BLOCK_TOKENS * HEADS + QUERIES - 1) // QUERIES
    decodes = tl.load(layout)
    most_parts = tl.maximum(PARTS // tl.maximum(decodes, 1), 1)
    decode_work = decodes * most_parts * DECODE_TILES
    all_work = decode_work + tl.load(layout + 1) * BLOCK_TILES
    for work in range(tl.program_id(0), all_work, tl.num_programs(0)):
        # The tile begins `before` pairs into the `count` tokens that follow `first`.
        part = work // DECODE_TILES
        first, count, before = part // most_parts, work * 0 + 1, work % DECODE_TILES * QUERIES
        if work >= decode_work:
            block = layout + 2 + (work - decode_work) // BLOCK_TILES * 2
            first, count = tl.load(block), tl.load(block + 1)
            before = (work - decode_work) % BLOCK_TILES * QUERIES
        position = tl.load(positions + first)
        begin, end = work * 0, position + tl.minimum((before + QUERIES - 1) // HEADS + 1, count)
        is_split = (work < decode_work) & (most_parts > 1)
        if is_split:
            span, _ = _split(position, decodes, TOKENS, PARTS)
            begin = part % most_parts * span
            end = tl.minimum(begin + span, end)
        if before < count * HEADS and begin < end:
            pair = before + tl.arange(0, QUERIES)
            real, own = pair < count * HEADS, (first * HEADS + pair).to(tl.int64)
            pages = page_table + tl.load(slots + first).to(tl.int64) * stride
            if PDL:
                _prefetch(cache, pages, begin, end, WIDTH, TOKENS)
            seen = begin + tl.arange(0, TOKENS)
            first_rows = cache_row(pages, seen, seen < end)
            await_inputs(PDL)
            query = _load_rows(queries + own * WIDTH, real, RANK, ROTATED)
            last_seen = position + pair // HEADS
            peak, total, mixed = _mix(
                query, last_seen, cache, pages, first_rows, begin, end, scale, RANK, ROTATED
            )
            columns = tl.arange(0, mixed.shape[1])[None, :]
            inside, mixed = real[:, None] & (columns < RANK), mixed * (1 / total)[:, None]
            if PARTS > 1 and is_split:
                place = (part * HEADS + pair).to(tl.int64)
                tl.store(parts + place[:, None] * RANK + columns, mixed, mask=inside)
                tl.store(log_weights + place, peak + tl.log2(total), mask=real)
            else:
                tl.store(out + own[:, None] * RANK + columns, mixed, mask=inside)
    # One program's wait orders the next kernel after the last one. Idle ones leave it their place.
    if tl.program_id(0) == 0:
        await_inputs(PDL)


@triton.jit
def _prefetch(
    cache: tl.tensor,
    pages: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Brings the first tile of the cache into L2. `begin` is a page's first position."""
    # A page for each thread: with fewer, threads would repeat one another's requests.
    firsts, end = begin + tl.arange(0, num_threads()) * _PAGE, tl.minimum(end, begin + TOKENS)
    starts = cache + cache_row(pages, firsts, firsts < end).to(tl.int64) * WIDTH
    SIZE: tl.constexpr = _PAGE * WIDTH * cache.dtype.element_ty.primitive_bitwidth // 8
    fetch(starts.to(tl.int64), tl.where(firsts < end, SIZE, 0))


@triton.jit
def _mix(
    query: tl.tuple,
    last_seen: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    first_rows: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    scale: float,
    RANK: tl.constexpr,
    ROTATED: tl.constexpr,
) -> tl.tuple:
    """An online softmax: each query's largest score, its sum of weights and its weighted latents.

    Every query sees the token at `begin`, and a later tile that it does not see changes nothing.
    The cache's `first_rows`, those of the first tile, were looked up before the kernel's wait.
    """
    TOKENS: tl.constexpr = first_rows.shape[0]
    QUERIES: tl.constexpr = last_seen.shape[0]
    peak, total = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros(query[0].shape, tl.float32)
    for start in range(begin, end, TOKENS):
        seen = start + tl.arange(0, TOKENS)
        rows = cache_row(pages, seen, (seen < end) & (start != begin))
        rows = tl.where(start == begin, first_rows, rows).to(tl.int64)
        latents, keys = _load_rows(cache + rows * (RANK + ROTATED), seen < end, RANK, ROTATED)
        scores = tl.dot(query[0], tl.trans(latents), input_precision="ieee")
        scores = tl.dot(query[1], tl.trans(keys), scores, input_precision="ieee")
        scores = tl.where(seen[None, :] <= last_seen[:, None], scores * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        mixed *= decay[:, None]
        mixed = tl.dot(weights.to(latents.dtype), latents, mixed, input_precision="ieee")
    return peak, total, mixed


@triton.jit
def _join_latents(
    parts: tl.tensor,
    log_weights: tl.tensor,
    positions: tl.tensor,
    layout: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    TOKENS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Joins the parts of one head of one decode, in `BLOCK` columns."""
    release_next(PDL)
    token, head, decodes = tl.program_id(0), tl.program_id(1), tl.load(layout)
    most_parts = PARTS // tl.maximum(decodes, 1)
    _, used = _split(tl.load(positions + token), tl.maximum(decodes, 1), TOKENS, PARTS)
    # With `used` in the condition, ptxas cannot put off its divisions until after the wait.
    if token < decodes and most_parts > 1 and used > 0:
        await_inputs(PDL)
        part, columns = tl.arange(0, PARTS), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
        places = (token * most_parts + part) * HEADS + head
        logs = tl.load(log_weights + places, mask=part < used, other=-float("inf"))
        inside = (part < used)[:, None] & (columns < RANK)[None, :]
        found = tl.load(parts + places[:, None] * RANK + columns[None, :], mask=inside, other=0.0)
        weights = tl.exp2(logs - tl.max(logs))
        mixed = tl.sum(found * weights[:, None], 0) / tl.sum(weights)
        tl.store(out + (token * HEADS + head) * RANK + columns, mixed, mask=columns < RANK)
    elif token == 0:
        await_inputs(PDL)
