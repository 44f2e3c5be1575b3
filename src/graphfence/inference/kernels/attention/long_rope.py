"""Chooses between longrope's two sets of frequencies, by the length of each token's sequence."""

import torch
from torch import Tensor

from graphfence.compat.custom_op import custom_op


@custom_op(lambda tokens, *_: (tokens.new_empty(tokens.shape), tokens.new_empty(tokens.shape)))
def long_rope_rows(
    tokens: Tensor, positions: Tensor, slots: Tensor, last_positions: Tensor, switch: int
) -> tuple[Tensor, Tensor]:
    """A copy of the `tokens`, and each one's row in the table of a `Rope` with this `switch`.

    While a prompt is prefilled, its slot already has the prompt's last position. The embedding
    takes the copy, so that a compiler keeps these ordinary launches before the dependent ones.
    """
    is_long = last_positions.index_select(0, slots) >= switch
    return tokens.clone(), torch.where(is_long, positions + switch, positions)
