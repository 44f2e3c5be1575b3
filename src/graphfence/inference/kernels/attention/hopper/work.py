"""What the warp groups of a program share: the step's tensors, and the list of their work."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from graphfence.inference.kernels.batch import QUERY_BLOCK_TOKENS

# Two warp groups compute, and each takes one half of a block of queries.
QUERIES = gl.constexpr(QUERY_BLOCK_TOKENS // 2)


class Step(NamedTuple):
    """`AttentionArguments` and `Batch` explain the fields. A launch gives it PyTorch's tensors."""

    queries: gl.tensor
    # The keys and the values. Gluon's tuples have a `values` of their own.
    cache: tuple[gl.tensor, gl.tensor]
    sinks: gl.tensor | None
    slots: gl.tensor
    positions: gl.tensor
    layout: gl.tensor
    page_table: gl.tensor
    out: gl.tensor
    scale: float
    value_scale: float
    WINDOW: gl.constexpr
    HEADS: gl.constexpr
    KV_HEADS: gl.constexpr
    GROUP: gl.constexpr
    WIDTH: gl.constexpr


@gluon.jit
def count_work(step: Step) -> gl.tensor:
    """A piece of work is one head of one block of queries."""
    return gl.load(step.layout + 1) * step.HEADS


@gluon.jit
def find_work(step: Step, work: gl.tensor) -> gl.tuple:
    """Its head, first token, number of tokens and first position, and the oldest that it sees."""
    # A prompt's last blocks take longest, so they come first.
    block = step.layout + 2 * (gl.load(step.layout + 1) - work // step.HEADS)
    first, count = gl.load(block), gl.load(block + 1)
    position = gl.load(step.positions + first)
    oldest = gl.maximum(position - step.WINDOW + 1, 0) if step.WINDOW else gl.to_tensor(0)
    return work % step.HEADS, first, count, position, oldest


@gluon.constexpr_function
def row_layout(rows: int, width: int) -> gl.BlockedLayout:
    """Each thread of a warp group has 8 neighbouring columns of so many successive `rows`."""
    lanes = width // 8
    return gl.BlockedLayout([rows, 8], [32 // lanes, lanes], warps_per_cta=[4, 1], order=[1, 0])
