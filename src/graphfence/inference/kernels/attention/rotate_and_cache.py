"""QK norms, RoPE and the cache write, after a projection that ran on its own."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from graphfence.inference.kernels.attention.pages import cache_offset
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.linear.formats import FP8_MAX
from graphfence.inference.kernels.linear.inputs import round_to_fp8

_FP8_MAX = tl.constexpr(FP8_MAX)
_BLOCK_HEADS = 16


class Heads(NamedTuple):
    """Where a step's queries, keys and values go, as one argument of a kernel."""

    queries: Any
    keys: Any
    # `values` is a method of Triton's tuples.
    cached_values: Any
    cache_rows: Any
    # For a cache in fp8, the reciprocals of its scales.
    key_factor: Any
    value_factor: Any
    QUERIES: Any
    KV: Any
    WIDTH: Any


def destinations(
    queries: Tensor, keys: Tensor, values: Tensor, cache_rows: Tensor, cache_scales: list[float]
) -> Heads:
    factors = [1 / scale if keys.itemsize == 1 else None for scale in cache_scales]
    sizes = map(tl.constexpr, (queries.shape[1], keys.shape[1], keys.shape[3]))
    return Heads(queries, keys, values, cache_rows, *factors, *sizes)


def queries_alone(queries: Tensor, cache_rows: Tensor) -> Heads:
    """The destinations for a projection that has no keys and values, so that none is cached."""
    sizes = map(tl.constexpr, (queries.shape[1], 0, queries.shape[2]))
    return Heads(queries, queries, queries, cache_rows, None, None, *sizes)


def rotate_and_cache(
    projected: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    eps: float,
    rotation: Tensor,
    positions: Tensor,
    heads: Heads,
    squares: Tensor | None = None,
    all_queries: int = 0,
    value_norm: bool = False,
) -> None:
    """The norms are by head, or with `squares` across all heads: see `AttentionOps.qkv_squares`."""
    tokens, width = len(projected), heads.WIDTH.value
    _rotate_and_cache[(tokens, triton.cdiv(projected.shape[1] // width, _BLOCK_HEADS))](
        projected,
        query_norm,
        key_norm,
        eps,
        rotation,
        positions,
        heads,
        squares,
        ALL_QUERIES=all_queries,
        TABLE=0 if squares is None else squares.shape[1],
        VALUE_NORM=value_norm,
        BLOCK_HEADS=_BLOCK_HEADS,
        BLOCK=triton.next_power_of_2(width // 2),
        **launch_options(projected.device, fused=False),
    )


@triton.jit
def store_heads(
    heads: Heads,
    halves: tl.tuple,
    token: tl.tensor,
    cache_row: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
) -> None:
    """Stores both halves of heads of [q | k | v]: in the queries, or in their row of the cache."""
    is_query, is_key = head < heads.QUERIES, head < heads.QUERIES + heads.KV
    kv_head = tl.where(is_key, head - heads.QUERIES, head - heads.QUERIES - heads.KV)
    row = cache_offset(cache_row, kv_head, heads.KV, heads.WIDTH)
    query = heads.queries + (token * heads.QUERIES + head) * heads.WIDTH
    cached = tl.where(is_key, heads.keys + row, heads.cached_values + row)
    for half in tl.static_range(2):
        columns, x = half * (heads.WIDTH // 2) + column, halves[half]
        if heads.key_factor is None:
            tl.store(tl.where(is_query, query, cached) + columns, x, mask=inside)
        else:
            tl.store(query + columns, x, mask=inside & is_query)
            x *= tl.where(is_key, heads.key_factor, heads.value_factor)
            # Not by `clamp`, which would turn NaN into a plausible number.
            x = tl.where(x > _FP8_MAX, _FP8_MAX, tl.where(x < -_FP8_MAX, -_FP8_MAX, x))
            tl.store(cached + columns, round_to_fp8(x), mask=inside & ~is_query)


@triton.jit
def _rotate_and_cache(
    projected: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: float,
    rotation: tl.tensor,
    positions: tl.tensor,
    heads: Heads,
    squares: tl.tensor,
    ALL_QUERIES: tl.constexpr,
    TABLE: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = heads.QUERIES
    KV_HEADS: tl.constexpr = heads.KV
    WIDTH: tl.constexpr = heads.WIDTH
    HALF: tl.constexpr = WIDTH // 2
    ALL_HEADS: tl.constexpr = HEADS + 2 * KV_HEADS
    release_next(PDL)
    token = tl.program_id(0)
    position, cache_row = tl.load(positions + token), tl.load(heads.cache_rows + token)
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
    if VALUE_NORM:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / WIDTH + eps)
        low, high = tl.where(rotated, low, low * factor), tl.where(rotated, high, high * factor)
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
    halves = low * cos - high * sin, high * cos + low * sin
    store_heads(heads, halves, token, cache_row, head, column, inside)
