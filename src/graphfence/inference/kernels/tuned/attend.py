"""Attention over the live part of the cache."""

import math

from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.tuned.attend_decode import attend_decode
from graphfence.inference.kernels.tuned.attend_prefill import attend_prefill


def _output(query: Tensor, *_: object) -> Tensor:
    batch, tokens, heads, width = query.shape
    return query.new_empty((batch, tokens, heads * width))


@custom_op(_output)
def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
    group: int,
    skipped: int,
) -> Tensor:
    out = _output(query)
    launch = attend_decode if query.shape[1] == 1 else attend_prefill
    # The kernels take powers of 2, which the hardware computes directly.
    scale *= math.log2(math.e)
    launch(query.contiguous(), keys, values, positions, out, scale, window, group, skipped)
    return out
