"""The delta net for chunks of prompts, a page of tokens at a time, on the tensor cores.

Within a page, let `G[i]` be the product of the decays up to token `i`, and `S` the memory before
it. The updates `U`, with one row for each token's `strength * (v - k @ memory)`, then satisfy

    (I + A) U = strength * (V - G * K @ S),   A[i, j] = strength[i] * (k[i] @ k[j]) * G[i] / G[j]

for `j < i`. The first kernel solves that for all pages at once, as `U = updates - erased @ S`. Only
the second goes from page to page, with four small products for each. The third normalizes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.inference.kernels.batch import PAGE_TOKENS
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.recurrent.inputs import (
    COUNTS,
    Layer,
    count_rows,
    entries_of,
    head_of,
    load_part,
    log_decay,
    output_gate,
    parts_of,
    record,
    ring_row,
    snapshot_at,
    snapshots_of,
    starts_sequence,
    store_output,
    tap_weights,
    unit_length,
)

_PAGE = tl.constexpr(PAGE_TOKENS)
_LEVELS = tl.constexpr(PAGE_TOKENS.bit_length() - 1)
_SOLVE_TILE = {"num_warps": 4}
# One program carries `COLUMNS` of a head's memory through a chunk.
_CARRY_TILE = {"COLUMNS": 32, "STAGES": 3, "num_warps": 4}
# How many chunks are carried side by side. With more in a step, programs take several in turn.
_SIDE_BY_SIDE = 16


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


def prefill(layer: Layer, counts: dict[str, int]) -> None:
    tokens, heads, (key, value) = counts["tokens"], counts["heads"], layer.memory.shape[2:]
    widths = key, key, key, value, value, PAGE_TOKENS, 1
    pages = Pages(*(layer.memory.new_empty((tokens, heads, width)) for width in widths))
    keys, values = (max(16, triton.next_power_of_2(size)) for size in (key, value))
    page_grid = heads, triton.cdiv(tokens, PAGE_TOKENS)
    carried = _CARRY_TILE | {"COLUMNS": min(values, _CARRY_TILE["COLUMNS"])}
    common = {**counts, "VALUES": values, **launch_options(layer.out.device)}
    # A product in TF32 keeps more bits than bfloat16 has, but no more than float16. ROCm has none.
    precision = "tf32x3" if layer.out.dtype == torch.float16 else "tf32"
    products = {"KEYS": keys, "PRECISION": "ieee" if torch.version.hip else precision}
    _delta_solve[page_grid](layer, pages, **common, **products, **_SOLVE_TILE, num_stages=1)
    _delta_carry[(heads, triton.cdiv(value, carried["COLUMNS"]), _SIDE_BY_SIDE)](
        layer, pages, **common, **products, **carried, num_stages=1
    )
    _delta_normalize[page_grid](layer, pages.mixed, **common)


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
    strength = tl.sigmoid(load_part(layer, parts[3], past, at, wanted))
    log_decays = log_decay(layer, head, load_part(layer, parts[4], past, at, wanted))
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
    FINE: tl.constexpr = "tf32x3" if PRECISION == "tf32" else PRECISION
    rows, columns = tl.arange(0, _PAGE)[:, None], tl.arange(0, _PAGE)[None, :]
    inverse = (rows == columns).to(tl.float32) - tl.where(rows // 2 == columns // 2, lower, 0.0)
    for level in tl.static_range(1, _LEVELS):
        # The lower left quarter of each new block.
        corners = tl.where((rows ^ columns) >> level == 1, lower, 0.0)
        corners = tl.dot(corners, inverse, input_precision=FINE)
        inverse -= tl.dot(inverse, corners, input_precision=FINE)
    return inverse


@triton.jit(do_not_specialize=COUNTS)
def _delta_carry(
    layer: Layer,
    pages: Pages,
    tokens: int,
    heads: int,
    key_heads: int,
    skipped: int,
    ring: int,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    await_inputs(PDL)
    counts = tokens, heads, key_heads, skipped, ring
    # Each chunk starts at the first row of one of attention's query blocks.
    for block in range(tl.program_id(2), tl.load(layer.layout + 1), tl.num_programs(2)):
        row = tl.load(layer.layout + 2 + 2 * block)
        if starts_sequence(layer, row):
            _carry_chunk(layer, pages, counts, row, KEYS, VALUES, COLUMNS, STAGES, PRECISION)


@triton.jit
def _carry_chunk(
    layer: Layer,
    pages: Pages,
    counts: tl.tuple,
    row: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    KEY: tl.constexpr = layer.KEY
    VALUE: tl.constexpr = layer.VALUE
    tokens, heads, _, _, ring = counts
    head = tl.program_id(0)
    slot, first = tl.load(layer.slots + row), tl.load(layer.positions + row)
    stop = first + count_rows(layer, row, tokens)
    entry, source = entries_of(layer, slot)
    own, source = head_of(entry, head, counts), head_of(source, head, counts)
    keys, values = tl.arange(0, KEYS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cells = layer.memory + keys[:, None] * VALUE + values
    inside = (keys < KEY)[:, None] & (values < VALUE)
    memory = tl.load(cells + source * (KEY * VALUE), mask=inside & (first > 0), other=0.0)
    # The program with a head's first columns also keeps its length and its ring.
    records = tl.program_id(1) == 0
    parts = parts_of(layer, counts, head, row, keys, tl.arange(0, VALUES))
    past = first, source, ring

    lengths, _ = snapshots_of(layer, slot)
    # The loop over the pages stops at each snapshot. With a branch in it, it could not load ahead.
    begin = first
    while begin < stop:
        end = tl.min(tl.where((lengths > begin) & (lengths < stop), lengths, stop))
        for page in tl.range(begin - begin % _PAGE, end, _PAGE, num_stages=STAGES):
            start = tl.maximum(page, begin)
            place, count = (
                (row + start - first) * heads + head,
                tl.minimum(page + _PAGE, end) - start,
            )
            memory = _carry_page(layer, pages, memory, place, count, heads, values, PRECISION)
        snapshot, begin = snapshot_at(layer, slot, end), end
        if snapshot > 0:
            target = head_of(snapshot, head, counts)
            tl.store(cells + target * (KEY * VALUE), memory, mask=inside)
            if records:
                record(layer, parts, past, target, end)
    # Every thread has read the state before any overwrites it.
    tl.debug_barrier()
    tl.store(cells + own * (KEY * VALUE), memory, mask=inside)
    if records:
        record(layer, parts, past, own, stop)


@triton.jit
def _carry_page(
    layer: Layer,
    pages: Pages,
    memory: tl.tensor,
    place: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    values: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Writes the outputs of the `count` tokens from `place` on, and returns the new memory."""
    KEY: tl.constexpr = layer.KEY
    VALUE: tl.constexpr = layer.VALUE
    members, keys = tl.arange(0, _PAGE), tl.arange(0, memory.shape[0])[None, :]
    places, held = place + members[:, None] * heads, (members < count)[:, None]
    of_keys, has_key = places * KEY + keys, held & (keys < KEY)
    of_values, has_value = places * VALUE + values, held & (values < VALUE)
    erased = tl.load(pages.erased + of_keys, mask=has_key, other=0.0)
    queries = tl.load(pages.queries + of_keys, mask=has_key, other=0.0)
    page_keys = tl.load(pages.keys + of_keys, mask=has_key, other=0.0)
    scores = tl.load(pages.scores + places * _PAGE + members[None, :], mask=held, other=0.0)
    updates = tl.load(pages.updates + of_values, mask=has_value, other=0.0)
    decay = tl.load(pages.decays + place)

    updates -= tl.dot(erased, memory, input_precision=PRECISION)
    mixed = tl.dot(queries, memory, input_precision=PRECISION)
    mixed = tl.dot(scores, updates, mixed, input_precision=PRECISION)
    tl.store(pages.mixed + of_values, mixed, mask=has_value)
    return tl.dot(tl.trans(page_keys), updates, memory * decay, input_precision=PRECISION)


@triton.jit(do_not_specialize=COUNTS)
def _delta_normalize(
    layer: Layer,
    mixed: tl.tensor,
    tokens: int,
    heads: int,
    key_heads: int,
    skipped: int,
    ring: int,
    VALUES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    await_inputs(PDL)
    head, values = tl.program_id(0), tl.arange(0, VALUES)[None, :]
    rows = tl.program_id(1) * _PAGE + tl.arange(0, _PAGE)[:, None]
    in_chunks = (rows >= tl.load(layer.layout)) & (rows < tokens)
    inside = (tl.load(layer.slots + rows, mask=in_chunks, other=0) > 0) & (values < layer.VALUE)
    own = tl.load(mixed + (rows * heads + head) * layer.VALUE + values, mask=inside, other=0.0)
    counts = tokens, heads, key_heads, skipped, ring
    gate = output_gate(layer, counts, rows, head, values, inside)
    store_output(layer, counts, rows, head, values, own, gate, inside)
