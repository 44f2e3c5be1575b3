"""`qkv` in two parts, for a norm across all heads: between them the ranks add their squares."""

import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.attention.ops import UNSCALED, CacheScales, HeadTable
from graphfence.inference.kernels.attention.rotate_and_cache import destinations, rotate_and_cache
from graphfence.inference.kernels.batch import Batch
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.project import product

_BLOCK_HEADS = 16


def qkv_squares(
    hidden: Tensor, norm_weight: Tensor | None, matrix: Linear, eps: float, table: HeadTable
) -> tuple[Tensor, Tensor]:
    projected = product(hidden, norm_weight, matrix, eps)
    return projected, head_squares(projected, list(table))


def qkv_normed(
    projected: Tensor,
    squares: Tensor,
    table: HeadTable,
    norms: tuple[Tensor, Tensor],
    eps: float,
    rotation: Tensor,
    batch: Batch,
    keys: Tensor,
    values: Tensor,
    cache_scales: CacheScales = UNSCALED,
) -> Tensor:
    return rotated_across(
        projected,
        keys,
        query_norm=norms[0],
        key_norm=norms[1],
        values=values,
        squares=squares,
        all_queries=table.all_queries,
        eps=eps,
        rotation=rotation,
        positions=batch.rope_rows,
        cache_rows=batch.rows,
        cache_scales=list(cache_scales),
    )


def _squares(projected: Tensor, fields: list[int]) -> Tensor:
    table = HeadTable(*fields)
    return projected.new_empty((projected.shape[0], table.all_queries + table.all_keys))


@custom_op(_squares)
def head_squares(projected: Tensor, fields: list[int]) -> Tensor:
    out = _squares(projected, fields)
    _head_squares[(len(out), triton.cdiv(out.shape[1], _BLOCK_HEADS))](
        projected.contiguous(),
        out,
        *fields,
        _BLOCK_HEADS,
        **launch_options(out.device, fused=False),
    )
    return out


def _queries(projected: Tensor, keys: Tensor, query_norm: Tensor, *_: object) -> Tensor:
    kv_heads, width = keys.shape[1], keys.shape[3]
    heads = projected.shape[1] // width - 2 * kv_heads
    return query_norm.new_empty((projected.shape[0], heads, width))


@custom_op(_queries, mutates=["keys", "values"])
def rotated_across(
    projected: Tensor,
    keys: Tensor,
    query_norm: Tensor,
    key_norm: Tensor,
    values: Tensor,
    squares: Tensor,
    all_queries: int,
    eps: float,
    rotation: Tensor,
    positions: Tensor,
    cache_rows: Tensor,
    cache_scales: list[float],
) -> Tensor:
    queries = _queries(projected, keys, query_norm)
    heads = destinations(queries, keys, values, cache_rows, cache_scales)
    rotate_and_cache(
        projected, query_norm, key_norm, eps, rotation, positions, heads, squares, all_queries
    )
    return queries


@triton.jit
def _head_squares(
    projected: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ALL_QUERIES: tl.constexpr,
    ALL_KEYS: tl.constexpr,
    FIRST_QUERY: tl.constexpr,
    QUERIES: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    KEYS: tl.constexpr,
    SHARED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    TABLE: tl.constexpr = ALL_QUERIES + ALL_KEYS
    release_next(PDL)
    token = tl.program_id(0)
    places = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    query, key = places - FIRST_QUERY, places - ALL_QUERIES - FIRST_KEY
    is_query, is_key = (query >= 0) & (query < QUERIES), (key >= SHARED) & (key < KEYS)
    heads = token * (QUERIES + 2 * KEYS) + tl.where(is_query, query, QUERIES + key)
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    held = (is_query | is_key)[:, None] & (columns < WIDTH)
    await_inputs(PDL)
    x = tl.load(projected + heads[:, None] * WIDTH + columns, mask=held, other=0.0)
    tl.store(out + token * TABLE + places, tl.sum(x * x, 1), mask=places < TABLE)
