"""Sums on a CPU whose bits do not depend on the shapes around them, or on the threads.

A BLAS adds in whatever order suits the shapes. So both operands of a product are rounded, a chunk
at a time, to whole numbers times a power of two. A chunk's sum of products then
fits a float64 with no rounding, and every order gives it.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 128
# The bits of each half of the left operand, and of the right. With a chunk's 7 they make 53.
_LEFT, _RIGHT = 16, 30
_EXPONENT = 0x7FF << 52
# A fixed-point number is two float64: a multiple of `_HIGH`, and a rest that is one of `_LOW`.
_HIGH, _LOW = 2.0**-4, 2.0**-42
# So many terms, none past `LIMIT`, add up with no rounding in either.
MAX_TERMS, LIMIT = 2**15, 2.0**34


def on_grid(x: Tensor, bits: int = _RIGHT) -> tuple[Tensor, Tensor]:
    """Whole numbers, and for each row the step between them. Both are float64."""
    largest = x.abs().amax(-1, keepdim=True).double().clamp_(min=2.0**-200)
    steps = (largest.view(torch.int64) & _EXPONENT).view(torch.float64) * 2.0 ** (1 - bits)
    # One short of the next power of two, so that a second rounding would change nothing.
    return (x / steps).round_().clamp_(1 - 2**bits, 2**bits - 1), steps


def halves(x: Tensor, chunk: int = CHUNK) -> Tensor:
    """[chunks, ..., 2 * tokens, chunk], for `chunk_products`: the high bits, then the low."""
    whole, steps = on_grid(_chunks(x, chunk), 2 * _LEFT)
    high = (whole * 2.0**-_LEFT).round_().mul_(2.0**_LEFT)
    return torch.cat([high * steps, (whole - high) * steps], dim=-2)


def chunk_products(x: Tensor, weight: Tensor) -> Tensor:
    """float64 [chunks, ..., tokens, rows], from `halves` and [..., rows, columns]."""
    whole, steps = on_grid(_chunks(weight, x.shape[-1]))
    high, low = (x @ whole.mT).chunk(2, dim=-2)
    return (high + low).mul_(steps.mT)


def _chunks(x: Tensor, chunk: int) -> Tensor:
    chunk = min(chunk, x.shape[-1])
    if missing := -x.shape[-1] % chunk:
        x = F.pad(x, (0, missing))
    return x.unflatten(-1, (-1, chunk)).movedim(-2, 0)


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`halves` times `weight.mT` in float64, for columns that no other rank shares."""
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
