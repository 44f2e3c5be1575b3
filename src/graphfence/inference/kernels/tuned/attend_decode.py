"""Attention of each sequence's one new token.

Few decodes leave most of the card idle, so their contexts are split among more programs. The
batch and the lengths decide that on the device, and one graph serves them all. The last split to
finish joins the rest in order, so the result does not depend on which one it is.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.inference.kernels.tuned import tiles
from graphfence.inference.kernels.tuned.dependent import await_inputs, launch_options, release_next
from graphfence.inference.kernels.tuned.pages import cache_offset, cache_row, load_heads

_JOINED_AT_ONCE = tl.constexpr(8)


def attend_decode(
    tensors: Sequence[Tensor], arrivals: Tensor, scale: float, window: int, group: int, skipped: int
) -> None:
    """A program takes one split, for one query head or, `GROUPED`, for one KV head."""
    queries, keys, *_, page_table, _ = tensors
    (tokens, heads, width), kv_heads = queries.shape, keys.shape[1]
    memory = tiles.shared_memory(keys.device)
    tile = tiles.decode_attention(tokens, width, keys.itemsize, memory)
    partial = queries.new_empty((tile["SPLITS"], heads, width), dtype=torch.float32)
    log_weights = partial.new_empty((tile["SPLITS"], heads))
    programs = max(min(tokens, len(page_table) - 1), tile["SPLITS"])
    _attend_decode[(kv_heads if tile["GROUPED"] else heads, programs)](
        *(*tensors, partial, log_weights, arrivals, scale, page_table.stride(0), skipped),
        *(window, heads, kv_heads, group, width, max(16, triton.next_power_of_2(width))),
        MEMBERS=triton.next_power_of_2(group) if tile["GROUPED"] else 1,
        ALONE=tokens == 1,
        **tile,
        **launch_options(keys.device),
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
    GROUPED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One tile of the online softmax. Scores are [tokens, queries], `mixed` [queries, width]."""
    if GROUPED:
        scores = tl.dot(key, tl.trans(query), input_precision="ieee")
    else:
        scores = tl.sum(key.to(tl.float32) * query.to(tl.float32), 1, keep_dims=True)
    scores = tl.where(live[:, None], scores * scale, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 0))
    weights = tl.exp2(scores - new_peak[None, :])
    decay = tl.exp2(peak - new_peak)
    mixed *= decay[:, None]
    if GROUPED:
        mixed = tl.dot(tl.trans(weights.to(value.dtype)), value, mixed, input_precision="ieee")
    else:
        mixed += tl.sum(weights * value.to(tl.float32), 0, keep_dims=True)
    return new_peak, total * decay + tl.sum(weights, 0), mixed


@triton.jit
def _heads(
    first: tl.tensor, COUNT: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A program's query heads, and which of them this rank holds."""
    members = tl.arange(0, COUNT)
    head = first + members
    return head, (members < GROUP) & (head >= 0) & (head < HEADS)


@triton.jit
def _join(
    partial: tl.tensor,
    log_weights: tl.tensor,
    splits: tl.tensor,
    head: tl.tensor,
    held: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Other programs wrote these, so the loads pass by this multiprocessor's own cache."""
    peak = tl.full([head.shape[0], 1], -1e30, tl.float32)
    total = tl.zeros([head.shape[0], 1], tl.float32)
    mixed = tl.zeros([head.shape[0], BLOCK], tl.float32)
    columns = tl.arange(0, BLOCK)[None, None, :]
    for start in tl.range(0, splits, _JOINED_AT_ONCE, num_stages=1):
        split = start + tl.arange(0, _JOINED_AT_ONCE)[:, None, None]
        rows, inside = split * HEADS + head[None, :, None], (split < splits) & held[None, :, None]
        logs = tl.load(log_weights + rows, mask=inside, other=-1e30, cache_modifier=".cg")
        inside &= columns < WIDTH
        parts = tl.load(
            partial + rows * WIDTH + columns, mask=inside, other=0.0, cache_modifier=".cg"
        )
        new_peak = tl.maximum(peak, tl.max(logs, 0))
        weights, decay = tl.exp2(logs - new_peak[None, :, :]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 0)
        mixed = mixed * decay + tl.sum(parts * weights, 0)
        peak = new_peak
    return mixed / total


@triton.jit(do_not_specialize=["stride", "skipped"])
def _attend_decode(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    layout: tl.tensor,
    page_table: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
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
    ALONE: tl.constexpr,
    GROUPED: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    work = tl.program_id(1)
    decodes = 1 if ALONE else tl.load(layout)
    most_splits = tl.maximum(SPLITS // tl.maximum(decodes, 1), 1)
    token, split = work // most_splits, work % most_splits
    position = tl.load(positions + token, mask=token < decodes, other=-1)
    pages = page_table + tl.load(slots + token, mask=token < decodes, other=0) * stride
    oldest = tl.maximum(position - WINDOW + 1, 0) if WINDOW else 0
    span = tl.maximum(tl.cdiv(position + 1 - oldest, most_splits * TOKENS), 1) * TOKENS
    splits = tl.cdiv(position + 1 - oldest, span)
    if split >= splits:
        if work == 0:
            await_inputs(PDL)
        return

    if GROUPED:
        kv_head = tl.program_id(0)
        first_head = kv_head * GROUP - skipped
    else:
        kv_head = (tl.program_id(0) + skipped) // GROUP
        first_head = tl.program_id(0)
    begin = oldest + split * span
    end = tl.minimum(begin + span, position + 1)
    seen = begin + tl.arange(0, TOKENS)
    offsets = cache_offset(cache_row(pages, seen, seen < end), kv_head, KV_HEADS, WIDTH)
    # Only the new token's row has to wait.
    key = load_heads(keys, offsets, seen < position, 0.0, WIDTH, BLOCK)
    value = load_heads(values, offsets, seen < position, 0.0, WIDTH, BLOCK)
    await_inputs(PDL)
    # Tensor cores take no fewer than 16.
    QUERIES: tl.constexpr = max(16, MEMBERS) if GROUPED else 1
    head, held = _heads(first_head, QUERIES, GROUP, HEADS)
    columns = tl.arange(0, BLOCK)[None, :]
    inside = held[:, None] & (columns < WIDTH)
    own = (token * HEADS + head[:, None]) * WIDTH + columns
    query = tl.load(queries + own, mask=inside, other=0.0)
    key = load_heads(keys, offsets, seen == position, key, WIDTH, BLOCK)
    value = load_heads(values, offsets, seen == position, value, WIDTH, BLOCK)

    peak = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, BLOCK], tl.float32)
    peak, total, mixed = _absorb(query, key, value, seen < end, scale, peak, total, mixed, GROUPED)
    for start in range(begin + TOKENS, end, TOKENS):
        later = start + tl.arange(0, TOKENS)
        live = later < end
        places = cache_offset(cache_row(pages, later, live), kv_head, KV_HEADS, WIDTH)
        key = load_heads(keys, places, live, 0.0, WIDTH, BLOCK)
        value = load_heads(values, places, live, 0.0, WIDTH, BLOCK)
        peak, total, mixed = _absorb(query, key, value, live, scale, peak, total, mixed, GROUPED)
    mixed /= total[:, None]
    if splits == 1:
        tl.store(out + own, mixed, mask=inside)
        return

    tl.store(partial + (work * HEADS + head[:, None]) * WIDTH + columns, mixed, mask=inside)
    tl.store(log_weights + work * HEADS + head, peak + tl.log2(total), mask=held)
    # One thread counts for the program, so all must have stored.
    tl.debug_barrier()
    counter = arrivals + token * HEADS + tl.program_id(0)
    if tl.atomic_add(counter, 1, sem="acq_rel") == splits - 1:
        tl.store(counter, 0)
        member, present = _heads(first_head, MEMBERS, GROUP, HEADS)
        first = (work - split) * HEADS
        joined = _join(
            partial + first * WIDTH,
            log_weights + first,
            splits,
            member,
            present,
            HEADS,
            WIDTH,
            BLOCK,
        )
        target = out + (token * HEADS + member[:, None]) * WIDTH + columns
        tl.store(target, joined, mask=present[:, None] & (columns < WIDTH))
