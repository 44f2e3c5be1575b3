"""Norm, the QKV projection, RoPE and the cache write: in one kernel for a small batch."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.attention.rotate_and_cache import destination, rotate_and_cache
from graphfence.inference.kernels.dependent_launch import await_inputs
from graphfence.inference.kernels.linear.formats import packed
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.matvec import first_tile, launch, multiply, split_pairs
from graphfence.inference.kernels.linear.prefetch import prefetch
from graphfence.inference.kernels.linear.project import product
from graphfence.inference.kernels.linear.weights import Operand, widened
from graphfence.inference.kernels.norm.rms_norm import narrowed
from graphfence.inference.kernels.ops import SMALL_BATCH, Batch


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
) -> Tensor:
    return rotated_product(
        *(hidden, norm_weight, *matrix.operands, matrix.bias, *(head_norms or (None, None))),
        *(eps, rotation, batch.positions, batch.rows, keys, values),
    )


def _output(
    hidden: Tensor, norm: Tensor | None, tensors: list[Tensor], format: str, *rest: Tensor
) -> Tensor:
    _, kv_heads, _, width = rest[-1].shape
    heads = tensors[0].shape[0] // width - 2 * kv_heads
    return rest[-1].new_empty((hidden.shape[0], heads, width))


@custom_op(_output, mutates=["keys", "values"])
def rotated_product(
    hidden: Tensor,
    norm: Tensor | None,
    tensors: list[Tensor],
    format: str,
    bias: Tensor | None,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    eps: float,
    rotation: Tensor,
    positions: Tensor,
    cache_rows: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    weight, queries = packed(tensors, format), _output(hidden, norm, tensors, format, values)
    _, kv_heads, _, width = keys.shape
    places = (rotation, positions, cache_rows, queries, keys, values)
    if len(hidden) > SMALL_BATCH:
        projected = F.linear(narrowed(hidden, norm, eps, weight.dtype), widened(weight), bias)
    elif query_norm is not None:
        # A per-head norm needs the whole head, and a program of the fused kernel has a few rows.
        projected = product(hidden, norm, tensors, format, bias, None, eps, 1.0)
    else:
        launch(_qkv, hidden, norm, weight, eps, bias, *places, KV_HEADS=kv_heads, WIDTH=width)
        return queries
    rotate_and_cache(projected, query_norm, key_norm, eps, *places)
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
    cache_rows: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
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
    HALF: tl.constexpr = WIDTH // 2
    HEADS: tl.constexpr = N // WIDTH - 2 * KV_HEADS
    members = tl.arange(0, VECTORS)[:, None]
    position = tl.load(positions + tl.minimum(members, BATCH - 1))
    cache_row = tl.load(cache_rows + tl.minimum(members, BATCH - 1))
    # RoPE mixes a row of a head with the one half a head on, so a program takes such pairs.
    first = tl.program_id(0) * (ROWS // 2)
    slots = tl.arange(0, ROWS)
    row_pairs = tl.minimum(first + slots // 2, N // 2 - 1)
    rows = row_pairs // HALF * WIDTH + row_pairs % HALF + slots % 2 * HALF
    tile = first_tile(weight, rows, K, COLUMNS, SLICES, HOLDS, PDL)
    prefetch(weight, rows, early, N, K, HOLDS * COLUMNS, False, PDL)

    pairs = first + tl.arange(0, ROWS // 2)[None, :]
    head, column = pairs // HALF, pairs % HALF
    rotated = head < HEADS + KV_HEADS
    cos = tl.where(rotated, tl.load(rotation + position * WIDTH + column), 1.0)
    sin = tl.where(rotated, tl.load(rotation + position * WIDTH + HALF + column), 0.0)
    await_inputs(PDL)
    projected = multiply(tile, weight, rows, x, norm, eps, K, BATCH, VECTORS, COLUMNS, SLICES)
    if bias is not None:
        projected += tl.load(bias + rows).to(tl.float32)[None, :]
    low, high = split_pairs(projected)
    out = column + destination(
        queries, keys, values, members, cache_row, head, HEADS, KV_HEADS, WIDTH
    )
    inside = (members < BATCH) & (pairs < N // 2)
    tl.store(out, low * cos - high * sin, mask=inside)
    tl.store(out + HALF, high * cos + low * sin, mask=inside)
