"""How the delta net's kernels find a head's inputs: in the step's projections, or in its ring."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from graphfence.inference.kernels.recurrent.arguments import LENGTH_EPS

_LENGTH_EPS = tl.constexpr(LENGTH_EPS)
# How many rows of the batch are searched at once for the end of a sequence.
_SEARCHED = tl.constexpr(256)


class Layer(NamedTuple):
    """One layer's tensors, as `DeltaNetWeights`, `DeltaNetState` and `Batch` describe them."""

    # float32 [tokens, queries and keys and values and output gates], and [tokens, 2 * heads].
    projected: Tensor
    gates: Tensor
    convolution: Tensor
    log_rates: Tensor
    step_bias: Tensor
    head_norm: Tensor
    memory: Tensor
    lengths: Tensor
    inputs: Tensor
    table: Tensor
    slots: Tensor
    positions: Tensor
    layout: Tensor
    # [tokens, heads * value size]
    out: Tensor
    eps: float
    KEY: tl.constexpr
    VALUE: tl.constexpr
    TAPS: tl.constexpr
    GROUP: tl.constexpr
    # The pairs in a slot's row of the table.
    PAIRS: tl.constexpr


# The kernels also take `counts`: the batch's tokens, the rank's value heads and key heads, the
# heads of its first group that other ranks hold, and the rows of a ring. They are not constants, so
# that the same compiled code runs on any shard and with any draft, which `--exact` relies on.
COUNTS = ["tokens", "heads", "key_heads", "skipped", "ring"]


@triton.jit
def starts_sequence(layer: Layer, row: tl.tensor) -> tl.tensor:
    return tl.load(layer.slots + row - 1, mask=row > 0, other=0) != tl.load(layer.slots + row)


@triton.jit
def count_rows(layer: Layer, row: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """How many rows, from this one on, belong to its sequence."""
    slot, count, searched = tl.load(layer.slots + row), 0, 0
    while count == searched:
        rows = row + searched + tl.arange(0, _SEARCHED)
        same = tl.load(layer.slots + rows, mask=rows < tokens, other=0) == slot
        count += tl.sum(same.to(tl.int32))
        searched += _SEARCHED
    return count


@triton.jit
def entries_of(layer: Layer, slot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A slot's own entry, and the one from which its chunk starts."""
    row = layer.table + slot * 2 * layer.PAIRS
    return tl.load(row), tl.load(row + 1)


@triton.jit
def snapshots_of(layer: Layer, slot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The lengths at which a slot's sequence takes snapshots, and their entries, or zeros."""
    pairs = tl.arange(0, triton.next_power_of_2(layer.PAIRS))
    places = layer.table + (slot * layer.PAIRS + pairs) * 2
    listed = (pairs > 0) & (pairs < layer.PAIRS)
    return tl.load(places, mask=listed, other=0), tl.load(places + 1, mask=listed, other=0)


@triton.jit
def snapshot_at(layer: Layer, slot: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The entry that takes a snapshot when the slot's sequence has this length, or 0."""
    lengths, entries = snapshots_of(layer, slot)
    return tl.max(tl.where(lengths == length, entries, 0))


@triton.jit
def head_of(entry: tl.tensor, head: tl.tensor, counts: tl.tuple) -> tl.tensor:
    """A head's index in the pool. It has 64 bits, as the pool may be larger than 32 can address."""
    return entry.to(tl.int64) * counts[1] + head


@triton.jit
def parts_of(
    layer: Layer,
    counts: tl.tuple,
    head: tl.tensor,
    row: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
) -> tl.tuple:
    """A head's query, key and value, from `row` on, at these columns of each.

    A part is (its places in that row, the rows' stride, its columns in the ring, which columns
    exist, its channels of the convolution).
    """
    _, heads, key_heads, skipped, _ = counts
    KEY: tl.constexpr = layer.KEY
    VALUE: tl.constexpr = layer.VALUE
    stride = 2 * (key_heads * KEY + heads * VALUE)
    projected = layer.projected + row * stride
    query = (head + skipped) // layer.GROUP * KEY + keys
    key, value = query + key_heads * KEY, 2 * key_heads * KEY + head * VALUE + values
    return (
        (projected + query, stride, keys, keys < KEY, query),
        (projected + key, stride, keys + KEY, keys < KEY, key),
        (projected + value, stride, values + 2 * KEY, values < VALUE, value),
    )


@triton.jit
def ring_row(layer: Layer, pooled: tl.tensor, ring: tl.tensor, position: tl.tensor) -> tl.tensor:
    return layer.inputs + (pooled * ring + position % ring) * (3 * layer.KEY + 2 * layer.VALUE + 1)


@triton.jit
def load_part(layer: Layer, part: tl.tuple, past: tl.tuple, position: tl.tensor) -> tl.tensor:
    """A part at any position, and zeros before the sequence's start.

    `past` is (the position of the part's first row, the pooled head whose ring has the earlier
    ones, the ring's rows).
    """
    first, pooled, ring = past
    places, stride, columns, exists, _ = part
    new = tl.load(
        places + (position - first) * stride, mask=exists & (position >= first), other=0.0
    )
    recorded = ring_row(layer, pooled, ring, tl.maximum(position, 0)) + columns
    old = tl.load(recorded, mask=exists & (position >= 0) & (position < first), other=0.0)
    return tl.where(position >= first, new, old)


@triton.jit
def tap_weights(layer: Layer, part: tl.tuple, tap: int) -> tl.tensor:
    """The convolution's weights for a part's channels. The last tap is the newest token's."""
    places = layer.convolution + part[4] * layer.TAPS + tap
    return tl.load(places, mask=part[3], other=0.0).to(tl.float32)


@triton.jit
def unit_length(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + _LENGTH_EPS)


@triton.jit
def strength_and_log_decay(
    layer: Layer, counts: tl.tuple, row: tl.tensor, head: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    logits = layer.gates + row * 2 * counts[1] + head
    strength = tl.load(logits, mask=wanted, other=0.0)
    step = tl.load(logits + counts[1], mask=wanted, other=0.0) + tl.load(layer.step_bias + head)
    rate = tl.exp(tl.load(layer.log_rates + head))
    softplus = tl.where(step > 0, step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
    return tl.sigmoid(strength), -rate * softplus


@triton.jit
def record(
    layer: Layer, parts: tl.tuple, past: tl.tuple, target: tl.tensor, length: tl.tensor
) -> None:
    """Notes the `length` of the pooled head `target`, and the inputs that its next token needs."""
    tl.store(layer.lengths + target, length)
    oldest = tl.maximum(length - layer.TAPS + 1, 0)
    for offset in range(length - oldest):
        position, inputs = oldest + offset, ()
        for index in tl.static_range(3):
            inputs += (load_part(layer, parts[index], past, position),)  # type: ignore[assignment]
        store_inputs(ring_row(layer, target, past[2], position), parts, inputs)


@triton.jit
def store_inputs(recent: tl.tensor, parts: tl.tuple, inputs: tl.tuple) -> None:
    """Writes a token's query, key and value into a row of a ring."""
    for index in tl.static_range(3):
        tl.store(recent + parts[index][2], inputs[index], mask=parts[index][3])


@triton.jit
def output_gate(
    layer: Layer,
    counts: tl.tuple,
    row: tl.tensor,
    head: tl.tensor,
    values: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    """The factors on a head's normalized output: its gate, times the weight of its norm."""
    _, heads, key_heads, _, _ = counts
    VALUE: tl.constexpr = layer.VALUE
    channels = 2 * key_heads * layer.KEY + heads * VALUE
    gates = layer.projected + row * (channels + heads * VALUE) + channels + head * VALUE
    gate = tl.load(gates + values, mask=inside, other=0.0)
    weight = tl.load(layer.head_norm + values, mask=values < VALUE, other=0.0).to(tl.float32)
    return weight * (gate * tl.sigmoid(gate))


@triton.jit
def store_output(
    layer: Layer,
    counts: tl.tuple,
    row: tl.tensor,
    head: tl.tensor,
    values: tl.tensor,
    mixed: tl.tensor,
    gate: tl.tensor,
    inside: tl.tensor,
) -> None:
    """Normalizes a head's output, which is 0 past its last column, and applies `output_gate`."""
    VALUE: tl.constexpr = layer.VALUE
    normed = mixed * tl.rsqrt(tl.sum(mixed * mixed, -1, keep_dims=True) / VALUE + layer.eps)
    tl.store(layer.out + (row * counts[1] + head) * VALUE + values, normed * gate, mask=inside)
