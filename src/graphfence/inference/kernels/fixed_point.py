"""Sums that come out the same in any order.

A term is rounded to a multiple of 2 ** -23. A float64 holds the sum of `MAX_TUNED_TERMS` of those
with no rounding, if none is past 2 ** 21. One that is makes the sum NaN, on whichever rank it is.
"""

import triton
import triton.language as tl

from graphfence.inference.kernels.linear.ops import MAX_TUNED_TERMS

_LIMIT = tl.constexpr(2.0 ** (53 - 23) / MAX_TUNED_TERMS)


@triton.jit
def fixed(value: tl.tensor, scale: float) -> tl.tensor:
    """float32 `value` times `scale`, as a term."""
    # Whatever lies near -2 is on the grid already, and the addition rounds all else to it.
    term = tl.fma(value, scale, 2.0) - 2.0
    return tl.where(tl.abs(term) <= _LIMIT, term, float("nan")).to(tl.float64)


@triton.jit
def store_total(
    out: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    total: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
    LIMBS: tl.constexpr,
) -> None:
    """`LIMBS` are three float32 of 18 bits, which 64 ranks can add up with no rounding."""
    if LIMBS:
        places = out + tokens * 3 * WIDTH + columns
        high = tl.floor(total * 2.0**-13) * 2.0**13
        middle = tl.floor((total - high) * 2.0**5) * 2.0**-5
        tl.store(places, high, mask=mask)
        tl.store(places + WIDTH, middle, mask=mask)
        tl.store(places + 2 * WIDTH, total - high - middle, mask=mask)
    else:
        tl.store(out + tokens * WIDTH + columns, total, mask=mask)
