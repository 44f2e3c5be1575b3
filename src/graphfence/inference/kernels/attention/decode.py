"""Attention of decodes. Up to 16 neighbours may be successive tokens of one sequence.

Few decodes leave most of the card idle, so their contexts are split among more programs. The
batch and the lengths decide that on the device, and one graph serves them all.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from graphfence.inference.kernels import tiles
from graphfence.inference.kernels.attention.arguments import AttentionArguments
from graphfence.inference.kernels.attention.pages import (
    cache_offset,
    cache_row,
    for_product,
    load_heads,
    load_queries,
)
from graphfence.inference.kernels.attention.splits import (
    heads_from,
    join_if_last,
    load_sinks,
    new_parts,
    normalized,
)
from graphfence.inference.kernels.dependent_launch import (
    await_inputs,
    launch_options,
    release_next,
)


def attend_decode(
    common: AttentionArguments, layout: Tensor, cache_rows: Tensor, arrivals: Tensor
) -> None:
    """A program takes one split for one KV head. With `HOLDS` it loads its first tile early."""
    tokens, device = len(common.queries), common.keys.device
    memory = tiles.shared_memory(device)
    tile = tiles.decode_attention(tokens, common.WIDTH, common.keys.itemsize, memory)
    parts, log_weights = new_parts(common.queries, tile["SPLITS"])
    block, members = max(16, next_power_of_2(common.WIDTH)), next_power_of_2(common.GROUP)
    # The splits that are joined at once must fit into each thread's registers. fp8 leaves fewer.
    registers = 64 if common.keys.itemsize == 1 else 128
    room = registers * 32 * tile["num_warps"] // (block * members)
    most_decodes = min(tokens, len(common.page_table) - 1)
    _attend_decode[(common.KV_HEADS, max(most_decodes, tile["SPLITS"]))](
        **common._asdict(),
        cache_rows=cache_rows,
        layout=layout,
        parts=parts,
        log_weights=log_weights,
        arrivals=arrivals,
        BLOCK=block,
        MEMBERS=members,
        AT_ONCE=max(1, min(room, 16 if common.WIDTH <= 256 else 4)),
        **tile,
        **launch_options(device),
    )


@triton.jit
def _absorb(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    live: tl.tensor,
    scale: float,
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One tile of the online softmax. Scores are [tokens, queries], `mixed` [queries, width]."""
    key, value = for_product(key, query), for_product(value, query)
    scores = tl.dot(key, tl.trans(query), input_precision="ieee")
    scores = tl.where(live[:, None], scores * scale, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 0))
    weights = tl.exp2(scores - new_peak[None, :])
    decay = tl.exp2(peak - new_peak)
    mixed *= decay[:, None]
    mixed = tl.dot(tl.trans(weights.to(value.dtype)), value, mixed, input_precision="ieee")
    return new_peak, total * decay + tl.sum(weights, 0), mixed


@triton.jit(do_not_specialize=["stride", "skipped"])
def _attend_decode(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    cache_rows: tl.tensor,
    layout: tl.tensor,
    page_table: tl.tensor,
    result: tl.tuple,
    parts: tl.tensor,
    log_weights: tl.tensor,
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
    AT_ONCE: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
    HOLDS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    out, value_scale = result
    work = tl.program_id(1)
    decodes = tl.load(layout)
    most_splits = tl.maximum(SPLITS // tl.maximum(decodes, 1), 1)
    token, split = work // most_splits, work % most_splits
    position = tl.load(positions + token, mask=token < decodes, other=-1)
    slot = tl.load(slots + token, mask=token < decodes, other=0)
    pages = page_table + slot * stride
    # The splits divide the earlier tokens, whose rows need not wait. The first adds the new one.
    oldest = tl.maximum(position - WINDOW + 1, 0) if WINDOW else 0
    span = tl.maximum(tl.cdiv(position - oldest, most_splits * TOKENS), 1) * TOKENS
    splits = tl.maximum(tl.cdiv(position - oldest, span), 1)
    if split >= splits or position < 0:
        if work == 0:
            await_inputs(PDL)
        return

    kv_head = tl.program_id(0)
    first_head = kv_head * GROUP - skipped
    begin = oldest + split * span
    end = tl.minimum(begin + span, position)
    newest = cache_offset(tl.load(cache_rows + token), kv_head, KV_HEADS, WIDTH)
    seen = begin + tl.arange(0, TOKENS)
    rest = begin
    if HOLDS:
        # The rows of the sequence's other tokens in this step are still being written.
        before = token - 1 - tl.arange(0, 16)
        fresh = tl.sum((tl.load(slots + before, mask=before >= 0, other=-1) == slot).to(tl.int32))
        rest = tl.maximum(begin, tl.minimum(begin + TOKENS, position - fresh))
        offsets = cache_offset(cache_row(pages, seen, seen < rest), kv_head, KV_HEADS, WIDTH)
        first_key = load_heads(keys, offsets, seen < rest, WIDTH, BLOCK)
        first_value = load_heads(values, offsets, seen < rest, WIDTH, BLOCK)
    await_inputs(PDL)
    # Tensor cores take no fewer than 16.
    QUERIES: tl.constexpr = max(16, MEMBERS)
    head, held = heads_from(first_head, QUERIES, GROUP, HEADS)
    columns = tl.arange(0, BLOCK)[None, :]
    inside = held[:, None] & (columns < WIDTH)
    own = (token * HEADS + head[:, None]) * WIDTH + columns
    query = load_queries(queries + own, inside, keys)
    adds = (columns < WIDTH) & (split == 0)
    new_key = tl.load(keys + newest + columns, mask=adds, other=0.0).to(tl.float32)
    new_value = tl.load(values + newest + columns, mask=adds, other=0.0).to(tl.float32)

    peak = tl.where(split == 0, tl.sum(query.to(tl.float32) * new_key, 1) * scale, -1e30)
    total = tl.zeros([QUERIES], tl.float32) + tl.where(split == 0, 1.0, 0.0)
    mixed = tl.zeros([QUERIES, BLOCK], tl.float32) + new_value
    if sinks is not None:
        sink = load_sinks(sinks, head, HEADS, split == 0)
        decay = tl.exp2(peak - tl.maximum(peak, sink))
        peak = tl.maximum(peak, sink)
        total, mixed = total * decay + tl.exp2(sink - peak), mixed * decay[:, None]
    if HOLDS:
        peak, total, mixed = _absorb(
            query, first_key, first_value, seen < rest, scale, peak, total, mixed
        )
    for start in range(rest, end, TOKENS):
        later = start + tl.arange(0, TOKENS)
        live = later < end
        places = cache_offset(cache_row(pages, later, live), kv_head, KV_HEADS, WIDTH)
        key = load_heads(keys, places, live, WIDTH, BLOCK)
        value = load_heads(values, places, live, WIDTH, BLOCK)
        peak, total, mixed = _absorb(query, key, value, live, scale, peak, total, mixed)
    mixed = normalized(mixed, total[:, None], value_scale)
    if splits == 1:
        tl.store(out + own, mixed, mask=inside)
        return

    tl.store(parts + (work * HEADS + head[:, None]) * WIDTH + columns, mixed, mask=inside)
    tl.store(log_weights + work * HEADS + head, peak + tl.log2(total), mask=held)
    member, present = heads_from(first_head, MEMBERS, GROUP, HEADS)
    parts += (work - split) * HEADS * WIDTH
    log_weights += (work - split) * HEADS
    out += token * HEADS * WIDTH
    counter = arrivals + token * KV_HEADS + kv_head
    join_if_last(
        counter, parts, log_weights, out, splits, member, present, HEADS, WIDTH, BLOCK, AT_ONCE
    )
