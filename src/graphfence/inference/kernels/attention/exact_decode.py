"""Attention of decodes, with the bits that the same tokens would get in prefill: see `segments`."""

import triton
import triton.language as tl
from torch import Tensor

from graphfence.inference.kernels.attention.arguments import AttentionArguments
from graphfence.inference.kernels.attention.pages import (
    cache_offset,
    cache_row,
    for_product,
    load_heads,
    load_queries,
    prefetch_pages,
)
from graphfence.inference.kernels.attention.segments import (
    absorb_exactly,
    empty_state,
    fold,
    segment_of,
    segment_start,
    tile_tokens,
)
from graphfence.inference.kernels.attention.splits import (
    heads_from,
    load_sinks,
    new_parts,
    normalized,
)
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next

# For each KV head: the programs that a few decodes share, and the segments that those can store.
_PROGRAMS, _STORED = 32, 1024


def attend_exactly(common: AttentionArguments, layout: Tensor, arrivals: Tensor) -> None:
    parts, peaks = new_parts(common.queries, _STORED)
    most_decodes = min(len(common.queries), len(common.page_table) - 1)
    _attend_exactly[(common.KV_HEADS, max(most_decodes, _PROGRAMS))](
        **common._asdict(),
        layout=layout,
        parts=parts,
        peaks=peaks,
        totals=peaks.new_empty(peaks.shape),
        arrivals=arrivals,
        BLOCK=max(16, triton.next_power_of_2(common.WIDTH)),
        MEMBERS=triton.next_power_of_2(common.GROUP),
        TOKENS=tile_tokens(common.WIDTH),
        PROGRAMS=_PROGRAMS,
        STORED=_STORED,
        num_warps=4 if common.WIDTH <= 256 else 8,
        num_stages=5 if common.WIDTH <= 128 else 1,
        **launch_options(common.keys.device, fused=False),
    )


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
    result: tl.tuple,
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
    MEMBERS: tl.constexpr,
    TOKENS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    STORED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    out, value_scale = result
    kv_head, work, decodes = tl.program_id(0), tl.program_id(1), tl.load(layout)
    offered = tl.maximum(PROGRAMS // tl.maximum(decodes, 1), 1)
    room = STORED // tl.maximum(decodes, 1)
    token, program = work // offered, work % offered
    position = tl.load(positions + token, mask=token < decodes, other=-1)
    pages = page_table + tl.load(slots + token, mask=token < decodes, other=0) * stride
    oldest = tl.maximum(position - WINDOW + 1, 0) if WINDOW else 0
    first, last = oldest // TOKENS, position // TOKENS + 1
    segments = segment_of(last - 1) + 1 - segment_of(first)
    programs = tl.where(segments <= room, tl.minimum(offered, segments), 1)
    if program >= programs or position < 0:
        if work == 0:
            await_inputs(PDL)
        return

    # Each program takes whole segments, with about the same number of tiles.
    begin = tl.maximum(segment_start(first + (last - first) * program // programs), first)
    end = tl.maximum(segment_start(first + (last - first) * (program + 1) // programs), first)
    end = tl.where(program == programs - 1, last, end)
    if PDL and offered > 1:
        until = tl.minimum((begin + 1) * TOKENS, position + 1)
        prefetch_pages(keys, values, pages, begin * TOKENS, until, kv_head, KV_HEADS, WIDTH)
    await_inputs(PDL)
    # Tensor cores take no fewer than 16.
    QUERIES: tl.constexpr = max(16, MEMBERS)
    first_head, first_place = kv_head * GROUP - skipped, token * room
    head, held = heads_from(first_head, QUERIES, GROUP, HEADS)
    head, held, columns = head[:, None], held[:, None], tl.arange(0, BLOCK)[None, :]
    inside = held & (columns < WIDTH)
    own = (token * HEADS + head) * WIDTH + columns
    query = load_queries(queries + own, inside, keys)
    state, segment = _first_state(sinks, head, HEADS, BLOCK), empty_state(QUERIES, BLOCK)
    for tile in range(begin, end):
        seen = tile * TOKENS + tl.arange(0, TOKENS)
        live = (seen >= oldest) & (seen <= position)
        rows = cache_offset(cache_row(pages, seen, live), kv_head, KV_HEADS, WIDTH)
        key = for_product(load_heads(keys, rows, live, WIDTH, BLOCK), query)
        value = for_product(load_heads(values, rows, live, WIDTH, BLOCK), query)
        scores = tl.where(live[None, :], tl.dot(query, tl.trans(key)) * scale, -float("inf"))
        segment = absorb_exactly(segment, scores, value)
        if segment_start(tile + 1) == tile + 1 or tile + 1 == last:
            if programs == 1:
                state = fold(state, segment)
            else:
                place = (first_place + segment_of(tile) - segment_of(first)) * HEADS + head
                tl.store(peaks + place, segment[0], mask=held)
                tl.store(totals + place, segment[1], mask=held)
                tl.store(parts + place * WIDTH + columns, segment[2], mask=inside)
            segment = empty_state(QUERIES, BLOCK)
    if programs == 1:
        tl.store(out + own, normalized(state[2], state[1], value_scale), mask=inside)
        return

    # One thread counts for the program, so all must have stored. The last program folds.
    tl.debug_barrier()
    counter = arrivals + token * KV_HEADS + kv_head
    if tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1:
        tl.store(counter, 0)
        member, present = heads_from(first_head, MEMBERS, GROUP, HEADS)
        stored = peaks, totals, parts
        _fold_stored(
            stored,
            sinks,
            out + token * HEADS * WIDTH,
            value_scale,
            first_place,
            segments,
            member[:, None],
            present[:, None],
            HEADS,
            WIDTH,
            BLOCK,
        )


@triton.jit
def _first_state(
    sinks: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    peak, total, mixed = empty_state(head.shape[0], BLOCK)
    if sinks is not None:
        peak, total = tl.maximum(peak, load_sinks(sinks, head, HEADS, True)), total + 1
    return peak, total, mixed


@triton.jit
def _fold_stored(
    stored: tl.tuple,
    sinks: tl.tensor,
    out: tl.tensor,
    value_scale: float,
    first: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    held: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Folds `count` stored segments. Several are loaded at once, since each load takes long."""
    MANY: tl.constexpr = min(16, max(4, 8192 // (head.shape[0] * BLOCK)))
    state, columns = _first_state(sinks, head, HEADS, BLOCK), tl.arange(0, BLOCK)[None, :]
    end, rest = first + count, first + (count + MANY // 4) // MANY * MANY
    for start in tl.range(first, rest, MANY, num_stages=1):
        state = _fold_some(state, stored, start, end, head, held, HEADS, WIDTH, MANY)
    for start in tl.range(rest, end, 4, num_stages=1):
        state = _fold_some(state, stored, start, end, head, held, HEADS, WIDTH, 4)
    result = normalized(state[2], state[1], value_scale)
    tl.store(out + head * WIDTH + columns, result, mask=held & (columns < WIDTH))


@triton.jit
def _fold_some(
    state: tl.tuple,
    stored: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    head: tl.tensor,
    held: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tuple:
    peaks, totals, parts = stored
    columns = tl.arange(0, state[2].shape[1])[None, :]
    loaded = ()
    for step in tl.static_range(COUNT):
        place, wanted = (start + step) * HEADS + head, held & (start + step < end)
        # Other programs wrote these, so the loads bypass this multiprocessor's cache.
        part = parts + place * WIDTH + columns
        segment = (
            tl.load(peaks + place, wanted, other=-1e30, cache_modifier=".cg"),
            tl.load(totals + place, wanted, other=0.0, cache_modifier=".cg"),
            tl.load(part, wanted & (columns < WIDTH), other=0.0, cache_modifier=".cg"),
        )
        loaded += (segment,)  # type: ignore[assignment]
    for step in tl.static_range(COUNT):
        state = fold(state, loaded[step])
    return state
