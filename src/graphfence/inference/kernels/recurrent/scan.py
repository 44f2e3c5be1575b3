"""The delta net one token at a time, in one kernel from the convolution to the gated norm.

A program holds one head's memory in registers. This kernel runs all decodes. Under `--exact` and in
float32 it runs the chunks of prompts too, so that a prefill executes the code that a decode does.
It has four warps: with more threads than a key has elements, Triton repeats each load in them all.
"""

import triton
import triton.language as tl

from graphfence.inference.kernels.batch import PAGE_TOKENS, SMALL_BATCH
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
    record_token,
    snapshot_at,
    starts_sequence,
    store_output,
    tap_weights,
    unit_length,
)

_PAGE_TOKENS = tl.constexpr(PAGE_TOKENS)


def scan(layer: Layer, counts: dict[str, int], with_chunks: bool) -> None:
    keys, values = (triton.next_power_of_2(size) for size in layer.memory.shape[2:])
    # In a larger batch a program takes several sequences in turn, so that few programs are idle in
    # a step that is mostly prompts.
    _delta_scan[(counts["heads"], min(counts["tokens"], SMALL_BATCH))](
        layer,
        **counts,
        with_chunks=int(with_chunks),
        KEYS=keys,
        VALUES=values,
        num_warps=4,
        num_stages=1,
        **launch_options(layer.out.device, fused=False),
    )


@triton.jit(do_not_specialize=[*COUNTS, "with_chunks"])
def _delta_scan(
    layer: Layer,
    tokens: int,
    heads: int,
    key_heads: int,
    skipped: int,
    ring: int,
    with_chunks: int,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    counts = tokens, heads, key_heads, skipped, ring
    decodes, blocks = tl.load(layer.layout), tl.load(layer.layout + 1) * with_chunks
    # A sequence starts at a decode's row, or at the first row of one of attention's query blocks.
    for work in range(tl.program_id(1), decodes + blocks, tl.num_programs(1)):
        is_chunk = work >= decodes
        row = tl.load(layer.layout + 2 + 2 * (work - decodes), mask=is_chunk, other=work)
        if starts_sequence(layer, row):
            _scan_sequence(layer, counts, row, is_chunk, KEYS, VALUES, PDL)
    await_inputs(PDL)


@triton.jit
def _scan_sequence(
    layer: Layer,
    counts: tl.tuple,
    row: tl.tensor,
    is_chunk: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    KEY: tl.constexpr = layer.KEY
    VALUE: tl.constexpr = layer.VALUE
    head, ring = tl.program_id(0), counts[4]
    slot, first = tl.load(layer.slots + row), tl.load(layer.positions + row)
    entry, chunk_source = entries_of(layer, slot)
    own = head_of(entry, head, counts)
    source = head_of(tl.where(is_chunk, chunk_source, entry), head, counts)
    start = tl.load(layer.lengths + source, mask=first > 0, other=0)
    keys, values = tl.arange(0, KEYS), tl.arange(0, VALUES)
    cells = keys[:, None] * VALUE + values[None, :]
    inside = (keys < KEY)[:, None] & (values < VALUE)[None, :]
    memory = tl.load(_memory_of(layer, source) + cells, mask=inside & (first > 0), other=0.0)
    stop = first + count_rows(layer, row, counts[0])
    most_replayed = tl.where(is_chunk, 0, ring - layer.TAPS + 1)
    fits = (entry > 0) & (start <= first) & (first - start <= most_replayed)
    memory = tl.where(fits, memory, float("nan"))

    parts, past = parts_of(layer, counts, head, row, keys, values), (first, source, ring)
    # The replayed tokens need nothing from this step, so they overlap with the kernels before it.
    for offset in range(tl.where(fits, start - first, 0), stop - first):
        position, output_row = first + offset, row + offset
        is_new = position >= first
        if position == first:
            # Every thread has read the state before any overwrites it.
            tl.debug_barrier()
            if ~is_chunk:
                tl.store(_memory_of(layer, own) + cells, memory, mask=inside)
                tl.store(layer.lengths + own, first)
            await_inputs(PDL)
        # All loads come before the first sum, whose barrier would hold back any later one.
        query = _convolved(layer, parts[0], past, position, fits)
        key = _convolved(layer, parts[1], past, position, fits)
        value = _convolved(layer, parts[2], past, position, fits)
        strength = tl.sigmoid(load_part(layer, parts[3], past, position, fits))
        decay = tl.exp(log_decay(layer, head, load_part(layer, parts[4], past, position, fits)))
        gate = output_gate(layer, counts, output_row, head, values, is_new & (values < VALUE))
        if is_new & ~is_chunk:
            record_token(layer, parts, past, own, position)

        query, key = unit_length(query) * KEY**-0.5, unit_length(key)
        memory *= decay
        update = strength * (value - tl.sum(memory * key[:, None], 0))
        memory = tl.fma(key[:, None], update[None, :], memory)
        if is_new:
            mixed = tl.sum(memory * query[:, None], 0)
            store_output(layer, counts, output_row, head, values, mixed, gate, values < VALUE)
            if (position + 1) % _PAGE_TOKENS == 0:
                snapshot = snapshot_at(layer, slot, position + 1)
                if snapshot > 0:
                    target = head_of(snapshot, head, counts)
                    tl.store(_memory_of(layer, target) + cells, memory, mask=inside)
                    record(layer, parts, past, target, position + 1)
    if is_chunk:
        tl.store(_memory_of(layer, own) + cells, memory, mask=inside)
        # The new inputs take the place of old ones, which every thread must have read.
        tl.debug_barrier()
        record(layer, parts, past, own, stop)


@triton.jit
def _convolved(
    layer: Layer, part: tl.tuple, past: tl.tuple, position: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """A query, key or value after the convolution and SiLU."""
    TAPS: tl.constexpr = layer.TAPS
    total = 0.0
    for tap in tl.static_range(TAPS):
        inputs = load_part(layer, part, past, position - (TAPS - 1 - tap), wanted)
        total = tl.fma(inputs, tap_weights(layer, part, tap), total)
    return total * tl.sigmoid(total)


@triton.jit
def _memory_of(layer: Layer, pooled: tl.tensor) -> tl.tensor:
    return layer.memory + pooled * (layer.KEY * layer.VALUE)
