"""The logits of the distribution from which a token is drawn, for `logprobs_mode="processed"`."""

import torch
from torch import Tensor

from graphfence.compat.custom_op import custom_op


# This is an op because a compiler's division is approximate, and `--exact` has the same bits in
# every mode.
@custom_op(lambda logits, *_: logits.new_empty(logits.shape))
def processed_logits(
    logits: Tensor, adjusted: Tensor, floor: Tensor | None, temperatures: Tensor
) -> Tensor:
    """Cuts each row of `adjusted` at its `floor`, and divides it by its temperature.

    A row whose temperature is 0 keeps the model's own `logits` instead.
    """
    out = adjusted.contiguous() / temperatures[:, None]
    if floor is not None:
        out.masked_fill_(adjusted < floor[:, None], -torch.inf)
    return torch.where(temperatures[:, None] > 0, out, logits, out=out)
