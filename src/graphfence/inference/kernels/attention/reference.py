"""Attention over pages in plain PyTorch, one decode or block of queries at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.compat.custom_op import custom_op, returns_nothing
from graphfence.inference.kernels.attention.ops import UNSCALED, CacheScales
from graphfence.inference.kernels.batch import PAGE_TOKENS, Batch
from graphfence.inference.kernels.linear import exact_sums
from graphfence.inference.kernels.linear.formats import FP8_MAX


# Opaque to the compiler, which may skip a rounding, and has no indexed store for fp8.
@custom_op(returns_nothing, mutates=["cache"])
def store_fp8(cache: Tensor, heads: Tensor, page: Tensor, offset: Tensor, scale: float) -> None:
    codes = (heads.float() * (1 / scale)).clamp(-FP8_MAX, FP8_MAX).to(cache.dtype)
    cache.view(torch.uint8)[page, :, offset] = codes.view(torch.uint8)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    scale: float,
    window: int,
    group: int,
    skipped: int,
    sinks: Tensor | None = None,
    exact: bool = False,
    cache_scales: CacheScales = UNSCALED,
) -> Tensor:
    heads, kv_heads = queries.shape[1], keys.shape[1]
    if kv_heads == 1:
        group, skipped = heads, 0
    if heads != kv_heads * group:
        padding = (skipped, kv_heads * group - heads - skipped)
        queries = F.pad(queries, (0, 0, *padding))
        sinks = None if sinks is None else F.pad(sinks, padding)
    places = (batch.slots, batch.positions, batch.layout, batch.page_table)
    mixed = attend_in_turn(
        queries, keys, values, sinks, *places, scale, window, exact, list(cache_scales)
    )
    return mixed[:, skipped : skipped + heads].flatten(1)


# Opaque to the compiler, because its shapes follow the values in the batch.
@custom_op(lambda queries, *_: queries.new_empty(queries.shape))
def attend_in_turn(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor | None,
    slots: Tensor,
    positions: Tensor,
    layout: Tensor,
    page_table: Tensor,
    scale: float,
    window: int,
    exact: bool,
    cache_scales: list[float],
) -> Tensor:
    decodes, blocks = layout[:2].tolist()
    spans = [(token, 1) for token in range(decodes)]
    spans += layout[2 : 2 + 2 * blocks].view(-1, 2).tolist()
    slot_of, position_of = slots.tolist(), positions.tolist()
    out = queries.new_zeros(queries.shape)
    _, kv_heads, _, width = keys.shape
    for first, count in spans:
        position = position_of[first]
        seen = range(max(0, position - window + 1) if window else 0, position + count)
        key, value = (_rows(cache, page_table[slot_of[first]], seen) for cache in (keys, values))
        if keys.dtype == torch.float8_e4m3fn:
            # The exact ops keep float32 between their steps.
            dtype = torch.float32 if exact else queries.dtype
            key = (key.float() * cache_scales[0]).to(dtype)
            value = (value.float() * cache_scales[1]).to(dtype)
        query = queries[first : first + count]
        if count == 1 and sinks is None and not exact:
            # A group stands in for the token dimension, so that its KV head is read once.
            query = query.reshape(1, kv_heads, -1, width)
            mixed = F.scaled_dot_product_attention(query, key, value, scale=scale)
            out[first] = mixed.reshape(-1, width)
            continue
        tokens = torch.arange(seen.start, seen.stop, device=keys.device)
        age = tokens[-count:, None] - tokens
        visible = (age >= 0) & (age < window) if window else age >= 0
        arguments = (query.transpose(0, 1)[None], key, value, sinks, visible, scale)
        mixed = _mix_exactly(*arguments, seen.start) if exact else _mix(*arguments)
        out[first : first + count] = mixed[0].transpose(0, 1)
    return out


def _mix(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, visible: Tensor, scale: float
) -> Tensor:
    if sinks is not None:
        # A sink is one more token, of zeros, whose score comes from the mask.
        key, value = (F.pad(each, (0, 0, 0, 1)) for each in (key, value))
        mask = query.new_zeros((len(sinks), len(visible), key.shape[2]))
        mask[..., :-1].masked_fill_(~visible, -torch.inf)
        mask[..., -1] = sinks[:, None]
        visible = mask[None]
    return F.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)


def _mix_exactly(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    visible: Tensor,
    scale: float,
    oldest: int,
) -> Tensor:
    """A query's result does not depend on the other queries, or on the rows hidden from it."""
    grouped = query.reshape(key.shape[1], -1, query.shape[-1])
    scores = exact_sums.product(exact_sums.halves(grouped), key[0])
    scores = scores.reshape(-1, *visible.shape) * scale
    scores.masked_fill_(~visible, -torch.inf)
    sink = scores.new_tensor(-torch.inf) if sinks is None else sinks.double()[:, None, None]
    peak = scores.amax(-1, keepdim=True).maximum(sink)
    weights = (scores - peak).exp()
    total = exact_sums.in_order(weights) + (sink - peak).exp()
    # Each token's value keeps a grid of its own, and its weight takes over the grid's step.
    whole, steps = exact_sums.on_grid(value[0])
    weights = weights.view(*grouped.shape[:2], -1) * steps.mT
    # Chunks begin at the same positions, wherever the rows do.
    weights, whole = (F.pad(each, (oldest % exact_sums.CHUNK, 0)) for each in (weights, whole.mT))
    mixed = exact_sums.product(exact_sums.halves(weights), whole)
    return (mixed.reshape(query.shape[1:]) / total)[None]


def _rows(cache: Tensor, pages: Tensor, tokens: range) -> Tensor:
    """[1, KV heads, tokens, width]. The rest of a page may hold NaN, which no mask would hide."""
    first, offset = divmod(tokens.start, PAGE_TOKENS)
    held = cache.index_select(0, pages[first : tokens[-1] // PAGE_TOKENS + 1])
    return held.transpose(0, 1).flatten(1, 2)[None, :, offset : offset + len(tokens)]
