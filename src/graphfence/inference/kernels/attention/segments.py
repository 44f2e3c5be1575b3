"""The fixed grid on which `--exact` computes attention, in prefill and in decode alike.

A context is cut into tiles of `tile_tokens`, and the tiles are grouped into segments. A segment has
an online softmax of its own, and the segments are folded from first to last. So it makes no
difference which program computes a segment. The first 32 segments are one tile each, which spreads
a short context over the card. After that there are 16 for each doubling, which keeps the fold
short. All sums are products on tensor cores, whose order does not depend on the number of queries.

A softmax's state is its largest score, the sum of its weights and its weighted values.
"""

import triton
import triton.language as tl


def tile_tokens(width: int) -> int:
    """The keys and values of a tile must fit into the shared memory of the smallest card."""
    return 64 if width <= 256 else 32


@triton.jit
def _length_bits(tile: tl.tensor) -> tl.tensor:
    """The base-2 logarithm of the number of tiles in this tile's segment."""
    exponent = (tl.cast(tile, tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    return tl.maximum(exponent - 4, 0)


@triton.jit
def segment_of(tile: tl.tensor) -> tl.tensor:
    bits = _length_bits(tile)
    return 16 * bits + (tile >> bits)


@triton.jit
def segment_start(tile: tl.tensor) -> tl.tensor:
    """The first tile of this tile's segment."""
    bits = _length_bits(tile)
    return tile >> bits << bits


@triton.jit
def empty_state(QUERIES: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """The largest score starts finite, because a window can hide a whole tile from a token."""
    peak = tl.full([QUERIES, 1], -1e30, tl.float32)
    return peak, tl.zeros([QUERIES, 1], tl.float32), tl.zeros([QUERIES, BLOCK], tl.float32)


@triton.jit
def absorb_exactly(state: tl.tuple, scores: tl.tensor, value: tl.tensor) -> tl.tuple:
    """Adds one tile of [queries, tokens] scores. A query that sees none of it keeps its state."""
    peak = tl.maximum(state[0], tl.max(scores, 1, keep_dims=True))
    weights, decay = tl.exp2(scores - peak).to(value.dtype), tl.exp2(state[0] - peak)
    totals = tl.dot(weights, tl.full([value.shape[0], 16], 1.0, value.dtype))
    total = tl.fma(state[1], decay, tl.max(totals, 1, keep_dims=True))
    return peak, total, tl.dot(weights, value, state[2] * decay)


@triton.jit
def fold(earlier: tl.tuple, later: tl.tuple) -> tl.tuple:
    peak = tl.maximum(earlier[0], later[0])
    old, new = tl.exp2(earlier[0] - peak), tl.exp2(later[0] - peak)
    total = tl.fma(earlier[1], old, later[1] * new)
    return peak, total, tl.fma(earlier[2], old, later[2] * new)
