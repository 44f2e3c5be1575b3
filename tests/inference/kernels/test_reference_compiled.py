"""Inductor's rewrites of the reference ops keep their values."""

import pytest
import torch

from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.reference import reference


@pytest.mark.parametrize("bias", [False, True])
def test_a_projection_is_scaled_before_it_joins_the_residual(bias):
    torch.manual_seed(0)
    matrix, x, residual = Linear(8, 5, bias), torch.randn(4, 5), torch.randn(4, 8)
    for parameter in matrix.parameters():
        parameter.normal_()
    expected = residual + 0.4 * (x @ matrix.weight.T + (matrix.bias if bias else 0))
    compiled = torch.compile(reference.project, fullgraph=True)
    torch.testing.assert_close(compiled(x, matrix, residual, 0.4), expected)
