import math

import pytest
import torch

from graphfence.parity.compare import reference_for, relative_error

NAN, INF = math.nan, math.inf


def test_one_wrong_row_among_many_is_not_averaged_away():
    expected = torch.ones(10_000, 4)
    actual = expected.clone()
    actual[17] = 1.5
    assert relative_error(actual, expected) == pytest.approx(0.5 / 4)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 5.0], [3.0, 4.0], 0.2),
        ([3.0, 5.0, -INF], [3.0, 4.0, -INF], 0.2),
        ([3.0, 5.0, torch.finfo().min], [3.0, 4.0, torch.finfo().min], 0.2),
        ([[3.0, 4.0], [0.0, 1e-9]], [[3.0, 4.0], [0.0, 0.0]], 1e-9 / 5),
        ([3 + 5j], [3 + 4j], 0.2),
        (2, 4, 0.5),
        ([0.0], [0.0], 0.0),
        ([], [], 0.0),
        ([1.0], [0.0], INF),
        ([1.0, NAN], [1.0, 2.0], INF),
        ([1.0, 2.0], [1.0, -INF], INF),
        ([NAN, NAN], [NAN, NAN], INF),
        ([1.0], [1.0, 1.0], INF),
    ],
)
def test_the_error_of_edge_cases(actual, expected, error):
    assert relative_error(torch.tensor(actual), torch.tensor(expected)) == pytest.approx(error)


@pytest.mark.parametrize(
    ("dtype", "own_error", "tolerance"),
    [
        (torch.float32, None, 1e-4),
        (torch.bfloat16, 0.0, 2**-6),
        (torch.bfloat16, 0.02, 0.06),
        (torch.bfloat16, 5.0, 0.2),
        (torch.bfloat16, None, 2**-4),
        (torch.float16, 0.0, 2**-9),
    ],
)
def test_the_tolerance_follows_the_dtype_and_eagers_own_error(dtype, own_error, tolerance):
    values = [{"logits": torch.tensor([1 + (own_error or 0.0)]), "position": torch.tensor(3)}]
    exact = None if own_error is None else [{"logits": torch.ones(1)}]
    found = reference_for(values, dtype, exact).tolerances
    assert found == {"logits": pytest.approx(tolerance, rel=1e-4), "position": 0.0}
