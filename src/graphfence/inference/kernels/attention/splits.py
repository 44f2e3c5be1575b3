"""Joins the splits of one token's attention.

Each program stores its part, and the last to do so joins them all in order. So no second kernel is
needed, and the result does not depend on which program is last.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_LOG2_E = tl.constexpr(math.log2(math.e))


def new_parts(queries: Tensor, splits: int) -> tuple[Tensor, Tensor]:
    """For each split and head, its own softmax's result, and the logarithm of its weight."""
    _, heads, width = queries.shape
    parts = queries.new_empty((splits, heads, width), dtype=torch.float32)
    return parts, parts.new_empty((splits, heads))


@triton.jit
def heads_from(
    first: tl.tensor, COUNT: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A program's query heads, and which of them this rank holds."""
    members = tl.arange(0, COUNT)
    head = first + members
    return head, (members < GROUP) & (head >= 0) & (head < HEADS)


@triton.jit
def load_sinks(
    sinks: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, counted: tl.tensor
) -> tl.tensor:
    """Scores that take a share of the softmax and add no value. One split must count them."""
    sink = tl.load(sinks + tl.minimum(tl.maximum(head, 0), HEADS - 1)).to(tl.float32)
    return tl.where(counted, sink * _LOG2_E, -float("inf"))


@triton.jit
def normalized(mixed: tl.tensor, total: tl.tensor, value_scale: float) -> tl.tensor:
    """The weighted values over the sum of their weights, which is 0 for padding."""
    result = mixed / tl.where(total == 0, 1.0, total)
    if value_scale is not None:
        result *= value_scale
    return result


@triton.jit
def join_if_last(
    counter: tl.tensor,
    parts: tl.tensor,
    log_weights: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    head: tl.tensor,
    held: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Leaves `counter` at 0 again."""
    # One thread counts for the program, so all must have stored.
    tl.debug_barrier()
    if tl.atomic_add(counter, 1, sem="acq_rel") == splits - 1:
        tl.store(counter, 0)
        peak = tl.full([head.shape[0], 1], -1e30, tl.float32)
        total = tl.zeros([head.shape[0], 1], tl.float32)
        mixed = tl.zeros([head.shape[0], BLOCK], tl.float32)
        columns = tl.arange(0, BLOCK)[None, :]
        for start in tl.range(0, splits, AT_ONCE, num_stages=1):
            split = start + tl.arange(0, AT_ONCE)[:, None, None]
            rows = split * HEADS + head[None, :, None]
            inside = (split < splits) & held[None, :, None]
            # Other programs wrote these, so the loads pass by this multiprocessor's own cache.
            logs = tl.load(log_weights + rows, mask=inside, other=-1e30, cache_modifier=".cg")
            found = tl.load(
                parts + rows * WIDTH + columns[None, :, :],
                mask=inside & (columns[None, :, :] < WIDTH),
                other=0.0,
                cache_modifier=".cg",
            )
            new_peak = tl.maximum(peak, tl.max(logs, 0))
            weights, decay = tl.exp2(logs - new_peak[None, :, :]), tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weights, 0)
            mixed = mixed * decay + tl.sum(found * weights, 0)
            peak = new_peak
        wanted = held[:, None] & (columns < WIDTH)
        tl.store(out + head[:, None] * WIDTH + columns, mixed / total, mask=wanted)
