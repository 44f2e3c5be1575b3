"""QK norms, RoPE and the cache write, after a projection that ran on its own."""

import triton
import triton.language as tl
from torch import Tensor

from graphfence.inference.kernels.attention.pages import cache_offset
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.fixed_point import UNFUSED

_BLOCK_HEADS = 16


def rotate_and_cache(
    projected: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    eps: float,
    rotation: Tensor,
    positions: Tensor,
    cache_rows: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    squares: Tensor | None = None,
    all_queries: int = 0,
) -> None:
    """The norms are by head, or with `squares` across all heads: see `Ops.qkv_squares`."""
    (tokens, heads, width), kv_heads = queries.shape, keys.shape[1]
    _rotate_and_cache[(tokens, triton.cdiv(heads + 2 * kv_heads, _BLOCK_HEADS))](
        *(projected, query_norm, key_norm, eps, rotation, positions, cache_rows),
        *(queries, keys, values, squares, all_queries, 0 if squares is None else squares.shape[1]),
        *(heads, kv_heads, width, _BLOCK_HEADS, triton.next_power_of_2(width // 2)),
        **UNFUSED,
        **launch_options(keys.device),
    )


@triton.jit
def destination(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    token: tl.tensor,
    cache_row: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Where a head of [q | k | v] goes: to the queries, or to its row of the cache."""
    is_key = head < HEADS + KV_HEADS
    kv_head = tl.where(is_key, head - HEADS, head - HEADS - KV_HEADS)
    row = cache_offset(cache_row, kv_head, KV_HEADS, WIDTH)
    query = queries + (token * HEADS + head) * WIDTH
    return tl.where(head < HEADS, query, tl.where(is_key, keys + row, values + row))


@triton.jit
def _rotate_and_cache(
    projected: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: float,
    rotation: tl.tensor,
    positions: tl.tensor,
    cache_rows: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    squares: tl.tensor,
    ALL_QUERIES: tl.constexpr,
    TABLE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    HALF: tl.constexpr = WIDTH // 2
    ALL_HEADS: tl.constexpr = HEADS + 2 * KV_HEADS
    release_next(PDL)
    token = tl.program_id(0)
    position, cache_row = tl.load(positions + token), tl.load(cache_rows + token)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (head < ALL_HEADS) & (column < HALF)
    rotated = head < HEADS + KV_HEADS
    angles = rotation + position * WIDTH + column
    cos = tl.where(rotated, tl.load(angles, mask=column < HALF), 1.0)
    sin = tl.where(rotated, tl.load(angles + HALF, mask=column < HALF), 0.0)
    await_inputs(PDL)

    source = projected + (token * ALL_HEADS + head) * WIDTH + column
    low = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, mask=inside, other=0.0).to(tl.float32)
    if query_norm is not None:
        if squares is None:
            scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / WIDTH + eps)
            norm = tl.where(head < HEADS, query_norm + column, key_norm + column)
        else:
            places = tl.arange(0, triton.next_power_of_2(TABLE))
            sums = tl.load(squares + token * TABLE + places, mask=places < TABLE, other=0.0) / WIDTH
            of_queries = tl.sum(tl.where(places < ALL_QUERIES, sums, 0.0)) / ALL_QUERIES
            of_keys = tl.sum(tl.where(places < ALL_QUERIES, 0.0, sums)) / (TABLE - ALL_QUERIES)
            scale = tl.rsqrt(tl.where(head < HEADS, of_queries, of_keys) + eps)
            key = key_norm + tl.minimum(head - HEADS, KV_HEADS - 1) * WIDTH
            norm = tl.where(head < HEADS, query_norm + head * WIDTH, key) + column
        low = tl.where(rotated, low * scale * tl.load(norm, mask=inside).to(tl.float32), low)
        high = tl.where(
            rotated, high * scale * tl.load(norm + HALF, mask=inside).to(tl.float32), high
        )
    out = column + destination(
        queries, keys, values, token, cache_row, head, HEADS, KV_HEADS, WIDTH
    )
    tl.store(out, low * cos - high * sin, mask=inside)
    tl.store(out + HALF, high * cos + low * sin, mask=inside)
