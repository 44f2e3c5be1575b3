"""Divides heads, columns or rows among ranks, whether or not their number is divisible."""

from itertools import pairwise


def split(count: int, ranks: int, unit: int = 1) -> list[range]:
    """Consecutive ranges that cover `count` and differ by at most one `unit`."""
    units, extra = divmod(count // unit, ranks)
    starts = [(rank * units + min(rank, extra)) * unit for rank in range(ranks)]
    return [range(start, stop) for start, stop in pairwise([*starts, count])]
