"""Attention of the pieces of prompts. They are listed on the device, so one graph serves any."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from graphfence.inference.kernels import tiles
from graphfence.inference.kernels.attention.exact_decode import SPLIT_TOKENS, fold, split_of
from graphfence.inference.kernels.attention.pages import cache_offset, cache_row, load_heads
from graphfence.inference.kernels.attention.splits import load_sinks
from graphfence.inference.kernels.fixed_point import UNFUSED
from graphfence.inference.kernels.ops import PIECE_TOKENS

# Each prompt ends in a piece that is not full. Beyond this many, programs take a second piece.
_SPARE_PIECES = 4


def attend_prefill(
    tensors: Sequence[Any], scale: float, window: int, group: int, skipped: int, exact: bool
) -> None:
    queries, keys, *_, page_table, _ = tensors
    (tokens, heads, width), kv_heads = queries.shape, keys.shape[1]
    tile = tiles.prefill_attention(width, keys.itemsize)
    if exact:
        tile |= {"TOKENS": SPLIT_TOKENS, **UNFUSED}
    parts = PIECE_TOKENS // tile["QUERIES"]
    _attend_prefill[(heads, (triton.cdiv(tokens, PIECE_TOKENS) + _SPARE_PIECES) * parts)](
        *(*tensors, scale, page_table.stride(0), skipped),
        *(window, heads, kv_heads, group, width, max(16, triton.next_power_of_2(width)), parts),
        EXACT=exact,
        **tile,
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
    out: tl.tensor,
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
) -> None:
    head = tl.program_id(0)
    kv_head = (head + skipped) // GROUP
    members, columns = tl.arange(0, QUERIES)[:, None], tl.arange(0, BLOCK)[None, :]
    for work in range(tl.program_id(1), tl.load(layout + 1) * PARTS, tl.num_programs(1)):
        piece, before = layout + 2 + work // PARTS * 2, work % PARTS * QUERIES
        first, count = tl.load(piece) + before, tl.minimum(tl.load(piece + 1) - before, QUERIES)
        if count > 0:
            position = tl.load(positions + first)
            pages = page_table + tl.load(slots + first) * stride
            own = ((first + members) * HEADS + head) * WIDTH + columns
            inside = (members < count) & (columns < WIDTH)
            query = tl.load(queries + own, mask=inside, other=0.0)
            # Finite, because a window can hide a whole tile from a token.
            peak = tl.full([QUERIES, 1], -1e30, tl.float32)
            total = tl.zeros([QUERIES, 1], tl.float32)
            mixed = tl.zeros([QUERIES, BLOCK], tl.float32)
            if sinks is not None:
                peak, total = tl.maximum(peak, load_sinks(sinks, head, HEADS, True)), total + 1
            begin = tl.maximum(position - WINDOW + 1, 0) if WINDOW else 0
            end = position + count
            for start in range(begin // TOKENS * TOKENS if EXACT else begin, end, TOKENS):
                seen = start + tl.arange(0, TOKENS)
                live = (seen >= begin) & (seen < end) if EXACT else seen < end
                rows = cache_offset(cache_row(pages, seen, live), kv_head, KV_HEADS, WIDTH)
                key = load_heads(keys, rows, live, WIDTH, BLOCK)
                value = load_heads(values, rows, live, WIDTH, BLOCK)
                scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
                age = position + members - seen[None, :]
                visible = (age >= 0) & (age < WINDOW) if WINDOW else age >= 0
                scores = tl.where(visible, scores, -float("inf"))
                if EXACT:
                    peak, total, mixed = fold((peak, total, mixed), split_of(scores, value))
                else:
                    new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
                    weights, decay = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
                    total = total * decay + tl.sum(weights, 1, keep_dims=True)
                    mixed = tl.dot(
                        weights.to(value.dtype), value, mixed * decay, input_precision="ieee"
                    )
                    peak = new_peak
            tl.store(out + own, mixed / tl.where(total == 0, 1.0, total), mask=inside)
