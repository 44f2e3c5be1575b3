"""Split-KV attention of one new token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.inference.kernels.tuned import tiles
from graphfence.inference.kernels.tuned.dependent import await_inputs, launch_options, release_next


def attend_decode(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    out: Tensor,
    scale: float,
    window: int,
    group: int,
    skipped: int,
) -> None:
    """A program takes one split of the context, for one query head or, `GROUPED`, one KV head."""
    batch, _, heads, width = query.shape
    kv_heads, capacity = keys.shape[1:3]
    context, memory = min(capacity, window or capacity), tiles.shared_memory(query.device)
    tile = tiles.attention(batch, heads, kv_heads, width, context, memory)
    splits, block = tile["SPLITS"], max(16, triton.next_power_of_2(width))
    options = launch_options(query.device)
    partial, weights = out, None
    if splits > 1:
        partial = out.new_empty((batch * heads, splits, width), dtype=torch.float32)
        weights = out.new_empty((batch * heads, splits), dtype=torch.float32)
    _attend_split[(kv_heads if tile["GROUPED"] else heads, batch, splits)](
        *(query, keys, values, positions, partial, weights, scale, capacity, skipped),
        *(window, heads, kv_heads, group, width, block),
        QUERIES=max(16, triton.next_power_of_2(group)) if tile["GROUPED"] else 1,
        **tile,
        **options,
    )
    if splits > 1:
        _join_splits[(batch * heads,)](partial, weights, out, splits, width, block, **options)


@triton.jit
def _rows(
    start: tl.tensor,
    tokens: tl.tensor,
    wanted: tl.tensor,
    other: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(start + tokens * WIDTH + columns, mask=wanted & (columns < WIDTH), other=other)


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
    """One tile of the online softmax. Scores are [tokens, queries]."""
    if GROUPED:
        scores = tl.dot(key, tl.trans(query))
    else:
        scores = tl.sum(key.to(tl.float32) * query.to(tl.float32), 1, keep_dims=True)
    scores = tl.where(live, scores * scale, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 0))
    weights = tl.exp2(scores - new_peak[None, :])
    decay = tl.exp2(peak - new_peak)
    mixed *= decay[:, None]
    if GROUPED:
        mixed = tl.dot(tl.trans(weights.to(value.dtype)), value, mixed)
    else:
        mixed += tl.sum(weights * value.to(tl.float32), 0, keep_dims=True)
    return new_peak, total * decay + tl.sum(weights, 0), mixed


@triton.jit(do_not_specialize=["skipped"])
def _attend_split(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    log_weights: tl.tensor,
    scale: float,
    capacity: int,
    skipped: int,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    GROUPED: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    sequence, split = tl.program_id(1), tl.program_id(2)
    members = tl.arange(0, QUERIES)
    if GROUPED:
        kv_head = tl.program_id(0)
        head = kv_head * GROUP + members - skipped
    else:
        kv_head = (tl.program_id(0) + skipped) // GROUP
        head = tl.program_id(0) + members
    held = (members < GROUP) & (head >= 0) & (head < HEADS)
    cache = (sequence * KV_HEADS + kv_head).to(tl.int64) * capacity * WIDTH
    keys += cache
    values += cache

    position = tl.load(positions + sequence).to(tl.int32)
    oldest = tl.maximum(position - WINDOW + 1, 0) if WINDOW else 0
    span = tl.cdiv(position + 1 - oldest, SPLITS * TOKENS) * TOKENS
    begin = oldest + split * span
    end = tl.minimum(begin + span, position + 1)
    offsets = tl.arange(0, TOKENS)[:, None]
    tokens = begin + offsets
    # Only the new token's row has to wait.
    key = _rows(keys, tokens, tokens < position, 0.0, WIDTH, BLOCK)
    value = _rows(values, tokens, tokens < position, 0.0, WIDTH, BLOCK)
    await_inputs(PDL)
    columns = tl.arange(0, BLOCK)[None, :]
    rows = sequence * HEADS + head
    inside = held[:, None] & (columns < WIDTH)
    query = tl.load(queries + rows[:, None] * WIDTH + columns, mask=inside, other=0.0)
    key = _rows(keys, tokens, tokens == position, key, WIDTH, BLOCK)
    value = _rows(values, tokens, tokens == position, value, WIDTH, BLOCK)

    # Finite, because a split of a short context has no tokens.
    peak = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, BLOCK], tl.float32)
    peak, total, mixed = _absorb(
        query, key, value, tokens < end, scale, peak, total, mixed, GROUPED
    )
    for start in range(begin + TOKENS, end, TOKENS):
        live = start + offsets < end
        key = _rows(keys, start + offsets, live, 0.0, WIDTH, BLOCK)
        value = _rows(values, start + offsets, live, 0.0, WIDTH, BLOCK)
        peak, total, mixed = _absorb(query, key, value, live, scale, peak, total, mixed, GROUPED)
    total = tl.maximum(total, 1.0)
    rows = rows * SPLITS + split
    tl.store(out + rows[:, None] * WIDTH + columns, mixed / total[:, None], mask=inside)
    if SPLITS > 1:
        tl.store(log_weights + rows, peak + tl.log2(total), mask=held)


@triton.jit
def _join_splits(
    partial: tl.tensor,
    log_weights: tl.tensor,
    out: tl.tensor,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    await_inputs(PDL)
    splits = tl.program_id(0) * SPLITS + tl.arange(0, SPLITS)[:, None]
    columns = tl.arange(0, BLOCK)
    mixed = tl.load(partial + splits * WIDTH + columns[None, :], mask=columns[None, :] < WIDTH)
    weights = tl.load(log_weights + splits)
    weights = tl.exp2(weights - tl.max(weights))
    joined = tl.sum(mixed * weights, 0) / tl.sum(weights)
    tl.store(out + tl.program_id(0) * WIDTH + columns, joined, mask=columns < WIDTH)
