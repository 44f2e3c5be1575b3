"""Attention of a prompt's chunk. Its position is on the device, so one graph serves any chunk."""

import triton
import triton.language as tl
from torch import Tensor


def attend_prefill(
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
    batch, tokens, heads, width = query.shape
    kv_heads, capacity = keys.shape[1:3]
    tile = 64 if width <= 128 else 32
    _attend_prefill[(heads, batch, triton.cdiv(tokens, tile))](
        *(query, keys, values, positions, out, scale, tokens, capacity, skipped),
        *(window, heads, kv_heads, group, width, max(16, triton.next_power_of_2(width)), tile),
        num_stages=2,
    )


@triton.jit(do_not_specialize=["skipped"])
def _attend_prefill(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    scale: float,
    tokens: int,
    capacity: int,
    skipped: int,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head, sequence = tl.program_id(0), tl.program_id(1)
    # The last tile has the most to attend to, so it goes first.
    first = (tl.num_programs(2) - 1 - tl.program_id(2)) * TILE
    position = tl.load(positions + sequence).to(tl.int32)
    token = first + tl.arange(0, TILE)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    offsets = ((sequence * tokens + token) * HEADS + head) * WIDTH + columns
    inside = (token < tokens) & (columns < WIDTH)
    query = tl.load(queries + offsets, mask=inside, other=0.0)
    cache = (sequence * KV_HEADS + (head + skipped) // GROUP).to(tl.int64) * capacity * WIDTH

    # Finite, because a window can hide a whole tile from a token.
    peak = tl.full([TILE, 1], -1e30, tl.float32)
    total = tl.zeros([TILE, 1], tl.float32)
    mixed = tl.zeros([TILE, BLOCK], tl.float32)
    begin = tl.maximum(position + first - WINDOW + 1, 0) if WINDOW else 0
    end = position + tl.minimum(first + TILE, tokens)
    for start in range(begin, end, TILE):
        seen = start + tl.arange(0, TILE)
        rows = cache + seen[:, None] * WIDTH + columns
        live = (seen[:, None] < end) & (columns < WIDTH)
        key = tl.load(keys + rows, mask=live, other=0.0)
        value = tl.load(values + rows, mask=live, other=0.0)
        age = position + token - seen[None, :]
        visible = (age >= 0) & (age < WINDOW) if WINDOW else age >= 0
        scores = tl.where(visible, tl.dot(query, tl.trans(key)) * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * decay)
        peak = new_peak
    tl.store(out + offsets, mixed / tl.where(total == 0, 1.0, total), mask=inside)
