"""Attention of the chunks of prompts, cut into blocks of queries.

The blocks are listed on the device, in `Batch.layout`, so one graph serves any mix of prompts.
The kernel here runs on any card. On SM90 the usual heads take the faster one in `hopper/`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.inference.kernels import tiles
from graphfence.inference.kernels.attention.arguments import AttentionArguments
from graphfence.inference.kernels.attention.pages import (
    cache_offset,
    cache_row,
    for_product,
    load_heads,
    load_queries,
)
from graphfence.inference.kernels.attention.segments import (
    absorb_exactly,
    empty_state,
    fold,
    segment_start,
    tile_tokens,
)
from graphfence.inference.kernels.attention.splits import load_sinks, normalized
from graphfence.inference.kernels.batch import QUERY_BLOCK_TOKENS
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next

# Each prompt ends in a partial block. With more prompts than this, programs take a second block.
_SPARE_BLOCKS = 4
# Gluon is experimental, and leaves the order of accesses to shared memory to the kernel. So its
# kernel runs only on the releases of Triton whose code for it has been tested on a card.
_GLUON_RELEASES = ("3.6.", "3.7.")


def attend_prefill(common: AttentionArguments, layout: Tensor, exact: bool) -> None:
    queries, keys, tokens = common.queries, common.keys, len(common.queries)
    blocks = triton.cdiv(tokens, QUERY_BLOCK_TOKENS) + _SPARE_BLOCKS
    if not exact and _suits_hopper(common):
        from graphfence.inference.kernels.attention.hopper.prefill import attend_prefill_on_hopper

        attend_prefill_on_hopper(common, layout, blocks)
        return
    # Exact attention has two accumulators, and no registers left for a long step's large tile.
    size = 0 if exact else tokens
    tile = tiles.prefill_attention(size, common.WIDTH, keys.dtype, queries.dtype, keys.device)
    if exact:
        tile["TOKENS"] = tile_tokens(common.WIDTH)
        if not launch_options(keys.device)["PDL"]:
            # Before SM90, the operands of a product take registers as well.
            tile["QUERIES"] = min(tile["QUERIES"], 32)
            tile["num_warps"] = 8 if keys.itemsize == 1 else tile["num_warps"]
    parts = QUERY_BLOCK_TOKENS // tile["QUERIES"]
    _attend_prefill[(common.HEADS, blocks * parts)](
        **common._asdict(),
        layout=layout,
        BLOCK=max(16, triton.next_power_of_2(common.WIDTH)),
        PARTS=parts,
        EXACT=exact,
        **tile,
        **launch_options(keys.device, fused=not exact),
    )


def _suits_hopper(common: AttentionArguments) -> bool:
    device = common.keys.device
    return (
        common.queries.itemsize == 2
        and common.WIDTH in (64, 128, 256)
        # A short window has too few tiles to make up for that kernel's slower start.
        and not 0 < common.WINDOW < 256
        and launch_options(device)["PDL"]
        and torch.cuda.get_device_capability(device) == (9, 0)
        and triton.__version__.startswith(_GLUON_RELEASES)
    )


@triton.jit(do_not_specialize=["stride", "skipped"])
def _attend_prefill(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    layout: tl.tensor,
    page_table: tl.tensor,
    result: tl.tuple,
    scale: float,
    stride: int,
    skipped: int,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    QUERIES: tl.constexpr,
    TOKENS: tl.constexpr,
    EXACT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    await_inputs(PDL)
    out, value_scale = result
    head = tl.program_id(0)
    kv_head = (head + skipped) // GROUP
    members, columns = tl.arange(0, QUERIES)[:, None], tl.arange(0, BLOCK)[None, :]
    all_work = tl.load(layout + 1) * PARTS
    # An fp8 cache leaves no registers for what the compiler would move out of this loop.
    IN_FP8: tl.constexpr = keys.dtype.element_ty.is_fp8()
    for work in tl.range(tl.program_id(1), all_work, tl.num_programs(1), disable_licm=IN_FP8):
        block, before = layout + 2 + work // PARTS * 2, work % PARTS * QUERIES
        first, count = tl.load(block) + before, tl.minimum(tl.load(block + 1) - before, QUERIES)
        if count > 0:
            position = tl.load(positions + first)
            pages = page_table + tl.load(slots + first) * stride
            own = ((first + members) * HEADS + head) * WIDTH + columns
            inside = (members < count) & (columns < WIDTH)
            query = load_queries(queries + own, inside, keys)
            state = empty_state(QUERIES, BLOCK)
            if sinks is not None:
                sink = tl.maximum(state[0], load_sinks(sinks, head, HEADS, True))
                state = sink, state[1] + 1, state[2]
            segment = empty_state(QUERIES, BLOCK) if EXACT else ()
            begin = tl.maximum(position - WINDOW + 1, 0) if WINDOW else 0
            end = position + count
            # Every query sees all of the tiles before this one, which therefore need no mask.
            diagonal = (begin if WINDOW else position) // TOKENS * TOKENS
            context = keys, values, pages, kv_head, query, position + members, begin, end, scale
            if not WINDOW:
                state, segment = _absorb_tiles(
                    state, segment, context, 0, diagonal, TOKENS, None, KV_HEADS, WIDTH, EXACT
                )
            state, segment = _absorb_tiles(
                state, segment, context, diagonal, end, TOKENS, WINDOW, KV_HEADS, WIDTH, EXACT
            )
            tl.store(out + own, normalized(state[2], state[1], value_scale), mask=inside)


@triton.jit
def _absorb_tiles(
    state: tl.tuple,
    segment: tl.tuple,
    context: tl.tuple,
    first: tl.tensor,
    last: tl.tensor,
    TOKENS: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    EXACT: tl.constexpr,
) -> tl.tuple:
    """Attends to the positions from `first` to `last`. A `WINDOW` of None means no mask at all."""
    keys, values, pages, kv_head, query, own_positions, begin, end, scale = context
    QUERIES: tl.constexpr = query.shape[0]
    BLOCK: tl.constexpr = query.shape[1]
    for start in range(first, last, TOKENS):
        seen = tl.multiple_of(start, TOKENS) + tl.arange(0, TOKENS)
        live = tl.full([TOKENS], 1, tl.int1) if WINDOW is None else (seen >= begin) & (seen < end)
        rows = cache_offset(cache_row(pages, seen, live), kv_head, KV_HEADS, WIDTH)
        key = for_product(load_heads(keys, rows, live, WIDTH, BLOCK), query)
        value = for_product(load_heads(values, rows, live, WIDTH, BLOCK), query)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if WINDOW is not None:
            age = own_positions - seen[None, :]
            visible = (age >= 0) & (age < WINDOW) if WINDOW else age >= 0
            scores = tl.where(visible, scores, -float("inf"))
        if EXACT:
            segment = absorb_exactly(segment, scores * scale, value)
            following = start // TOKENS + 1
            if segment_start(following) == following or start + TOKENS >= end:
                state, segment = fold(state, segment), empty_state(QUERIES, BLOCK)
        else:
            state = _absorb(state, scores, scale, value)
    return state, segment


@triton.jit
def _absorb(state: tl.tuple, scores: tl.tensor, scale: float, value: tl.tensor) -> tl.tuple:
    """One tile of the online softmax. The positive `scale` costs nothing in the exponent's sum."""
    peak = tl.maximum(state[0], tl.max(scores, 1, keep_dims=True) * scale)
    weights, decay = tl.exp2(scores * scale - peak), tl.exp2(state[0] - peak)
    total = state[1] * decay + tl.sum(weights, 1, keep_dims=True)
    mixed = tl.dot(weights.to(value.dtype), value, state[2] * decay, input_precision="ieee")
    return peak, total, mixed
