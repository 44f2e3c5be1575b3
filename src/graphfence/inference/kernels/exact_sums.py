"""Sums on a CPU whose bits do not depend on the shapes around them, or on the threads.

A BLAS adds in whatever order suits the shapes. So both operands of a product are rounded, a chunk
at a time, to whole numbers of `_BITS` bits times a power of two. A chunk's sum of products then
fits a float64 with no rounding, and every order gives it.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 128
# 2 * 23 bits for a product and 7 for the sum of a chunk are a float64's 53.
_BITS = 23
_EXPONENT = 0x7FF << 52
# A fixed-point number is two float64: a multiple of `_HIGH`, and a rest that is one of `_LOW`.
_HIGH, _LOW = 2.0**-4, 2.0**-42
# So many terms, none past `LIMIT`, add up with no rounding in either.
MAX_TERMS, LIMIT = 2**15, 2.0**34


def on_grid(x: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers, and for each row the step between them. Both are float64."""
    largest = x.abs().amax(-1, keepdim=True).double().clamp_(min=2.0**-200)
    steps = (largest.view(torch.int64) & _EXPONENT).view(torch.float64) * 2.0 ** (1 - _BITS)
    # One short of the next power of two, so that a second rounding would change nothing.
    return (x / steps).round_().clamp_(1 - 2**_BITS, 2**_BITS - 1), steps


def chunk_products(x: Tensor, weight: Tensor, chunk: int = CHUNK) -> Tensor:
    """float64 [chunks, ..., tokens, rows], from [..., tokens, columns] and [..., rows, columns]."""
    chunk = min(chunk, x.shape[-1])
    return _chunks(x, chunk) @ _chunks(weight, chunk).mT


def _chunks(x: Tensor, chunk: int) -> Tensor:
    if missing := -x.shape[-1] % chunk:
        x = F.pad(x, (0, missing))
    whole, steps = on_grid(x.unflatten(-1, (-1, chunk)))
    return whole.mul_(steps).movedim(-2, 0)


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.mT` in float64, for columns that no other rank shares."""
    return functools.reduce(torch.add, chunk_products(x, weight))


def in_order(x: Tensor) -> Tensor:
    """Each row's sum in float64, from left to right."""
    return x.cumsum(-1, dtype=torch.float64)[..., -1:]


def fixed_sum(terms: Tensor) -> Tensor:
    """[terms, tokens, width] as a fixed-point [tokens, 2, width], to which others may be added.

    A term past `LIMIT` makes its sum NaN, on whichever rank it is.
    """
    terms = torch.where(terms.abs() <= LIMIT, terms.double(), torch.nan)
    high = (terms / _HIGH).round_().mul_(_HIGH)
    low = terms.sub_(high).div_(_LOW).round_().mul_(_LOW)
    return torch.stack([high.sum(0), low.sum(0)], dim=1)
