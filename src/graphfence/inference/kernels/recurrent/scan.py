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
    output_gate,
    parts_of,
    record,
    ring_row,
    snapshot_at,
    starts_sequence,
    store_inputs,
    store_output,
    strength_and_log_decay,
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
    parts, past = parts_of(layer, counts, head, row, keys, values), (first, source, ring)
    filters, windows = _convolutions(layer, parts, past)
    count = count_rows(layer, row, counts[0])
    most_replayed = tl.where(is_chunk, 0, ring - layer.TAPS + 1)
    fits = (entry > 0) & (start <= first) & (first - start <= most_replayed)
    for offset in range(tl.where(fits, first - start, 0)):
        places = _change_places(layer, ring_row(layer, own, ring, start + offset), keys, values)
        old_key = tl.load(places[0], mask=keys < KEY, other=0.0)
        old_update = tl.load(places[1], mask=values < VALUE, other=0.0)
        memory = _updated(memory, old_key, old_update, decay=tl.load(places[2]))
    memory = tl.where(fits, memory, float("nan"))
    # Every thread has read the state before any overwrites it.
    tl.debug_barrier()
    if ~is_chunk:
        tl.store(_memory_of(layer, own) + cells, memory, mask=inside)
        tl.store(layer.lengths + own, first)
    await_inputs(PDL)

    for offset in range(count):
        # All loads come before the first sum, whose barrier would hold back any later one.
        position = first + offset
        inputs = (
            _load_new(parts[0], offset),
            _load_new(parts[1], offset),
            _load_new(parts[2], offset),
        )
        gate = output_gate(layer, counts, row + offset, head, values, values < VALUE)
        strength, log_decay = strength_and_log_decay(layer, counts, row + offset, head, fits)
        query, query_window = _convolve(filters[0], windows[0], inputs[0])
        key, key_window = _convolve(filters[1], windows[1], inputs[1])
        value, value_window = _convolve(filters[2], windows[2], inputs[2])
        windows = query_window, key_window, value_window

        query, key, decay = unit_length(query) * KEY**-0.5, unit_length(key), tl.exp(log_decay)
        update = strength * (value - decay * tl.sum(memory * key[:, None], 0))
        memory = _updated(memory, key, update, decay)
        mixed = tl.sum(memory * query[:, None], 0)
        store_output(layer, counts, row + offset, head, values, mixed, gate, values < VALUE)
        if ~is_chunk:
            recent = ring_row(layer, own, ring, position)
            store_inputs(recent, parts, inputs)
            key_place, update_place, decay_place = _change_places(layer, recent, keys, values)
            tl.store(key_place, key, mask=keys < KEY)
            tl.store(update_place, update, mask=values < VALUE)
            tl.store(decay_place, decay)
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
        record(layer, parts, past, own, first + count)


@triton.jit
def _load_new(part: tl.tuple, offset: int) -> tl.tensor:
    places, stride, _, exists, _ = part
    return tl.load(places + offset * stride, mask=exists, other=0.0)


@triton.jit
def _convolutions(layer: Layer, parts: tl.tuple, past: tl.tuple) -> tuple[tl.tuple, tl.tuple]:
    """For each part: the weights of its taps, and its inputs before the first new token."""
    TAPS: tl.constexpr = layer.TAPS
    filters, windows = (), ()
    for index in tl.static_range(3):
        weights, window = (), ()
        for tap in tl.static_range(TAPS):
            weights += (tap_weights(layer, parts[index], tap),)  # type: ignore[assignment]
        for tap in tl.static_range(TAPS - 1):
            window += (load_part(layer, parts[index], past, past[0] - (TAPS - 1 - tap)),)  # type: ignore[assignment]
        filters, windows = filters + (weights,), windows + (window,)  # type: ignore[assignment]  # noqa: RUF005
    return filters, windows


@triton.jit
def _convolve(weights: tl.tuple, window: tl.tuple, new: tl.tensor) -> tuple[tl.tensor, tl.tuple]:
    """A part after the convolution and SiLU, and the window of inputs for the next token."""
    window += (new,)
    total = window[0] * weights[0]
    for tap in tl.static_range(1, len(weights)):
        total = tl.fma(window[tap], weights[tap], total)
    return total * tl.sigmoid(total), window[1:]


@triton.jit
def _updated(memory: tl.tensor, key: tl.tensor, update: tl.tensor, decay: tl.tensor) -> tl.tensor:
    return tl.fma(key[:, None], update[None, :], memory * decay)


@triton.jit
def _change_places(layer: Layer, recent: tl.tensor, keys: tl.tensor, values: tl.tensor) -> tl.tuple:
    """Where a row of a ring has a decode's key, update and decay."""
    key = recent + (2 * layer.KEY + layer.VALUE)
    return key + keys, key + layer.KEY + values, key + layer.KEY + layer.VALUE


@triton.jit
def _memory_of(layer: Layer, pooled: tl.tensor) -> tl.tensor:
    return layer.memory + pooled * (layer.KEY * layer.VALUE)
