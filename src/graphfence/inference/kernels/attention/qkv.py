"""Norm, the QKV projection, RoPE and the cache write: in one kernel for a small batch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.attention.ops import UNSCALED, CacheScales
from graphfence.inference.kernels.attention.rotate_and_cache import (
    Heads,
    destinations,
    queries_alone,
    rotate_and_cache,
    store_heads,
)
from graphfence.inference.kernels.batch import SMALL_BATCH, Batch
from graphfence.inference.kernels.dependent_launch import await_inputs
from graphfence.inference.kernels.linear import matvec
from graphfence.inference.kernels.linear.formats import packed
from graphfence.inference.kernels.linear.inputs import Source
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.matvec import first_tile, split_pairs, times_inputs
from graphfence.inference.kernels.linear.multiply import uses_matvec
from graphfence.inference.kernels.linear.prefetch import prefetch
from graphfence.inference.kernels.linear.project import linear_product, product
from graphfence.inference.kernels.linear.weights import Operand


def qkv(
    hidden: Tensor,
    norm_weight: Tensor | None,
    matrix: Linear,
    head_norms: tuple[Tensor, Tensor] | None,
    eps: float,
    rotation: Tensor,
    batch: Batch,
    keys: Tensor,
    values: Tensor,
    cache_scales: CacheScales = UNSCALED,
    value_norm: bool = False,
) -> Tensor:
    query_norm, key_norm = head_norms or (None, None)
    return rotated_product(
        hidden,
        *matrix.operands,
        keys=keys,
        values=values,
        norm=norm_weight,
        bias=matrix.bias,
        query_norm=query_norm,
        key_norm=key_norm,
        eps=eps,
        rotation=rotation,
        positions=batch.rope_rows,
        cache_rows=batch.rows,
        cache_scales=list(cache_scales),
        exact=matrix.exact,
        value_norm=value_norm,
    )


def queries(
    hidden: Tensor,
    norm_weight: Tensor | None,
    matrix: Linear,
    head_norm: Tensor,
    eps: float,
    rotation: Tensor,
    batch: Batch,
) -> Tensor:
    projected = product(hidden, norm_weight, matrix, eps)
    return rotated_queries(projected, head_norm, eps, rotation, batch.rope_rows, batch.rows)


def _queries_like(projected: Tensor, head_norm: Tensor, *_: object) -> Tensor:
    (tokens, columns), width = projected.shape, head_norm.shape[0]
    return head_norm.new_empty((tokens, columns // width, width))


@custom_op(_queries_like)
def rotated_queries(
    projected: Tensor,
    head_norm: Tensor,
    eps: float,
    rotation: Tensor,
    positions: Tensor,
    cache_rows: Tensor,
) -> Tensor:
    out = _queries_like(projected, head_norm)
    heads = queries_alone(out, cache_rows)
    rotate_and_cache(projected.contiguous(), head_norm, head_norm, eps, rotation, positions, heads)
    return out


def _output(hidden: Tensor, tensors: list[Tensor], format: str, keys: Tensor, *_: object) -> Tensor:
    weight, kv_heads, width = packed(tensors, format), keys.shape[1], keys.shape[3]
    heads = weight.shape[0] // width - 2 * kv_heads
    return hidden.new_empty((hidden.shape[0], heads, width), dtype=weight.dtype)


@custom_op(_output, mutates=["keys", "values"])
def rotated_product(
    hidden: Tensor,
    tensors: list[Tensor],
    format: str,
    keys: Tensor,
    values: Tensor,
    norm: Tensor | None,
    bias: Tensor | None,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    eps: float,
    rotation: Tensor,
    positions: Tensor,
    cache_rows: Tensor,
    cache_scales: list[float],
    exact: bool,
    value_norm: bool,
) -> Tensor:
    weight, queries = packed(tensors, format), _output(hidden, tensors, format, keys)
    tokens, source = len(hidden), Source(hidden, norm, eps)
    heads = destinations(queries, keys, values, cache_rows, cache_scales)
    # A per-head norm needs the whole head, and a program of the fused kernel has only a few rows.
    if uses_matvec(weight, tokens, exact) and query_norm is None and not value_norm:
        matvec.launch(_qkv, source, weight, bias, rotation, positions, heads)
        return queries
    dtype = torch.float32 if exact or tokens <= SMALL_BATCH else weight.dtype
    projected = hidden.new_empty((tokens, weight.shape[0]), dtype=dtype)
    linear_product(projected, hidden, tensors, format, norm, eps, bias=bias, exact=exact)
    rotate_and_cache(
        projected, query_norm, key_norm, eps, rotation, positions, heads, value_norm=value_norm
    )
    return queries


@triton.jit
def _qkv(
    x: tl.tensor,
    norm: tl.tensor,
    weight: Operand,
    eps: float,
    bias: tl.tensor,
    rotation: tl.tensor,
    positions: tl.tensor,
    heads: Heads,
    N: tl.constexpr,
    K: tl.constexpr,
    BATCH: tl.constexpr,
    VECTORS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICES: tl.constexpr,
    HOLDS: tl.constexpr,
    early: tl.tuple,
    PDL: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = heads.WIDTH
    HALF: tl.constexpr = WIDTH // 2
    members = tl.arange(0, VECTORS)[:, None]
    position = tl.load(positions + tl.minimum(members, BATCH - 1))
    cache_row = tl.load(heads.cache_rows + tl.minimum(members, BATCH - 1))
    # RoPE mixes a row of a head with the one half a head on, so a program takes such pairs.
    first = tl.program_id(0) * (ROWS // 2)
    slots = tl.arange(0, ROWS)
    row_pairs = tl.minimum(first + slots // 2, N // 2 - 1)
    rows = row_pairs // HALF * WIDTH + row_pairs % HALF + slots % 2 * HALF
    tile = first_tile(weight, rows, K, COLUMNS, SLICES, HOLDS, PDL)
    prefetch(weight, rows, early, N, K, HOLDS * COLUMNS, False, PDL)

    pairs = first + tl.arange(0, ROWS // 2)[None, :]
    head, column = pairs // HALF, pairs % HALF
    rotated = head < heads.QUERIES + heads.KV
    cos = tl.where(rotated, tl.load(rotation + position * WIDTH + column), 1.0)
    sin = tl.where(rotated, tl.load(rotation + position * WIDTH + HALF + column), 0.0)
    await_inputs(PDL)
    projected = times_inputs(tile, weight, rows, x, norm, eps, K, BATCH, VECTORS, COLUMNS, SLICES)
    if bias is not None:
        projected += tl.load(bias + rows).to(tl.float32)[None, :]
    low, high = split_pairs(projected)
    inside = (members < BATCH) & (pairs < N // 2)
    halves = low * cos - high * sin, high * cos + low * sin
    store_heads(heads, halves, members, cache_row, head, column, inside)
