"""Where a token's keys and values lie in the paged cache."""

import triton
import triton.language as tl
from triton.language.extra.cuda import num_threads

from graphfence.inference.kernels.batch import PAGE_TOKENS
from graphfence.inference.kernels.linear.prefetch import fetch

_PAGE = tl.constexpr(PAGE_TOKENS)


@triton.jit
def cache_row(pages: tl.tensor, position: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """`pages` is the sequence's row of the page table."""
    position = position.to(tl.uint32)
    page = tl.load(pages + position // _PAGE, mask=wanted, other=0)
    # With `%`, Triton 3.6 takes every row for a multiple of a page, and so misaligns its loads.
    return page * _PAGE + (position & (_PAGE - 1)).to(tl.int32)


@triton.jit
def cache_offset(
    row: tl.tensor, kv_head: tl.tensor, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    offset = row & (_PAGE - 1)
    return ((row - offset) * KV_HEADS + kv_head * _PAGE + offset).to(tl.int64) * WIDTH


@triton.jit
def load_heads(
    cache: tl.tensor,
    offsets: tl.tensor,
    wanted: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """[tokens, BLOCK], with zeros for the tokens that are not `wanted`."""
    columns = tl.arange(0, BLOCK)[None, :]
    inside = wanted[:, None] if WIDTH == BLOCK else wanted[:, None] & (columns < WIDTH)
    return tl.load(cache + offsets[:, None] + columns, mask=inside, other=0.0)


@triton.jit
def for_product(x: tl.tensor, queries: tl.tensor) -> tl.tensor:
    """Dequantizes keys or values that are in fp8, whose own products would be summed too coarsely.

    One instruction converts two of them to float16, so `load_queries` gives that too.
    """
    return x.to(tl.float16).to(queries.dtype) if x.dtype.is_fp8() else x


@triton.jit
def load_queries(places: tl.tensor, inside: tl.tensor, keys: tl.tensor) -> tl.tensor:
    queries = tl.load(places, mask=inside, other=0.0)
    if keys.dtype.element_ty.is_fp8() and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float16)
    return queries


@triton.jit
def prefetch_pages(
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Brings one head's positions from `begin`, a page's first, to `end` into L2. SM90 only."""
    threads = tl.arange(0, num_threads())
    firsts = begin + threads // 2 * _PAGE
    offsets = cache_offset(cache_row(pages, firsts, firsts < end), kv_head, KV_HEADS, WIDTH)
    starts = tl.where(threads % 2 == 0, keys + offsets, values + offsets).to(tl.int64)
    SIZE: tl.constexpr = _PAGE * WIDTH * keys.dtype.element_ty.primitive_bitwidth // 8
    fetch(starts, tl.where(firsts < end, SIZE, 0))
