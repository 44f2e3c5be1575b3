"""Attention over pages in plain PyTorch, one decode or piece at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.ops import PAGE_TOKENS, Batch


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    scale: float,
    window: int,
    group: int,
    skipped: int,
) -> Tensor:
    heads, kv_heads = queries.shape[1], keys.shape[1]
    if kv_heads == 1:
        group, skipped = heads, 0
    if heads != kv_heads * group:
        queries = F.pad(queries, (0, 0, skipped, kv_heads * group - heads - skipped))
    places = (batch.slots, batch.positions, batch.layout, batch.page_table)
    mixed = attend_in_turn(queries, keys, values, *places, scale, window)
    return mixed[:, skipped : skipped + heads].flatten(1)


# Opaque to the compiler, because its shapes follow the values in the batch.
@custom_op(lambda queries, *_: queries.new_empty(queries.shape))
def attend_in_turn(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    positions: Tensor,
    layout: Tensor,
    page_table: Tensor,
    scale: float,
    window: int,
) -> Tensor:
    decodes, pieces = layout[:2].tolist()
    spans = [(token, 1) for token in range(decodes)]
    spans += layout[2 : 2 + 2 * pieces].view(-1, 2).tolist()
    slot_of, position_of = slots.tolist(), positions.tolist()
    out = queries.new_zeros(queries.shape)
    _, kv_heads, _, width = keys.shape
    for first, count in spans:
        position = position_of[first]
        seen = range(max(0, position - window + 1) if window else 0, position + count)
        key, value = (_rows(cache, page_table[slot_of[first]], seen) for cache in (keys, values))
        query = queries[first : first + count]
        if count == 1:
            # A group stands in for the token dimension, so that its KV head is read once.
            query = query.reshape(1, kv_heads, -1, width)
            mixed = F.scaled_dot_product_attention(query, key, value, scale=scale)
            out[first] = mixed.reshape(-1, width)
            continue
        tokens = torch.arange(seen.start, seen.stop, device=keys.device)
        age = tokens[-count:, None] - tokens
        visible = (age >= 0) & (age < window) if window else age >= 0
        mixed = F.scaled_dot_product_attention(
            query.transpose(0, 1)[None], key, value, visible, scale=scale, enable_gqa=True
        )
        out[first : first + count] = mixed[0].transpose(0, 1)
    return out


def _rows(cache: Tensor, pages: Tensor, tokens: range) -> Tensor:
    """[1, KV heads, tokens, width]. The rest of a page may hold NaN, which no mask would hide."""
    first, offset = divmod(tokens.start, PAGE_TOKENS)
    held = cache.index_select(0, pages[first : tokens[-1] // PAGE_TOKENS + 1])
    return held.transpose(0, 1).flatten(1, 2)[None, :, offset : offset + len(tokens)]
