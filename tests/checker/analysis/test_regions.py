"""Overlap of strided views, against the sets of their bytes."""

from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from graphfence.checker.analysis.regions import strided

dimensions = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 24)), max_size=3)
views = st.tuples(st.integers(0, 40), dimensions, st.sampled_from([1, 2, 4]))


def region_of(offset, dimensions, itemsize):
    shape, strides = [size for size, _ in dimensions], [stride for _, stride in dimensions]
    return strided(shape, strides, itemsize).moved(offset)


def bytes_of(offset, dimensions, itemsize):
    steps = [[index * stride for index in range(size)] for size, stride in dimensions]
    return {offset + sum(at) * itemsize + b for at in product(*steps) for b in range(itemsize)}


@settings(max_examples=1500)
@given(views, views)
def test_views_overlap_exactly_when_they_share_a_byte(first, second):
    shared = bytes_of(*first) & bytes_of(*second)
    assert region_of(*first).overlaps(region_of(*second)) == bool(shared)


def test_huge_interleaved_views_are_told_apart_without_walking_them():
    rows = 10**9
    even = strided([rows, 4096], [8192, 2], 2)
    assert not even.overlaps(even.moved(2))
    assert even.overlaps(even.moved(4))
    left = strided([rows, 4096], [8192, 1], 2)
    assert not left.overlaps(left.moved(8192))
    assert left.overlaps(left.moved(8190))
