"""`qkv` in two parts, for a norm across all heads: between them the ranks add their squares."""

import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.attention.rotate_and_cache import rotate_and_cache
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.fixed_point import UNFUSED
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.project import product
from graphfence.inference.kernels.ops import Batch, HeadTable

_BLOCK_HEADS = 16


def qkv_squares(
    hidden: Tensor, norm_weight: Tensor | None, matrix: Linear, eps: float, table: HeadTable
) -> tuple[Tensor, Tensor]:
    projected = product(hidden, norm_weight, *matrix.operands, matrix.bias, None, eps, 1.0)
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
) -> Tensor:
    places = (rotation, batch.positions, batch.rows, keys, values)
    return rotated_across(projected, squares, table.all_queries, *norms, eps, *places)


def _squares(projected: Tensor, fields: list[int]) -> Tensor:
    table = HeadTable(*fields)
    return projected.new_empty((projected.shape[0], table.all_queries + table.all_keys))


@custom_op(_squares)
def head_squares(projected: Tensor, fields: list[int]) -> Tensor:
    out = _squares(projected, fields)
    _head_squares[(len(out), triton.cdiv(out.shape[1], _BLOCK_HEADS))](
        projected.contiguous(), out, *fields, _BLOCK_HEADS, **UNFUSED, **launch_options(out.device)
    )
    return out


def _queries(projected: Tensor, *rest: Tensor) -> Tensor:
    _, kv_heads, _, width = rest[-1].shape
    heads = projected.shape[1] // width - 2 * kv_heads
    return rest[-1].new_empty((projected.shape[0], heads, width))


@custom_op(_queries, mutates=["keys", "values"])
def rotated_across(
    projected: Tensor,
    squares: Tensor | None,
    all_queries: int,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    eps: float,
    rotation: Tensor,
    positions: Tensor,
    cache_rows: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    queries = _queries(projected, values)
    places = (rotation, positions, cache_rows, queries, keys, values)
    rotate_and_cache(projected, query_norm, key_norm, eps, *places, squares, all_queries)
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
