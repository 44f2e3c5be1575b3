"""A few rows of a weight times a decode step's vectors: the core of every projection kernel.

A kernel calls `first_tile`, `prefetch`, `await_inputs` and `times_inputs`, then its epilogue.
"""

from typing import Any

import triton
import triton.language as tl

from graphfence.inference.kernels import tiles
from graphfence.inference.kernels.dependent_launch import launch_options, release_next
from graphfence.inference.kernels.linear import quantized_matvec
from graphfence.inference.kernels.linear.formats import Packed
from graphfence.inference.kernels.linear.inputs import Source, for_matvec
from graphfence.inference.kernels.linear.weights import Operand, operand


def launch(
    kernel: Any, source: Source, weight: Packed, *arguments: object, **constants: object
) -> None:
    """Runs `kernel` over all rows of `weight`. Only plain weights take more than one token."""
    # In a batch, tensor cores need 16-bit operands, and every program would repeat the norm.
    x, norm, eps, _ = for_matvec(source, weight)
    batch, (rows, columns) = x.shape[0], weight.shape
    members = 1 if batch == 1 else max(8, triton.next_power_of_2(batch))
    tile = tiles.product(rows, columns, members, tiles.shared_memory(weight.device), weight.format)
    kernel[(triton.cdiv(rows, tile["ROWS"]),)](
        x,
        norm,
        operand(weight),
        eps,
        *arguments,
        N=rows,
        K=columns,
        BATCH=batch,
        VECTORS=members,
        **constants,
        **tile,
        **launch_options(weight.device),
    )


@triton.jit
def _columns(
    pointer: tl.tensor, columns: tl.tensor, K: tl.constexpr, STEP: tl.constexpr, EVICT: tl.constexpr
) -> tl.tensor:
    if K % STEP == 0:
        loaded = tl.load(pointer + columns, eviction_policy=EVICT)
    else:
        loaded = tl.load(pointer + columns, mask=columns < K, other=0.0, eviction_policy=EVICT)
    return loaded


@triton.jit
def _offsets(COLUMNS: tl.constexpr, SLICES: tl.constexpr) -> tl.tensor:
    """With few rows there is one output tile, so the warps divide the columns into slices."""
    WIDTH: tl.constexpr = COLUMNS // SLICES
    return tl.arange(0, SLICES)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _weights(
    starts: tl.tensor, start: int, K: tl.constexpr, COLUMNS: tl.constexpr, SLICES: tl.constexpr
) -> tl.tensor:
    if SLICES == 1:
        rows, columns = starts[:, None], tl.arange(0, COLUMNS)[None, :]
    else:
        rows, columns = starts[None, :, None], _offsets(COLUMNS, SLICES)[:, None, :]
    return _columns(rows, start + columns, K, COLUMNS, "evict_first")


@triton.jit
def _vectors(
    vectors: tl.tensor, start: int, K: tl.constexpr, COLUMNS: tl.constexpr, SLICES: tl.constexpr
) -> tl.tensor:
    if SLICES == 1:
        members, columns = vectors[None, :], tl.arange(0, COLUMNS)[:, None]
    else:
        members, columns = vectors[None, None, :], _offsets(COLUMNS, SLICES)[:, :, None]
    return _columns(members, start + columns, K, COLUMNS, "")


@triton.jit
def first_tile(
    weight: Operand,
    rows: tl.tensor,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICES: tl.constexpr,
    HOLDS: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tuple:
    """Gets `rows` under way while earlier kernels still run. The result is for `times_inputs`.

    With `HOLDS`, which a single vector needs, the first tile goes to registers.
    """
    release_next(PDL)
    if weight.CODE == "plain":
        starts = weight.data + rows.to(tl.int64) * K
        # On a line of its own, where the interpreter too makes a tensor of the zero.
        tile = _weights(starts, 0, K, COLUMNS, SLICES) if HOLDS else 0.0
        held = starts, tile
    else:
        held = quantized_matvec.first_tile(weight, rows, K, COLUMNS)
    return held


@triton.jit
def times_inputs(
    held: tl.tuple,
    weight: Operand,
    rows: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    eps: float,
    K: tl.constexpr,
    BATCH: tl.constexpr,
    VECTORS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICES: tl.constexpr,
) -> tl.tensor:
    """float32 [VECTORS, rows]. Vectors past the batch repeat its last."""
    if VECTORS == 1:
        if weight.CODE == "plain":
            product = _times_vector(held[1], held[0], x, norm, eps, K, COLUMNS)
        else:
            product = quantized_matvec.times_vector(held, weight, rows, x, norm, eps, K, COLUMNS)
    else:
        vectors = x + tl.minimum(tl.arange(0, VECTORS), BATCH - 1) * K
        product = _times_batch(held[1], held[0], vectors, K, COLUMNS, SLICES)
    return product


@triton.jit
def _times_vector(
    tile: tl.tensor,
    starts: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    eps: float,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    # A thread holds 8 neighbouring columns. It sums those itself, and meets the others once.
    ROWS: tl.constexpr = starts.shape[0]
    sums = tl.zeros([ROWS, COLUMNS // 8], tl.float32)
    squares = tl.zeros([1, COLUMNS // 8], tl.float32)
    for start in tl.static_range(0, K, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        if start > 0:
            tile = _columns(starts[:, None], columns, K, COLUMNS, "evict_first")
        vector = _columns(x, columns, K, COLUMNS, "").to(tl.float32)
        if norm is not None:
            squares += tl.sum(tl.reshape(vector * vector, [1, COLUMNS // 8, 8]), 2)
            vector *= _columns(norm, columns, K, COLUMNS, "").to(tl.float32)
        sums += tl.sum(tl.reshape(tile.to(tl.float32) * vector, [ROWS, COLUMNS // 8, 8]), 2)
    product = tl.sum(sums, 1)
    if norm is not None:
        product *= tl.rsqrt(tl.sum(squares, 1) / K + eps)
    return product[None, :]


@triton.jit
def _times_batch(
    held: tl.tensor,
    starts: tl.tensor,
    vectors: tl.tensor,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICES: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = starts.shape[0]
    VECTORS: tl.constexpr = vectors.shape[0]
    HELD: tl.constexpr = COLUMNS if len(held.shape) else 0
    if SLICES == 1:
        product = tl.zeros([ROWS, VECTORS], tl.float32)
    else:
        product = tl.zeros([SLICES, ROWS, VECTORS], tl.float32)
    if HELD:
        first = _vectors(vectors, 0, K, COLUMNS, SLICES)
    for start in range(HELD, K, COLUMNS):
        tile = _weights(starts, start, K, COLUMNS, SLICES)
        product = tl.dot(tile, _vectors(vectors, start, K, COLUMNS, SLICES), product)
    # Last, so that the loop's loads do not wait for it.
    if HELD:
        product = tl.dot(held, first, product)
    if SLICES > 1:
        product = tl.sum(product, 0)
    return tl.trans(product)


@triton.jit
def split_pairs(product: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.reshape(product, [product.shape[0], product.shape[1] // 2, 2]))
