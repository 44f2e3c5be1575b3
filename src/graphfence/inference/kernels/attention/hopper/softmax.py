"""The two warp groups that compute. Each takes one half of a block's queries.

The tensor cores multiply one tile's weights by its values while the warps take the next tile's
exponentials.
"""

import math

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from graphfence.inference.kernels.attention.hopper.ring import await_tile, release, tile
from graphfence.inference.kernels.attention.hopper.work import (
    QUERIES,
    Step,
    count_work,
    find_work,
    row_layout,
)

_LOG2_E = gl.constexpr(math.log2(math.e))


@gluon.constexpr_function
def _sum_layout(columns: int) -> gl.NVMMADistributedLayout:
    """How the tensor cores spread a product of so many `columns` over a warp group."""
    return gl.NVMMADistributedLayout([3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.jit
def attend_half(step: Step, rings: gl.tuple, HALF: gl.constexpr) -> None:
    query_ring, key_ring, value_ring = rings
    WIDTH: gl.constexpr = step.WIDTH
    TOKENS: gl.constexpr = key_ring[0].shape[1]
    of_scores: gl.constexpr = _sum_layout(TOKENS)
    of_mixed: gl.constexpr = _sum_layout(WIDTH)
    dtype: gl.constexpr = key_ring[0].dtype
    # A product takes its shape and layout from a sum, even where it does not add to it.
    unused = gl.zeros([QUERIES, TOKENS], gl.float32, of_scores)
    query_number, number = HALF, 0
    for work in tl.range(gl.program_id(0), count_work(step), gl.num_programs(0), disable_licm=True):
        head, first, count, position, oldest = find_work(step, work)
        peak = gl.full([QUERIES], -1e30, gl.float32, gl.SliceLayout(1, of_scores))
        total = gl.zeros_like(peak)
        if step.sinks is not None:
            peak = gl.maximum(peak, gl.load(step.sinks + head).to(gl.float32) * _LOG2_E)
            total += 1
        start, own = oldest // TOKENS * TOKENS, position + HALF * QUERIES

        # The first tile has no earlier one to overlap with.
        await_tile(query_ring, query_number)
        query = tile(query_ring, query_number)
        await_tile(key_ring, number)
        hopper.fence_async_shared()
        key = tile(key_ring, number).permute((1, 0))
        scores = hopper.warpgroup_mma(query, key, unused, use_acc=False)
        release(key_ring, number)
        exponentials, peak, total, _ = _absorb(step, scores, own - start, peak, total)
        weights = _as_operand(exponentials, dtype, of_mixed)
        mixed = gl.zeros([QUERIES, WIDTH], gl.float32, of_mixed)
        await_tile(value_ring, number)
        for later in tl.range(start + TOKENS, position + count, TOKENS, disable_licm=True):
            await_tile(key_ring, number + 1)
            hopper.fence_async_shared()
            key = tile(key_ring, number + 1).permute((1, 0))
            scoring = hopper.warpgroup_mma(query, key, unused, use_acc=False, is_async=True)
            mixing = hopper.warpgroup_mma(weights, tile(value_ring, number), mixed, is_async=True)
            scores = hopper.warpgroup_mma_wait(1, deps=[scoring])
            release(key_ring, number + 1)
            exponentials, peak, total, decay = _absorb(step, scores, own - later, peak, total)
            # This also keeps the assembler from moving the next wait ahead of the exponentials.
            await_tile(value_ring, number + 1)
            mixed, weights = hopper.warpgroup_mma_wait(0, deps=[mixing, weights])
            release(value_ring, number)
            mixed *= gl.convert_layout(decay, gl.SliceLayout(1, of_mixed))[:, None]
            weights = _as_operand(exponentials, dtype, of_mixed)
            number += 1
        release(query_ring, query_number)
        hopper.fence_async_shared()
        mixed = hopper.warpgroup_mma(weights, tile(value_ring, number), mixed)
        release(value_ring, number)
        query_number, number = query_number + 2, number + 1

        total = gl.convert_layout(total, gl.SliceLayout(1, of_mixed))
        mixed *= (step.value_scale / gl.where(total == 0, 1.0, total))[:, None]
        _store(step, mixed, first + HALF * QUERIES, count - HALF * QUERIES, head)


@gluon.jit
def _absorb(
    step: Step, scores: gl.tensor, age: gl.tensor, peak: gl.tensor, total: gl.tensor
) -> gl.tuple:
    """One tile of the online softmax. Its first key is `age` positions before the first query."""
    TOKENS: gl.constexpr = scores.shape[1]
    hides = age < TOKENS - 1
    if step.WINDOW:
        hides |= age + QUERIES > step.WINDOW
    if hides:
        rows = gl.arange(0, QUERIES, gl.SliceLayout(1, scores.type.layout))[:, None]
        columns = gl.arange(0, TOKENS, gl.SliceLayout(0, scores.type.layout))[None, :]
        # Only two bits of a column depend on the thread. The rest are constants, and so need
        # no registers.
        ages = (age + rows - (columns & 6)) - (columns & ~6)
        visible = (ages >= 0) & (ages < step.WINDOW) if step.WINDOW else ages >= 0
        scores = gl.where(visible, scores, -float("inf"))
    new_peak = gl.maximum(peak, gl.max(scores, 1) * step.scale)
    exponentials, decay = gl.exp2(scores * step.scale - new_peak[:, None]), gl.exp2(peak - new_peak)
    return exponentials, new_peak, total * decay + gl.sum(exponentials, 1), decay


@gluon.jit
def _as_operand(weights: gl.tensor, dtype: gl.constexpr, of_sums: gl.constexpr) -> gl.tensor:
    """Rounds the weights to 16 bits, in the registers from which the tensor cores read them.

    As plain code this could move ahead of the wait for the product that still reads those.
    """
    pair: gl.constexpr = "bf16x2" if dtype == gl.bfloat16 else "f16x2"
    ptx: gl.constexpr = "cvt.rn." + pair + ".f32 $0, $2, $1;"
    rounded = gl.inline_asm_elementwise(
        ptx, "=r,r,r", [weights], dtype.value, is_pure=False, pack=2
    )
    return gl.convert_layout(rounded, gl.DotOperandLayout(0, of_sums, k_width=2))


@gluon.jit
def _store(
    step: Step, mixed: gl.tensor, first: gl.tensor, count: gl.tensor, head: gl.tensor
) -> None:
    layout: gl.constexpr = row_layout(1, step.WIDTH)
    rows = gl.arange(0, QUERIES, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, step.WIDTH, gl.SliceLayout(0, layout))[None, :]
    places = step.out + ((first + rows) * step.HEADS + head) * step.WIDTH + columns
    rounded = gl.convert_layout(mixed.to(step.out.dtype.element_ty), layout)
    gl.store(places, rounded, mask=rows < count)
