"""The warp group that brings queries, keys and values into shared memory, ahead of their use."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from graphfence.inference.kernels.attention.hopper.ring import THREADS, copy_tile, store_tile
from graphfence.inference.kernels.attention.hopper.work import (
    QUERIES,
    Step,
    count_work,
    find_work,
    row_layout,
)
from graphfence.inference.kernels.batch import PAGE_TOKENS

_PAGE = gl.constexpr(PAGE_TOKENS)


@gluon.jit
def load_tiles(step: Step, rings: gl.tuple, stride: int, skipped: int) -> None:
    query_ring, key_ring, value_ring = rings
    TOKENS: gl.constexpr = key_ring[0].shape[1]
    # A thread's rows lie in one page, so it looks up only that.
    layout: gl.constexpr = _tile_layout(TOKENS, step.WIDTH)
    gl.static_assert(_PAGE % layout.size_per_thread[0] == 0)
    base, row, columns = _indices(TOKENS, step.WIDTH, layout)
    query_number, number = 0, 0
    # This warp group has no registers for what the compiler would move out of the loops.
    for work in tl.range(gl.program_id(0), count_work(step), gl.num_programs(0), disable_licm=True):
        head, first, count, position, oldest = find_work(step, work)
        for before in tl.range(0, 2 * QUERIES, QUERIES, disable_licm=True):
            _load_queries(step, query_ring, query_number, head, first + before, count - before)
            query_number += 1
        pages = step.page_table + gl.load(step.slots + first) * stride
        kv_head, end = (head + skipped) // step.GROUP, position + count
        for start in tl.range(oldest // TOKENS * TOKENS, end, TOKENS, disable_licm=True):
            page = _pages_of_rows(pages, start, end, TOKENS, layout)[:, None]
            places = (page * step.KV_HEADS + kv_head).to(gl.int64) * (_PAGE * step.WIDTH)
            places += (base & (_PAGE - 1)) * step.WIDTH + columns
            keys = step.cache[0] + places + row * step.WIDTH
            values = step.cache[1] + places + row * step.WIDTH
            # Other rows may hold NaN, which no weight of 0 would hide.
            live = row < end - start - base
            if step.WINDOW:
                live &= row >= oldest - start - base
            if keys.dtype.element_ty.is_fp8():
                key, value = gl.load(keys, live, other=0.0), gl.load(values, live, other=0.0)
                store_tile(key_ring, number, key)
                store_tile(value_ring, number, value)
            else:
                copy_tile(key_ring, number, keys, live)
                copy_tile(value_ring, number, values, live)
            number += 1


@gluon.jit
def _load_queries(
    step: Step,
    ring: gl.tuple,
    number: gl.tensor,
    head: gl.tensor,
    first: gl.tensor,
    count: gl.tensor,
) -> None:
    base, row, columns = _indices(QUERIES, step.WIDTH, _tile_layout(QUERIES, step.WIDTH))
    places = step.queries + (((first + base) * step.HEADS + head) * step.WIDTH + columns)
    places += row * (step.HEADS * step.WIDTH)
    if step.queries.dtype.element_ty == ring[0].dtype:
        copy_tile(ring, number, places, row < count - base)
    else:
        store_tile(ring, number, gl.load(places, row < count - base, other=0.0))


@gluon.constexpr_function
def _tile_layout(rows: int, width: int) -> gl.BlockedLayout:
    """All the rows of a thread are successive."""
    return row_layout(rows * width // (8 * THREADS.value), width)


@gluon.jit
def _indices(ROWS: gl.constexpr, WIDTH: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    """A row's number in two parts, and a column's.

    The first part is its thread's first row. The second is a constant, and needs no register.
    """
    OWN: gl.constexpr = layout.size_per_thread[0]
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    return rows & -OWN, rows & (OWN - 1), gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _pages_of_rows(
    pages: gl.tensor, start: gl.tensor, end: gl.tensor, TOKENS: gl.constexpr, layout: gl.constexpr
) -> gl.tensor:
    """The page of each position in the tile from `start` on, with one load in each thread."""
    OWN: gl.constexpr = layout.size_per_thread[0]
    by_thread: gl.constexpr = gl.BlockedLayout([1, OWN], layout.threads_per_warp, [4, 1], [1, 0])
    firsts = start + gl.arange(0, TOKENS // OWN, gl.SliceLayout(1, by_thread)) * OWN
    page = gl.load(pages + firsts // _PAGE, mask=firsts < end, other=0)
    spread = (page[:, None] + gl.zeros([TOKENS // OWN, OWN], gl.int32, by_thread)).reshape([TOKENS])
    return gl.convert_layout(spread, gl.SliceLayout(1, layout), assert_trivial=True)
