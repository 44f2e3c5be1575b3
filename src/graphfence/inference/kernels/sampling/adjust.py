"""Penalties, bias, a grammar's mask and the ban on early ends. A row with none is only copied."""

import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.dependent_launch import FUSED
from graphfence.inference.kernels.sampling.settings import (
    ADJUSTS,
    ENDS_FROM,
    FREQUENCY,
    PRESENCE,
    REPETITION,
    setting,
)

_BLOCK = 1024


def _output(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape)


@custom_op(_output)
def adjust(
    logits: Tensor,
    first: int,
    slots: Tensor,
    settings: Tensor,
    counts: Tensor,
    bias: Tensor,
    allowed: Tensor,
    ends: Tensor,
    last_positions: Tensor,
) -> Tensor:
    out, (rows, vocabulary) = _output(logits), logits.shape
    _adjust[(triton.cdiv(vocabulary, _BLOCK), rows)](
        *(logits.contiguous(), slots, settings, counts, bias, allowed, ends, last_positions, out),
        *(first, vocabulary, allowed.shape[1], _BLOCK),
        **FUSED,
    )
    return out


@triton.jit(do_not_specialize=["first"])
def _adjust(
    logits: tl.tensor,
    slots: tl.tensor,
    settings: tl.tensor,
    counts: tl.tensor,
    bias: tl.tensor,
    allowed: tl.tensor,
    ends: tl.tensor,
    last_positions: tl.tensor,
    out: tl.tensor,
    first: int,
    vocabulary: int,
    words: int,
    BLOCK: tl.constexpr,
) -> None:
    row, index = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot, inside = tl.load(slots + row), index < vocabulary
    logit = tl.load(logits + row * vocabulary + index, mask=inside)
    if setting(settings, slot, ADJUSTS) > 0:
        used = tl.load(counts + slot * vocabulary + index, mask=inside)
        repetition = tl.where(used > 0, setting(settings, slot, REPETITION), 1.0)
        logit = tl.where(logit < 0, logit * repetition, logit / repetition)
        logit -= tl.where(used > 1, setting(settings, slot, PRESENCE), 0.0)
        logit -= (used >> 1) * setting(settings, slot, FREQUENCY)
        logit += tl.load(bias + slot * vocabulary + index, mask=inside)
        token = first + index
        word = tl.load(allowed + slot * words + (token >> 5), mask=inside)
        is_early = tl.load(last_positions + slot) < setting(settings, slot, ENDS_FROM)
        word &= ~tl.load(ends + slot * words + (token >> 5), mask=inside & is_early, other=0)
        logit = tl.where((word >> (token & 31)) & 1 > 0, logit, -float("inf"))
    tl.store(out + row * vocabulary + index, logit, mask=inside)
