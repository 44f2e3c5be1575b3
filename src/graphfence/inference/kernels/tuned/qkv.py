"""Norm, the QKV projection, RoPE and the cache write in one kernel."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.tuned.dependent import await_inputs
from graphfence.inference.kernels.tuned.matvec import first_tile, launch, multiply, split_pairs
from graphfence.inference.kernels.tuned.project import project_decode
from graphfence.inference.kernels.tuned.rms_norm import rms_norm
from graphfence.inference.kernels.tuned.rotate_and_cache import (
    destination,
    new_queries,
    rotate_and_cache,
)


def qkv(
    hidden: Tensor,
    gain: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    eps: float,
    rotation: Tensor,
    positions: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    if hidden.shape[1] > 1:
        projected = F.linear(rms_norm(hidden, gain, eps), weight, bias)
    elif query_gain is not None:
        # A per-head norm needs the whole head, and a program of the fused kernel has a few rows.
        projected = project_decode(hidden, gain, weight, bias, None, eps, 1.0)
    else:
        return qkv_decode(hidden, gain, weight, bias, eps, rotation, positions, keys, values)
    return rotate_and_cache(projected, query_gain, key_gain, eps, rotation, positions, keys, values)


def _output(hidden: Tensor, gain: Tensor, weight: Tensor, *rest: Tensor) -> Tensor:
    return new_queries(rest[-1], 1, weight.shape[0])


@custom_op(_output, mutates=["keys", "values"])
def qkv_decode(
    hidden: Tensor,
    gain: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    rotation: Tensor,
    positions: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    queries = _output(hidden, gain, weight, values)
    _, kv_heads, capacity, width = keys.shape
    arguments = (bias, rotation, positions, queries, keys, values, capacity)
    launch(_qkv, hidden, gain, weight, eps, *arguments, KV_HEADS=kv_heads, WIDTH=width)
    return queries


@triton.jit
def _qkv(
    x: tl.tensor,
    gain: tl.tensor,
    weight: tl.tensor,
    eps: float,
    bias: tl.tensor,
    rotation: tl.tensor,
    positions: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    capacity: int,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BATCH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICES: tl.constexpr,
    HOLDS: tl.constexpr,
    AHEAD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    HALF: tl.constexpr = WIDTH // 2
    HEADS: tl.constexpr = N // WIDTH - 2 * KV_HEADS
    lanes = tl.arange(0, LANES)[:, None]
    position = tl.load(positions + tl.minimum(lanes, BATCH - 1))
    # RoPE mixes a row of a head with the one half a head on, so a program takes such pairs.
    first = tl.program_id(0) * (ROWS // 2)
    slots = tl.arange(0, ROWS)
    row_pairs = tl.minimum(first + slots // 2, N // 2 - 1)
    rows = row_pairs // HALF * WIDTH + row_pairs % HALF + slots % 2 * HALF
    starts = weight + rows.to(tl.int64) * K
    tile = first_tile(starts, K, COLUMNS, SLICES, HOLDS, AHEAD, PDL)

    pairs = first + tl.arange(0, ROWS // 2)[None, :]
    head, column = pairs // HALF, pairs % HALF
    rotated = head < HEADS + KV_HEADS
    cos = tl.where(rotated, tl.load(rotation + position * WIDTH + column), 1.0)
    sin = tl.where(rotated, tl.load(rotation + position * WIDTH + HALF + column), 0.0)
    await_inputs(PDL)
    product = multiply(tile, starts, x, gain, eps, K, BATCH, LANES, COLUMNS, SLICES)
    if bias is not None:
        product += tl.load(bias + rows).to(tl.float32)[None, :]
    low, high = split_pairs(product)
    out = column + destination(
        queries, keys, values, lanes, lanes, position, head, capacity, HEADS, KV_HEADS, WIDTH
    )
    inside = (lanes < BATCH) & (pairs < N // 2)
    tl.store(out, low * cos - high * sin, mask=inside)
    tl.store(out + HALF, high * cos + low * sin, mask=inside)
