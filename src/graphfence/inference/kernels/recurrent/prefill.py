"""The delta net for chunks of prompts, a page of tokens at a time, on the tensor cores.

The first kernel, in `solve.py`, prepares all pages at once. Only the second goes from page to page,
with four small products for each. The third normalizes.
"""

import torch
import triton
import triton.language as tl

from graphfence.inference.kernels.batch import PAGE_TOKENS
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.recurrent.inputs import (
    COUNTS,
    Layer,
    count_rows,
    entries_of,
    head_of,
    output_gate,
    parts_of,
    record,
    snapshot_at,
    snapshots_of,
    starts_sequence,
    store_output,
)
from graphfence.inference.kernels.recurrent.solve import Pages, solve

_PAGE = tl.constexpr(PAGE_TOKENS)
# The columns of a head's memory that one program carries through a chunk.
_CARRIED_COLUMNS = 16
# How many chunks are carried side by side. With more in a step, programs take several in turn.
_SIDE_BY_SIDE = 16


def prefill(layer: Layer, counts: dict[str, int]) -> None:
    tokens, heads, (key, value) = counts["tokens"], counts["heads"], layer.memory.shape[2:]
    keys, values = (max(16, triton.next_power_of_2(size)) for size in (key, value))
    common = {**counts, "VALUES": values, **launch_options(layer.out.device)}
    # A product in TF32 keeps more bits than bfloat16 has, but no more than float16. That gets three
    # products in bfloat16, and the registers of more warps for them.
    precision, warps = ("bf16x3", 8) if layer.out.dtype == torch.float16 else ("tf32", 4)
    if torch.version.hip or triton.knobs.runtime.interpret:
        # Neither has both kinds.
        precision = "ieee"
    products = {"KEYS": keys, "PRECISION": precision}
    pages = solve(layer, **common, **products)
    _delta_carry[(heads, triton.cdiv(value, _CARRIED_COLUMNS), _SIDE_BY_SIDE)](
        layer, pages, **common, **products, COLUMNS=_CARRIED_COLUMNS, num_warps=warps, num_stages=1
    )
    _delta_normalize[(heads, triton.cdiv(tokens, PAGE_TOKENS))](layer, pages.mixed, **common)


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
            _carry_chunk(layer, pages, counts, row, KEYS, VALUES, COLUMNS, PRECISION)


@triton.jit
def _carry_chunk(
    layer: Layer,
    pages: Pages,
    counts: tl.tuple,
    row: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    COLUMNS: tl.constexpr,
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
    keys, values = tl.arange(0, KEYS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    cells = layer.memory + keys[None, :] * VALUE + values
    inside = (keys < KEY)[None, :] & (values < VALUE)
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
        for page in tl.range(begin - begin % _PAGE, end, _PAGE, num_stages=3):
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
    """Writes the outputs of the `count` tokens from `place` on, and returns the new memory.

    The memory is held transposed, as [values, keys], so that it is the left side of its products.
    """
    KEY: tl.constexpr = layer.KEY
    VALUE: tl.constexpr = layer.VALUE
    members, keys = tl.arange(0, _PAGE), tl.arange(0, memory.shape[1])[None, :]
    places, held = place + members[:, None] * heads, (members < count)[:, None]
    of_keys, has_key = places * KEY + keys, held & (keys < KEY)
    of_values = (place + members[None, :] * heads) * VALUE + values
    has_value = (members < count)[None, :] & (values < VALUE)
    erased = tl.load(pages.erased + of_keys, mask=has_key, other=0.0)
    queries = tl.load(pages.queries + of_keys, mask=has_key, other=0.0)
    page_keys = tl.load(pages.keys + of_keys, mask=has_key, other=0.0)
    scores = tl.load(pages.scores + places * _PAGE + members[None, :], mask=held, other=0.0)
    updates = tl.load(pages.updates + of_values, mask=has_value, other=0.0)
    decay = tl.load(pages.decays + place)

    updates -= tl.dot(memory, tl.trans(erased), input_precision=PRECISION)
    mixed = tl.dot(memory, tl.trans(queries), input_precision=PRECISION)
    mixed = tl.dot(updates, tl.trans(scores), mixed, input_precision=PRECISION)
    tl.store(pages.mixed + of_values, mixed, mask=has_value)
    return tl.dot(updates, page_keys, memory * decay, input_precision=PRECISION)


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
