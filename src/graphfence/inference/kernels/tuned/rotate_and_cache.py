"""Per-head norms, RoPE and the cache write, after a projection that ran on its own."""

import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.tuned.dependent import await_inputs, launch_options, release_next

_BLOCK_HEADS = 8


def new_queries(cache: Tensor, tokens: int, projected_width: int) -> Tensor:
    batch, kv_heads, _, width = cache.shape
    return cache.new_empty((batch, tokens, projected_width // width - 2 * kv_heads, width))


def _output(projected: Tensor, *rest: Tensor) -> Tensor:
    return new_queries(rest[-1], *projected.shape[1:])


@custom_op(_output, mutates=["keys", "values"])
def rotate_and_cache(
    projected: Tensor,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    eps: float,
    rotation: Tensor,
    positions: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    queries = _output(projected, values)
    batch, tokens, heads, width = queries.shape
    kv_heads, capacity = keys.shape[1:3]
    _rotate_and_cache[(batch * tokens, triton.cdiv(heads + 2 * kv_heads, _BLOCK_HEADS))](
        projected.contiguous(),
        *(query_gain, key_gain, eps, rotation, positions, queries, keys, values, tokens, capacity),
        *(heads, kv_heads, width, _BLOCK_HEADS, triton.next_power_of_2(width // 2)),
        **launch_options(keys.device),
    )
    return queries


@triton.jit
def destination(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    token: tl.tensor,
    sequence: tl.tensor,
    position: tl.tensor,
    head: tl.tensor,
    capacity: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Where a head of [q | k | v] goes: to the queries, or to its row of the cache."""
    is_key = head < HEADS + KV_HEADS
    kv_head = tl.where(is_key, head - HEADS, head - HEADS - KV_HEADS)
    row = ((sequence * KV_HEADS + kv_head).to(tl.int64) * capacity + position) * WIDTH
    query = queries + (token * HEADS + head) * WIDTH
    return tl.where(head < HEADS, query, tl.where(is_key, keys + row, values + row))


@triton.jit
def _rotate_and_cache(
    projected: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    eps: float,
    rotation: tl.tensor,
    positions: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tokens: int,
    capacity: int,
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
    sequence = token // tokens
    position = tl.load(positions + sequence) + token % tokens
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
    if query_gain is not None:
        norm = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / WIDTH + eps)
        gain = tl.where(head < HEADS, query_gain + column, key_gain + column)
        low = tl.where(rotated, low * norm * tl.load(gain, mask=inside).to(tl.float32), low)
        high = tl.where(
            rotated, high * norm * tl.load(gain + HALF, mask=inside).to(tl.float32), high
        )
    out = column + destination(
        queries, keys, values, token, sequence, position, head, capacity, HEADS, KV_HEADS, WIDTH
    )
    tl.store(out, low * cos - high * sin, mask=inside)
    tl.store(out + HALF, high * cos + low * sin, mask=inside)
