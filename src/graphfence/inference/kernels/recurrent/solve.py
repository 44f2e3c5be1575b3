"""The first kernel of a delta net's prefill, which does all that does not need the memory.

Within a page, let `G[i]` be the product of the decays up to token `i`, and `S` the memory before
it. The updates `U`, with one row for each token's `strength * (v - k @ memory)`, then satisfy

    (I + A) U = strength * (V - G * K @ S),   A[i, j] = strength[i] * (k[i] @ k[j]) * G[i] / G[j]

for `j < i`. It solves that for all pages at once, as `U = updates - erased @ S`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from graphfence.inference.kernels.batch import PAGE_TOKENS
from graphfence.inference.kernels.dependent_launch import await_inputs, release_next
from graphfence.inference.kernels.recurrent.inputs import (
    COUNTS,
    Layer,
    entries_of,
    head_of,
    parts_of,
    ring_row,
    strength_and_log_decay,
    tap_weights,
    unit_length,
)

_PAGE = tl.constexpr(PAGE_TOKENS)
_LEVELS = tl.constexpr(PAGE_TOKENS.bit_length() - 1)


class Pages(NamedTuple):
    """What passes between the kernels. Each is float32 [tokens, heads, width]."""

    # Of the key size: `erased`, each query times `G[i]`, and each key times `G[last] / G[i]`.
    erased: Tensor
    queries: Tensor
    keys: Tensor
    # Of the value size.
    updates: Tensor
    mixed: Tensor
    # Of a page's length: how much a query takes from each update of its page.
    scores: Tensor
    # Of width 1, and set in a page's first row: `G[last]`.
    decays: Tensor


def solve(layer: Layer, **options: Any) -> Pages:
    """`options` has the counts, the constants and the options of the launch."""
    tokens, heads, (key, value) = options["tokens"], options["heads"], layer.memory.shape[2:]
    widths = key, key, key, value, value, PAGE_TOKENS, 1
    pages = Pages(*(layer.memory.new_empty((tokens, heads, width)) for width in widths))
    _delta_solve[(heads, triton.cdiv(tokens, PAGE_TOKENS))](layer, pages, **options, num_stages=1)
    return pages


@triton.jit(do_not_specialize=COUNTS)
def _delta_solve(
    layer: Layer,
    pages: Pages,
    tokens: int,
    heads: int,
    key_heads: int,
    skipped: int,
    ring: int,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes each page, or part of one, that starts within its own rows of the batch."""
    release_next(PDL)
    await_inputs(PDL)
    counts = tokens, heads, key_heads, skipped, ring
    rows = tl.program_id(1) * _PAGE + tl.arange(0, _PAGE)
    in_chunks = (rows >= tl.load(layer.layout)) & (rows < tokens)
    slots = tl.load(layer.slots + rows, mask=in_chunks, other=0)
    before = tl.load(layer.slots + rows - 1, mask=in_chunks & (rows > 0), other=0)
    positions = tl.load(layer.positions + rows, mask=in_chunks, other=0)
    starts = tl.where((slots > 0) & ((slots != before) | (positions % _PAGE == 0)), rows, tokens)
    row = tl.min(starts)
    while row < tokens:
        _solve_page(layer, pages, counts, row, KEYS, VALUES, PRECISION)
        row = tl.min(tl.where(starts > row, starts, tokens))


@triton.jit
def _solve_page(
    layer: Layer,
    pages: Pages,
    counts: tl.tuple,
    row: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    KEY: tl.constexpr = layer.KEY
    VALUE: tl.constexpr = layer.VALUE
    tokens, heads, _, _, ring = counts
    head, members = tl.program_id(0), tl.arange(0, _PAGE)
    slot, position = tl.load(layer.slots + row), tl.load(layer.positions + row)
    following = tl.load(layer.slots + row + members, mask=row + members < tokens, other=0)
    wanted = (following == slot) & (members + position % _PAGE < _PAGE)
    # The convolution is no longer than a page, so only this many earlier rows of the chunk matter.
    preceding = tl.load(layer.slots + row - 1 - members, mask=members < row, other=0)
    earlier = tl.sum((preceding == slot).to(tl.int32))
    entry, source = entries_of(layer, slot)
    source = head_of(source, head, counts)
    length = tl.load(layer.lengths + source, mask=(earlier == 0) & (position > 0), other=position)

    parts = parts_of(layer, counts, head, row - earlier, tl.arange(0, KEYS), tl.arange(0, VALUES))
    keys, values = tl.arange(0, KEYS)[None, :], tl.arange(0, VALUES)[None, :]
    past, at, held = (position - earlier, source, ring), position + members, wanted[:, None]
    strength, log_decays = strength_and_log_decay(layer, counts, row + members, head, wanted)
    # Rows past the page's end have zeros for keys and do not decay, so they change nothing.
    log_decays = tl.where(wanted, log_decays, 0.0)
    log_kept, log_total = tl.cumsum(log_decays, 0), tl.sum(log_decays)
    later, sooner = members[:, None], members[None, :]
    between = tl.exp(
        tl.where(later >= sooner, log_kept[:, None] - log_kept[None, :], -float("inf"))
    )
    kept, places = tl.exp(log_kept)[:, None], (row + later) * heads + head
    of_keys, has_key = places * KEY + keys, held & (keys < KEY)

    key = unit_length(_convolved(layer, parts[1], past, at[:, None], held))
    query = unit_length(_convolved(layer, parts[0], past, at[:, None], held)) * KEY**-0.5
    scores = tl.dot(query, tl.trans(key), input_precision=PRECISION) * between
    tl.store(pages.scores + places * _PAGE + sooner, scores, mask=held)
    tl.store(pages.queries + of_keys, query * kept, mask=has_key)
    tl.store(pages.keys + of_keys, key * tl.exp(log_total - log_kept)[:, None], mask=has_key)
    tl.store(pages.decays + row * heads + head, tl.exp(log_total))

    overlaps = tl.dot(key, tl.trans(key), input_precision=PRECISION) * between * strength[:, None]
    solver = _inverse(tl.where(later > sooner, overlaps, 0.0), PRECISION) * strength[None, :]
    erased = tl.dot(solver, key * kept, input_precision=PRECISION)
    tl.store(pages.erased + of_keys, erased, mask=has_key)
    value = _convolved(layer, parts[2], past, at[:, None], held)
    updates = tl.dot(solver, value, input_precision=PRECISION)
    updates = tl.where((entry > 0) & (length == position), updates, float("nan"))
    tl.store(pages.updates + places * VALUE + values, updates, mask=held & (values < VALUE))


@triton.jit
def _convolved(
    layer: Layer, part: tl.tuple, past: tl.tuple, positions: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """A page's queries, keys or values after the convolution and SiLU. `past` is `load_part`'s."""
    TAPS: tl.constexpr = layer.TAPS
    first, pooled, ring = past
    places, stride, columns, exists, _ = part
    total, wanted, taps = 0.0, wanted & exists[None, :], ()
    # All loads come first, because spreading a tap's weights over the rows takes a barrier.
    for tap in tl.static_range(TAPS):
        row = positions - (TAPS - 1 - tap) - first
        inputs = tl.load(places[None, :] + row * stride, mask=wanted & (row >= 0), other=0.0)
        taps += ((inputs, tap_weights(layer, part, tap)),)  # type: ignore[assignment]
    for tap in tl.static_range(TAPS):
        total += taps[tap][0] * taps[tap][1][None, :]
    # Only the start of a chunk reads the ring, so the other pages need no registers for that.
    if first > 0 and tl.min(positions) - first < TAPS - 1:
        for old_tap in range(TAPS - 1):
            earlier = positions - (TAPS - 1 - old_tap)
            recorded = ring_row(layer, pooled, ring, tl.maximum(earlier, 0)) + columns[None, :]
            old = tl.load(recorded, mask=wanted & (earlier >= 0) & (earlier < first), other=0.0)
            total += old * tap_weights(layer, part, old_tap)[None, :]
    return total * tl.sigmoid(total)


@triton.jit
def _inverse(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of `I + lower`, for a strictly lower triangle.

    It inverts the blocks on the diagonal, whose size doubles in each round. A series in the powers
    of `lower` would be no shorter, and cancels badly where keys repeat.
    """
    FINE: tl.constexpr = "ieee" if PRECISION == "ieee" else "tf32x3"
    rows, columns = tl.arange(0, _PAGE)[:, None], tl.arange(0, _PAGE)[None, :]
    inverse = (rows == columns).to(tl.float32) - tl.where(rows // 2 == columns // 2, lower, 0.0)
    for level in tl.static_range(1, _LEVELS):
        # The lower left quarter of each new block.
        corners = tl.where((rows ^ columns) >> level == 1, lower, 0.0)
        corners = tl.dot(corners, inverse, input_precision=FINE)
        inverse -= tl.dot(inverse, corners, input_precision=FINE)
    return inverse
