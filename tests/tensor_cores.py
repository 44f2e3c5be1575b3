"""Gives Triton's interpreter the order in which a GPU's tensor cores sum."""

from contextlib import contextmanager
from unittest import mock

import numpy as np


def _dot(self, a, b, total, *_):
    """16 columns at a time, from left to right. NumPy's own order follows the shapes."""
    left, right, result = a.data.astype(np.float64), b.data.astype(np.float64), total.data
    for start in range(0, left.shape[-1], 16):
        terms = left[..., start : start + 16, None] * right[..., None, start : start + 16, :]
        result = (result + np.add.reduce(terms, axis=-2)).astype(total.data.dtype)
    return type(total)(result, total.dtype.scalar)


@contextmanager
def ordered_dot():
    from triton.runtime.interpreter import InterpreterBuilder

    with mock.patch.object(InterpreterBuilder, "create_dot", _dot):
        yield
