"""The tuned ops that only Gemma 4 uses, against their formulas in float32."""

import pytest
import torch
import torch.nn.functional as F
from inference.kernels.test_tuned import (
    DEVICE,
    DTYPES,
    EPS,
    assert_near,
    batch_of,
    draw,
    matrix_of,
    tuned,
)

from graphfence.inference.kernels.batch import PAGE_TOKENS
from graphfence.inference.kernels.exact import Exact
from graphfence.inference.kernels.reference import reference
from graphfence.inference.layers.rope import Rope

KERNELS = {"tuned": tuned, "reference": reference} | ({"exact": Exact()} if DEVICE == "cpu" else {})


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normed(x, weight=None):
    return F.rms_norm(x, x.shape[-1:], None if weight is None else weight.float(), EPS)


@pytest.mark.parametrize("kernels", KERNELS)
def test_the_soft_cap_is_a_scaled_tanh_and_keeps_nan(kernels):
    logits = draw(2, 2100, scale=40.0)
    logits[0, :5] = torch.tensor([0.0, 1e-6, 1e30, -1e30, torch.nan])
    expected = (30 * torch.tanh(logits.double() / 30)).float()
    found = KERNELS[kernels].soft_cap(logits, 30.0)
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("adds", [False, True])
def test_add_norm_multiplies_the_whole_sum_by_its_factor(adds, dtype):
    hidden, x = draw(2, 3, 5, 37)
    weight, factor = draw(37, dtype=dtype), draw(1, dtype=dtype)
    found = tuned.add_norm(hidden if adds else None, x, weight, EPS, factor)
    torch.testing.assert_close(found, (hidden * adds + normed(x, weight)) * factor.float())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [12, 512])
def test_values_are_normalized_and_queries_can_come_alone(width, dtype):
    batch, pages = batch_of([3, 20])
    hidden, norm = draw(2, 40), draw(40, dtype=dtype)
    head_norms = tuple(draw(2, width, dtype=dtype))
    rotation = Rope(width, (0.3,) * (width // 2)).table(32, DEVICE)
    matrix = matrix_of(5 * width, 40, dtype, scale=0.5)
    keys, values = torch.zeros(2, pages, 1, PAGE_TOKENS, width, dtype=dtype, device=DEVICE)
    queries = tuned.qkv(
        hidden, norm, matrix, head_norms, EPS, rotation, batch, keys, values, value_norm=True
    )
    heads = F.linear(normed(hidden, norm), matrix.weight.float()).unflatten(1, (5, width))
    assert_near(values.view(-1, width)[batch.rows], normed(heads[:, 4]), dtype)

    # A rotation is a product of complex numbers.
    turns = torch.exp(0.3j * batch.positions)[:, None, None]
    rotated = torch.complex(*normed(heads[:, :3], head_norms[0]).chunk(2, dim=-1)) * turns
    expected = torch.cat([rotated.real, rotated.imag], dim=-1)
    assert_near(queries, expected, dtype)
    alone = matrix_of(3 * width, 40, dtype)
    alone.weight.copy_(matrix.weight[: 3 * width])
    found = tuned.queries(hidden, norm, alone, head_norms[0], EPS, rotation, batch)
    assert_near(found, expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_scaled_router_scales_its_logits_and_then_its_weights(dtype):
    hidden, norm, scales = draw(3, 40), draw(40, dtype=dtype), draw(7, dtype=dtype)
    router = matrix_of(7, 40, dtype)
    found = tuned.route(hidden, norm, router, EPS, 3, True, logit_scale=0.1, expert_scales=scales)
    logits, experts = (F.linear(normed(hidden, norm), router.weight.float()) * 0.1).topk(3)
    assert found.experts.tolist() == experts.tolist()
    assert_near(found.weights, logits.softmax(1) * scales[experts], dtype)
