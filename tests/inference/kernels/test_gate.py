"""A projection that gates given values, against the formula in float32."""

import pytest
import torch
import torch.nn.functional as F
from inference.kernels.test_tuned import DEVICE, DTYPES, EPS, assert_near, draw, matrix_of, tuned

from graphfence.inference.kernels.exact import Exact
from graphfence.inference.kernels.linear.ops import GELU, SIGMOID
from graphfence.inference.kernels.reference import reference

FUNCTIONS = {SIGMOID: torch.sigmoid, GELU: lambda x: F.gelu(x, approximate="tanh")}
KERNELS = {"tuned": tuned, "reference": reference} | ({"exact": Exact()} if DEVICE == "cpu" else {})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    ("tokens", "rows", "width", "activation"),
    [(1, 37, 37, SIGMOID), (5, 1030, 1030, GELU), (3, 1, 1030, SIGMOID)],
)
def test_gate_multiplies_by_the_activation_of_a_projection(
    tokens, rows, width, activation, kernels, dtype
):
    torch.manual_seed(0)
    hidden, norm, up = draw(tokens, 40), draw(40, dtype=dtype), draw(tokens, width, dtype=dtype)
    matrix = matrix_of(rows, 40, dtype, scale=0.2, bias=True)
    normed = F.rms_norm(hidden, (40,), norm.float(), EPS)
    gates = F.linear(normed, matrix.weight.float(), matrix.bias.float())
    found = KERNELS[kernels].gate(hidden, norm, matrix, EPS, activation, up)
    assert_near(found, FUNCTIONS[activation](gates) * up, dtype)
