"""Products with experts for any number of tokens, as one grouped GEMM.

A program takes a block of one expert's pairs and a block of its rows. The grid has room for the
worst routing, and the programs that this one does not need end at once. Columns are summed in
order, so a token's result does not depend on the other tokens or on the tile.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from graphfence.inference.kernels import tiles
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.experts import tiles as expert_tiles
from graphfence.inference.kernels.linear.activation import activate
from graphfence.inference.kernels.linear.formats import Packed
from graphfence.inference.kernels.linear.in_order import ordered_tile
from graphfence.inference.kernels.linear.weights import Operand, load_tile, operand, tile_scales


def launch(
    kernel: Any,
    x: Tensor,
    weight: Packed,
    groups: Tensor,
    out: Tensor,
    *arguments: object,
    **options: bool,
) -> None:
    """`out` is [tokens, chosen, outputs], and `x` is [tokens, chosen or 1, columns]."""
    (tokens, chosen, outputs), count = out.shape[:3], len(groups)
    pairs, gated = tokens * chosen, weight.shape[0] > count * outputs
    memory = tiles.shared_memory(weight.device)
    tile = expert_tiles.grouped(gated, pairs / count, weight, memory)
    # Each expert in use may end in a block that is not full.
    blocks = min(pairs, count) + max(0, pairs - count) // tile["PAIRS"]
    kernel[(blocks * triton.cdiv(outputs, tile["ROWS"]),)](
        *(x.contiguous(), operand(weight), groups, groups.shape[1], out, *arguments),
        COUNT=count,
        SHARING=chosen // x.shape[1],
        N=outputs,
        K=weight.shape[1],
        **tile,
        **options,
        **launch_options(weight.device),
    )


@triton.jit
def find_block(
    groups: tl.tensor, stride: int, block: tl.tensor, COUNT: tl.constexpr, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A block's expert, its pairs, and which of those are real. A spare block's expert is `COUNT`.

    The pairs that are not real are 0.
    """
    everyone = tl.arange(0, triton.next_power_of_2(COUNT))
    sizes = tl.load(groups + everyone * stride, mask=everyone < COUNT, other=0)
    blocks = (sizes + PAIRS - 1) // PAIRS
    before = (tl.cumsum(blocks, 0) <= block) & (everyone < COUNT)
    expert = tl.sum(before.to(tl.int32))
    members = (block - tl.sum(tl.where(before, blocks, 0))) * PAIRS + tl.arange(0, PAIRS)
    real = members < tl.sum(tl.where(everyone == expert, sizes, 0))
    return expert, tl.load(groups + expert * stride + 1 + members, mask=real, other=0), real


@triton.jit
def load_inputs(starts: tl.tensor, start: int, K: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """[COLUMNS, pairs] from column `start` of the rows at `starts`."""
    columns = start + tl.arange(0, COLUMNS)[:, None]
    return tl.load(starts[None, :] + columns, mask=columns < K, other=0.0)


@triton.jit(do_not_specialize=["stride"])
def grouped_product(
    x: tl.tensor,
    weight: Operand,
    groups: tl.tensor,
    stride: int,
    out: tl.tensor,
    COUNT: tl.constexpr,
    SHARING: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (N + ROWS - 1) // ROWS
    release_next(PDL)
    await_inputs(PDL)
    expert, pairs, real = find_block(groups, stride, tl.program_id(0) // ACROSS, COUNT, PAIRS)
    if expert < COUNT:
        wanted = tl.program_id(0) % ACROSS * ROWS + tl.arange(0, ROWS)
        rows = expert * N + tl.minimum(wanted, N - 1)
        starts = x + (pairs // SHARING).to(tl.int64) * K
        product = tl.zeros([ROWS, PAIRS], tl.float32)
        factors = tile_scales(weight, rows, 0, K, COLUMNS)
        for start in range(0, K, COLUMNS):
            own, factors = factors, tile_scales(weight, rows, start + COLUMNS, K, COLUMNS)
            tile = load_tile(weight, rows, start, K, COLUMNS, own)
            inputs = load_inputs(starts, start, K, COLUMNS)
            product = tl.dot(tile, inputs, product, input_precision="ieee")
        places = out + pairs.to(tl.int64)[None, :] * N + wanted[:, None]
        tl.store(places, product, mask=real[None, :] & (wanted < N)[:, None])


@triton.jit(do_not_specialize=["stride"])
def grouped_gate_up(
    x: tl.tensor,
    weight: Operand,
    groups: tl.tensor,
    stride: int,
    out: tl.tensor,
    bias: tl.tensor,
    shares: tl.tensor,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    COUNT: tl.constexpr,
    SHARING: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
    EXACT: tl.constexpr = False,
) -> None:
    ACROSS: tl.constexpr = (N + ROWS - 1) // ROWS
    release_next(PDL)
    await_inputs(PDL)
    expert, pairs, real = find_block(groups, stride, tl.program_id(0) // ACROSS, COUNT, PAIRS)
    if expert < COUNT:
        wanted = tl.program_id(0) % ACROSS * ROWS + tl.arange(0, ROWS)
        rows = expert * 2 * N + tl.minimum(wanted, N - 1)
        starts = x + (pairs // SHARING).to(tl.int64) * K
        gate, up = tl.zeros([ROWS, PAIRS], tl.float32), tl.zeros([ROWS, PAIRS], tl.float32)
        gates = tile_scales(weight, rows, 0, K, COLUMNS)
        ups = tile_scales(weight, rows + N, 0, K, COLUMNS)
        for start in range(0, K, COLUMNS):
            own = gates, ups
            gates = tile_scales(weight, rows, start + COLUMNS, K, COLUMNS)
            ups = tile_scales(weight, rows + N, start + COLUMNS, K, COLUMNS)
            inputs = load_inputs(starts, start, K, COLUMNS)
            tile = ordered_tile(weight, rows, start, K, COLUMNS, own[0], EXACT)
            gate = tl.dot(tile, inputs, gate)
            tile = ordered_tile(weight, rows + N, start, K, COLUMNS, own[1], EXACT)
            up = tl.dot(tile, inputs, up)
        if bias is not None:
            # With one tile, Triton would make a plain addition the start of the running sum.
            gate = tl.fma(gate, 1.0, tl.load(bias + rows).to(tl.float32)[:, None])
            up = tl.fma(up, 1.0, tl.load(bias + rows + N).to(tl.float32)[:, None])
        inner = activate(gate, up, KIND, ALPHA, LIMIT) * tl.load(shares + pairs)[None, :]
        places = out + pairs.to(tl.int64)[None, :] * N + wanted[:, None]
        tl.store(places, inner, mask=real[None, :] & (wanted < N)[:, None])


@triton.jit
def sum_experts(
    terms: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    scale: float,
    CHOSEN: tl.constexpr,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = columns < N, tl.zeros([BLOCK], tl.float32)
    await_inputs(PDL)
    for rank in tl.static_range(CHOSEN):
        pair = token * CHOSEN + rank
        total += tl.load(terms + pair * N + columns, mask=inside)
        if bias is not None:
            own = tl.load(bias + tl.load(experts + pair) * N + columns, mask=inside)
            total += own.to(tl.float32) * tl.load(shares + pair)
    total *= scale
    if residual is not None:
        total += tl.load(residual + token * N + columns, mask=inside)
    tl.store(out + token * N + columns, total, mask=inside)
