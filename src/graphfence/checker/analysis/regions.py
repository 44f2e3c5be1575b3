"""Byte regions of strided views, and whether two of them share a byte."""

from collections import Counter
from collections.abc import Sequence
from math import gcd
from typing import NamedTuple


class Region(NamedTuple):
    """Runs of `run` bytes within [start, end), repeated by each (stride, count) of `steps`."""

    start: int
    end: int
    run: int
    steps: tuple[tuple[int, int], ...] = ()

    def moved(self, offset: int) -> "Region":
        return Region(self.start + offset, self.end + offset, self.run, self.steps)

    def covers(self, other: "Region") -> bool:
        """Whether every byte of `other` is certain to be in this region."""
        is_around = self.start <= other.start and other.end <= self.end
        return self == other or (is_around and not self.steps)

    def overlaps(self, other: "Region") -> bool:
        if max(self.start, other.start) >= min(self.end, other.end):
            return False
        # Counting the other's runs down from its last one makes every term of the sum positive.
        limits: Counter[int] = Counter()
        for stride, count in self.steps + other.steps:
            limits[stride] += count - 1
        gap = other.end - other.run - self.start
        return _reaches(sorted(limits.items()), gap - self.run + 1, gap + other.run - 1)


def strided(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Region:
    """The bytes of a view, counted from its first element. Strides are in elements."""
    if 0 in shape:
        return Region(0, 0, 0)
    run, steps = itemsize, []
    for stride, count in sorted(zip((s * itemsize for s in strides), shape, strict=True)):
        if stride <= run:
            run += stride * (count - 1)
        elif count > 1:
            steps.append((stride, count))
    return Region(0, run + sum(stride * (count - 1) for stride, count in steps), run, tuple(steps))


def _reaches(terms: list[tuple[int, int]], low: int, high: int) -> bool:
    """Whether some sum of stride * x, with 0 <= x <= limit for each term, is in [low, high]."""
    if not terms:
        return low <= 0 <= high
    divisor = gcd(*(stride for stride, _ in terms))
    if high // divisor * divisor < low:
        return False
    *rest, (stride, limit) = terms
    slack = sum(step * most for step, most in rest)
    first, last = max(0, -((slack - low) // stride)), min(limit, high // stride)
    return any(_reaches(rest, low - x * stride, high - x * stride) for x in range(first, last + 1))
