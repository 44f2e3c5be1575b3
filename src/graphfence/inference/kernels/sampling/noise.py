"""Counter-based random numbers: a value depends on its key and index, and on no state.

So a rank draws the numbers of its own slice alone, and they are the same at every rank count, on
every device and in every mode.
"""

from typing import TypeVar

import torch
from torch import Tensor

# Both are below 2**31, so that a product with a 32-bit word fits an int64.
MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)
WORD = 0xFFFFFFFF

Word = TypeVar("Word", int, Tensor)


def mix(word: Word) -> Word:
    """A bijective hash of the low 32 bits of an integer, or of an int64 tensor."""
    word = word & WORD
    word = ((word ^ (word >> 16)) * MULTIPLIERS[0]) & WORD
    word = ((word ^ (word >> 15)) * MULTIPLIERS[1]) & WORD
    return word ^ (word >> 15)


def key_of(seed: int, index: int) -> int:
    """For the prompt at `index` of a call. A draw mixes the position into it."""
    return mix(mix(mix(seed) + (seed >> 32)) + index)


def uniform(key: Tensor, index: Tensor) -> Tensor:
    """float32 strictly between 0 and 1. `key` and `index` are int64, and broadcast."""
    return ((mix(key ^ mix(index)) >> 9).to(torch.float32) + 0.5) * 2.0**-23
