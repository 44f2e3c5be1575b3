"""Attention of decodes, with the bits that the same tokens would get in a piece of a prompt.

A context is cut at the multiples of `SPLIT_TOKENS`. Each split has a softmax of its own, and the
splits are folded from first to last. Which program computes a split then makes no difference. All
sums are products on tensor cores, whose order does not follow the tile.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from graphfence.inference.kernels.attention.pages import (
    cache_offset,
    cache_row,
    load_heads,
    prefetch_pages,
)
from graphfence.inference.kernels.attention.splits import heads_from, load_sinks, new_parts
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.fixed_point import UNFUSED

SPLIT_TOKENS = 64
# For each KV head: the programs that a few decodes share, and the splits that those can store.
_PROGRAMS, _STORED = 32, 1024


def attend_exactly(
    tensors: Sequence[Any], arrivals: Tensor, scale: float, window: int, group: int, skipped: int
) -> None:
    queries, keys, *_, page_table, _ = tensors
    (tokens, heads, width), kv_heads = queries.shape, keys.shape[1]
    parts, peaks = new_parts(queries, _STORED)
    _attend_exactly[(kv_heads, max(min(tokens, len(page_table) - 1), _PROGRAMS))](
        *(*tensors, parts, peaks, peaks.new_empty(peaks.shape), arrivals),
        *(scale, page_table.stride(0), skipped, window, heads, kv_heads, group, width),
        BLOCK=max(16, triton.next_power_of_2(width)),
        QUERIES=max(16, triton.next_power_of_2(group)),
        TOKENS=SPLIT_TOKENS,
        PROGRAMS=_PROGRAMS,
        STORED=_STORED,
        num_warps=4,
        num_stages=5 if width <= 128 else 1,
        **UNFUSED,
        **launch_options(keys.device),
    )


@triton.jit
def split_of(scores: tl.tensor, value: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The largest of [queries, tokens] scores, the sum of the weights, and the weighted values.

    A query that sees none of the tokens gets what `fold` ignores.
    """
    peak = tl.maximum(tl.max(scores, 1, keep_dims=True), -1e30)
    weights = tl.exp2(scores - peak).to(value.dtype)
    totals = tl.dot(weights, tl.full([value.shape[0], 16], 1.0, value.dtype))
    return peak, tl.max(totals, 1, keep_dims=True), tl.dot(weights, value)


@triton.jit
def fold(earlier: tl.tuple, later: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    peak = tl.maximum(earlier[0], later[0])
    old, new = tl.exp2(earlier[0] - peak), tl.exp2(later[0] - peak)
    total = tl.fma(earlier[1], old, later[1] * new)
    return peak, total, tl.fma(earlier[2], old, later[2] * new)


@triton.jit(do_not_specialize=["stride", "skipped"])
def _attend_exactly(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    layout: tl.tensor,
    page_table: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    arrivals: tl.tensor,
    scale: float,
    stride: int,
    skipped: int,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    TOKENS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    STORED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    kv_head, work, decodes = tl.program_id(0), tl.program_id(1), tl.load(layout)
    offered = tl.maximum(PROGRAMS // tl.maximum(decodes, 1), 1)
    room = STORED // tl.maximum(decodes, 1)
    token, program = work // offered, work % offered
    position = tl.load(positions + token, mask=token < decodes, other=-1)
    pages = page_table + tl.load(slots + token, mask=token < decodes, other=0) * stride
    oldest = tl.maximum(position - WINDOW + 1, 0) if WINDOW else 0
    first = oldest // TOKENS
    splits = position // TOKENS + 1 - first
    programs = tl.where(splits <= room, tl.minimum(offered, splits), 1)
    if program >= programs or position < 0:
        if work == 0:
            await_inputs(PDL)
        return

    if PDL and offered > 1:
        begin = (first + program) * TOKENS
        end = tl.minimum(begin + TOKENS, position + 1)
        prefetch_pages(keys, values, pages, begin, end, kv_head, KV_HEADS, WIDTH)
    await_inputs(PDL)
    head, held = heads_from(kv_head * GROUP - skipped, QUERIES, GROUP, HEADS)
    head, held, columns = head[:, None], held[:, None], tl.arange(0, BLOCK)[None, :]
    inside = held & (columns < WIDTH)
    own = (token * HEADS + head) * WIDTH + columns
    query = tl.load(queries + own, mask=inside, other=0.0)
    peak = tl.full([QUERIES, 1], -1e30, tl.float32)
    total = tl.zeros([QUERIES, 1], tl.float32)
    mixed = tl.zeros([QUERIES, BLOCK], tl.float32)
    if sinks is not None:
        peak, total = tl.maximum(peak, load_sinks(sinks, head, HEADS, True)), total + 1
    for split in range(program, splits, programs):
        seen = (first + split) * TOKENS + tl.arange(0, TOKENS)
        live = (seen >= oldest) & (seen <= position)
        rows = cache_offset(cache_row(pages, seen, live), kv_head, KV_HEADS, WIDTH)
        key = load_heads(keys, rows, live, WIDTH, BLOCK)
        value = load_heads(values, rows, live, WIDTH, BLOCK)
        scores = tl.where(live[None, :], tl.dot(query, tl.trans(key)) * scale, -float("inf"))
        found = split_of(scores, value)
        if programs == 1:
            peak, total, mixed = fold((peak, total, mixed), found)
        else:
            place = (token * room + split) * HEADS + head
            tl.store(peaks + place, found[0], mask=held)
            tl.store(totals + place, found[1], mask=held)
            tl.store(parts + place * WIDTH + columns, found[2], mask=inside)

    if programs > 1:
        # One thread counts for the program, so all must have stored. The last program folds.
        tl.debug_barrier()
        counter = arrivals + token * KV_HEADS + kv_head
        if tl.atomic_add(counter, 1, sem="acq_rel") < programs - 1:
            return
        tl.store(counter, 0)
        for start in tl.range(0, splits, 4, num_stages=1):
            for step in tl.static_range(4):
                at = (token * room + start + step) * HEADS + head
                stored = held & (start + step < splits)
                # Other programs wrote these, so the loads pass by this multiprocessor's cache.
                part = parts + at * WIDTH + columns
                later = (
                    tl.load(peaks + at, stored, other=-1e30, cache_modifier=".cg"),
                    tl.load(totals + at, stored, other=0.0, cache_modifier=".cg"),
                    tl.load(part, stored & inside, other=0.0, cache_modifier=".cg"),
                )
                peak, total, mixed = fold((peak, total, mixed), later)
    tl.store(out + own, mixed / tl.where(total == 0, 1.0, total), mask=inside)
