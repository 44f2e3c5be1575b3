"""Attention of a batch of one, over a context that fits into the card's registers.

Here latency is everything. Tensor cores would need shared memory, and a kernel that takes much of
it does not overlap with the mat-vec kernels around it: that costs 3 to 7 µs a layer on Hopper.
"""

import triton
import triton.language as tl
from torch import Tensor

from graphfence.inference.kernels.attention.arguments import AttentionArguments
from graphfence.inference.kernels.attention.pages import cache_offset, cache_row, load_heads
from graphfence.inference.kernels.attention.splits import join_if_last, load_sinks, new_parts
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.tiles import Tile


def attend_batch_one(
    common: AttentionArguments,
    tile: Tile,
    context: int,
    cache_rows: Tensor,
    first_pages: Tensor,
    arrivals: Tensor,
) -> None:
    """A program takes `TOKENS` of the at most `context` tokens, for `MEMBERS` heads of a group."""
    splits = triton.cdiv(context, tile["TOKENS"])
    members = min(tile["MEMBERS"], triton.next_power_of_2(common.GROUP))
    options = {**tile, "MEMBERS": members, **launch_options(common.keys.device)}
    if not options["PDL"]:
        # This bound was measured on Hopper, and other makers' compilers do not know it.
        del options["maxnreg"]
    parts, log_weights = new_parts(common.queries, splits)
    _attend_batch_one[(common.KV_HEADS * triton.cdiv(common.GROUP, members), splits)](
        **common._asdict(),
        cache_rows=cache_rows,
        first_pages=first_pages,
        parts=parts,
        log_weights=log_weights,
        arrivals=arrivals,
        BLOCK=triton.next_power_of_2(common.WIDTH),
        SPLITS=triton.next_power_of_2(splits),
        **options,
    )


@triton.jit(do_not_specialize=["stride", "skipped"])
def _attend_batch_one(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    cache_rows: tl.tensor,
    first_pages: tl.tensor,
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
    SPLITS: tl.constexpr,
    MEMBERS: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    out, value_scale = result
    SHARES: tl.constexpr = (GROUP + MEMBERS - 1) // MEMBERS
    kv_head, first_member = tl.program_id(0) // SHARES, tl.program_id(0) % SHARES * MEMBERS
    first_head, split = kv_head * GROUP + first_member - skipped, tl.program_id(1)
    position = tl.load(positions)
    newest = cache_offset(tl.load(cache_rows), kv_head, KV_HEADS, WIDTH)
    oldest = tl.maximum(position - WINDOW + 1, 0) if WINDOW else 0
    splits = tl.cdiv(position + 1 - oldest, TOKENS)
    seen = oldest + split * TOKENS + tl.arange(0, TOKENS)
    if WINDOW:
        rows = cache_row(page_table + tl.load(slots) * stride, seen, seen < position)
    else:
        # This load waits for no other.
        rows = cache_row(first_pages, seen, seen >= 0)
    if SPLITS > 1:  # noqa: SIM102 (the first is decided by the compiler)
        if split >= splits:
            return
    # Only the new token's row has to wait.
    offsets = cache_offset(rows, kv_head, KV_HEADS, WIDTH)
    key = load_heads(keys, offsets, seen < position, WIDTH, BLOCK)
    value = load_heads(values, offsets, seen < position, WIDTH, BLOCK)
    await_inputs(PDL)
    columns = tl.arange(0, BLOCK)[None, :]
    asked = ()
    for member in tl.static_range(MEMBERS):
        nearest = tl.minimum(tl.maximum(first_head + member, 0), HEADS - 1)
        asked += (tl.load(queries + nearest * WIDTH + columns, mask=columns < WIDTH, other=0.0),)  # type: ignore[assignment]
    is_new = (seen == position)[:, None] & (columns < WIDTH)
    row = tl.zeros([TOKENS, 1], tl.int32) + columns
    key = tl.load(keys + newest + row, mask=is_new, other=key)
    value = tl.load(values + newest + row, mask=is_new, other=value)

    for member in tl.static_range(MEMBERS):
        scores = tl.sum(key.to(tl.float32) * asked[member].to(tl.float32), 1, keep_dims=True)
        scores = tl.where((seen <= position)[:, None], scores * scale, -float("inf"))
        peak = tl.max(scores, 0, keep_dims=True)
        if sinks is not None:
            sink = load_sinks(sinks, first_head + member, HEADS, split == 0)
            peak = tl.maximum(peak, sink)
        weights = tl.exp2(scores - peak)
        total = tl.sum(weights, 0, keep_dims=True)
        if sinks is not None:
            total += tl.exp2(sink - peak)
        mixed = tl.sum(weights * value.to(tl.float32), 0, keep_dims=True) / total
        if value_scale is not None:
            mixed *= value_scale
        head = first_head + member + tl.zeros([1, 1], tl.int32)
        held = (head >= 0) & (head < HEADS) & (head < (kv_head + 1) * GROUP - skipped)
        if SPLITS == 1:
            tl.store(out + head * WIDTH + columns, mixed, mask=held & (columns < WIDTH))
        else:
            part = split * HEADS + head
            tl.store(parts + part * WIDTH + columns, mixed, mask=held & (columns < WIDTH))
            tl.store(log_weights + part, peak + tl.log2(total), mask=held)
    if SPLITS > 1:
        heads = first_head + tl.arange(0, MEMBERS)
        present = (heads >= 0) & (heads < HEADS) & (heads < (kv_head + 1) * GROUP - skipped)
        counter = arrivals + tl.program_id(0)
        join_if_last(
            counter, parts, log_weights, out, splits, heads, present, HEADS, WIDTH, BLOCK, SPLITS
        )
