"""The one GEMM: dense or grouped by expert, in any weight format, in float or in fixed point.

A program multiplies a tile of the weight's rows by a block of tokens. It is put together from a
weight loader (`inputs.Inputs`), an accumulator (`accumulate`) and an epilogue (`epilogue`). Where
few tokens would leave the card idle, the columns are split among programs too.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.inference.kernels.dependent_launch import (
    await_inputs,
    launch_options,
    register_limit,
    release_next,
)
from graphfence.inference.kernels.linear.accumulate import (
    fixed_point_product,
    float_product,
    sliced_product,
)
from graphfence.inference.kernels.linear.epilogue import Epilogue, epilogue, finish, store_result
from graphfence.inference.kernels.linear.formats import Packed
from graphfence.inference.kernels.linear.gemm_tiles import GemmTile
from graphfence.inference.kernels.linear.inputs import Inputs
from graphfence.inference.kernels.linear.prefetch import prefetch
from graphfence.inference.kernels.linear.weights import Operand, operand


def gemm(
    x: Inputs,
    weight: Packed,
    end: Epilogue,
    tile: GemmTile,
    *,
    groups: Tensor | None = None,
    exact: bool = False,
    chunk: int = 0,
) -> None:
    """With `groups` (see `route.group`) the output is [tokens, chosen, width], a row for each pair.

    `x` then has a row for each token or for each pair. With a `chunk`, the sum is in fixed point.
    """
    (rows, columns), tokens = weight.shape, len(x.data)
    experts, outputs, blocks = 0, tokens, triton.cdiv(tokens, tile.tokens)
    if groups is not None:
        experts, outputs = len(groups), end.out.shape[0] * end.out.shape[1]
        rows //= experts
        # There is room for the worst routing: each expert in use may end in a partial block.
        blocks = min(outputs, experts) + max(0, outputs - experts) // tile.tokens
    tiles, steps = triton.cdiv(rows, tile.rows), triton.cdiv(columns, tile.columns)
    span = triton.cdiv(steps, max(1, min(tile.programs // (blocks * tiles), steps // 2)))
    splits, own_end = triton.cdiv(steps, span), end
    if splits > 1:
        own_end = epilogue(x.data.new_empty((splits, tokens, rows), dtype=torch.float32))
    _gemm[(blocks * tiles, splits)](
        x,
        operand(weight),
        own_end,
        groups,
        tokens if groups is None else groups.shape[1],
        span * tile.columns if splits > 1 else None,
        tile.prefetch,
        N=rows // own_end.HALVES.value,
        K=columns,
        EXPERTS=experts,
        SHARING=outputs // tokens,
        CHUNK=chunk,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        TOKENS=tile.tokens,
        SLICES=tile.slices,
        STAGES=tile.stages,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **register_limit(tile.registers),
        **launch_options(weight.device, fused=not exact),
    )
    if splits > 1:
        finish(own_end.out, end)


@triton.jit(do_not_specialize=["count"])
def _gemm(
    x: Inputs,
    weight: Operand,
    end: Epilogue,
    groups: tl.tensor,
    count: int,
    span: tl.tensor,
    early: tl.tuple,
    N: tl.constexpr,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    SHARING: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
    SLICES: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`count` is the number of tokens, or a row's length in `groups`. A split is `span` wide."""
    WIDTH: tl.constexpr = ROWS // end.HALVES
    TILES: tl.constexpr = (N + WIDTH - 1) // WIDTH
    release_next(PDL)
    first_column, last_column = 0, K
    if span is not None:
        first_column = tl.multiple_of(tl.program_id(1) * span, COLUMNS)
        last_column = tl.minimum(first_column + span, K)
    if EXPERTS:
        tile = tl.program_id(0) % TILES
        await_inputs(PDL)
        expert, tokens, real = _find_block(
            groups, count, tl.program_id(0) // TILES, EXPERTS, TOKENS
        )
        if expert == EXPERTS:
            return
        first_row = expert * (end.HALVES * N)
        rows = first_row + _rows(tile * WIDTH, N, ROWS, end.HALVES)
    else:
        # Programs that start together share their rows, which are then read from memory once.
        blocks = tl.cdiv(count, TOKENS)
        tile, first_row = tl.program_id(0) // blocks, 0
        tokens = tl.program_id(0) % blocks * TOKENS + tl.arange(0, TOKENS)
        tokens, real = tl.minimum(tokens, count - 1), tokens < count
        rows = _rows(tile * WIDTH, N, ROWS, end.HALVES)
        prefetch(weight, rows, early, end.HALVES * N, K, first_column, end.HALVES == 2, PDL)
        await_inputs(PDL)

    tokens = tokens.to(tl.int64)
    sources = tokens // SHARING
    if CHUNK == 0:
        sums = float_product(
            weight, rows, x, sources, real, first_column, last_column, K, COLUMNS, STAGES
        )
    elif SLICES == 1:
        vectors = x.data + sources * K
        sums = fixed_point_product(weight, rows, vectors, real, end.scale, K, COLUMNS, CHUNK)
    else:
        vectors = x.data + sources * K
        sums = sliced_product(weight, rows, vectors, real, end.scale, K, COLUMNS, CHUNK, SLICES)

    if end.HALVES == 2:
        paired = tl.permute(tl.reshape(sums, [ROWS // 16, 2, 8, TOKENS]), [3, 0, 2, 1])
        halves = tl.split(tl.reshape(paired, [TOKENS, WIDTH, 2]))
    else:
        halves = (tl.trans(sums),)
    columns = tile * WIDTH + tl.arange(0, WIDTH)[None, :]
    outputs = tl.program_id(1) * count + tokens[:, None]
    store_result(end, halves, outputs, columns, first_row, real[:, None] & (columns < N), N)


@triton.jit
def _rows(first: tl.tensor, N: tl.constexpr, ROWS: tl.constexpr, HALVES: tl.constexpr) -> tl.tensor:
    """A program's rows. Gate and up rows alternate by eights, so one thread gets both sums."""
    slots = tl.arange(0, ROWS)
    if HALVES == 2:
        rows = tl.minimum(first + slots // 16 * 8 + slots % 8, N - 1) + slots // 8 % 2 * N
    else:
        rows = tl.minimum(first + slots, N - 1)
    return rows


@triton.jit
def _find_block(
    groups: tl.tensor, stride: int, block: tl.tensor, EXPERTS: tl.constexpr, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A block's expert, its pairs, and which of those are real (the others are 0).

    A block that this routing does not need gets the expert `EXPERTS`.
    """
    everyone = tl.arange(0, triton.next_power_of_2(EXPERTS))
    sizes = tl.load(groups + everyone * stride, mask=everyone < EXPERTS, other=0)
    blocks = (sizes + PAIRS - 1) // PAIRS
    before = (tl.cumsum(blocks, 0) <= block) & (everyone < EXPERTS)
    expert = tl.sum(before.to(tl.int32))
    members = (block - tl.sum(tl.where(before, blocks, 0))) * PAIRS + tl.arange(0, PAIRS)
    real = members < tl.sum(tl.where(everyone == expert, sizes, 0))
    return expert, tl.load(groups + expert * stride + 1 + members, mask=real, other=0), real
