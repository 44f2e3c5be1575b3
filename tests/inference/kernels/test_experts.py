"""The Triton ops for experts and for norms in other places, against their reference in float32."""

import pytest
import torch
from inference.kernels.test_formats import narrow
from inference.kernels.test_tuned import (
    DEVICE,
    DTYPES,
    EPS,
    assert_near,
    batch_of,
    draw,
    matrix_of,
    seeded,  # noqa: F401
    tuned,
    widened,
)

from graphfence.inference.kernels.attention.ops import HeadTable
from graphfence.inference.kernels.batch import PAGE_TOKENS
from graphfence.inference.kernels.experts.routing import Routing, SigmoidRouting
from graphfence.inference.kernels.linear.ops import GELU, SILU, Activation
from graphfence.inference.kernels.reference import reference

CLAMPED = Activation("clamped", 1.702, 0.8)


def routed(logits, chosen):
    from graphfence.inference.kernels.experts.route import best_experts

    return Routing(logits.shape[1], *best_experts(logits.to(DEVICE), chosen, True, False))


def router_with(logits, dtype=torch.float16):
    """Arguments of `route` that give one token these logits."""
    router = matrix_of(len(logits), 16, dtype, 0.0, bias=True)
    router.bias.copy_(torch.tensor(logits))
    return draw(1, 16), draw(16, dtype=dtype), router, EPS


@pytest.mark.parametrize("kernels", [tuned, reference])
def test_the_lower_expert_wins_a_tie(kernels):
    routing = kernels.route(*router_with([-1.0, 2.0, -0.0, 2.0, 0.0, 3.0, 0.0]), 5, True)
    assert routing.experts.tolist() == [[5, 1, 3, 2, 4]]


@pytest.mark.parametrize("kernels", [tuned, reference])
@pytest.mark.parametrize("nan", [torch.nan, -torch.nan])
def test_logits_that_are_not_finite_still_name_different_experts(kernels, nan):
    routing = kernels.route(*router_with([nan, -torch.inf, nan, -torch.inf, nan]), 5, True)
    assert sorted(routing.experts[0].tolist()) == [0, 1, 2, 3, 4]
    assert routing.weights.isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "renormalizes"), [(1, True), (3, False)])
def test_route(dtype, tokens, renormalizes):
    router = matrix_of(11, 70, dtype, 0.1, bias=True)
    arguments = draw(tokens, 70), draw(70, dtype=dtype), router, EPS, 3, renormalizes
    found, expected = tuned.route(*arguments), reference.route(*widened(arguments))
    assert torch.equal(found.experts, expected.experts)
    assert_near(found.weights, expected.weights, dtype)


@pytest.mark.parametrize("kernels", [tuned, reference])
def test_sigmoid_routing_keeps_to_the_groups_whose_two_best_experts_are_best(kernels):
    # The first group has the best expert, and the last two groups tie.
    scores = torch.tensor([0.9, 0.1, 0.1, 0.5, 0.2, 0.5, 0.5, 0.5, 0.25, 0.5, 0.5, 0.25])
    bias = torch.tensor([-0.1, 0, 0, 0, 0.375, 0, 0, 0, 0, 0, 0, 0], device=DEVICE)
    rule = SigmoidRouting(groups=4, chosen_groups=2, scale=3.0)
    arguments = *router_with(scores.logit().tolist()), 4, True
    routing = kernels.route(*arguments, sigmoid=rule, correction_bias=bias)
    assert routing.experts.tolist() == [[4, 3, 5, 6]]
    expected = torch.tensor([[0.2, 0.5, 0.5, 0.5]]) * 3 / 1.7
    torch.testing.assert_close(routing.weights.cpu(), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("kernels", [tuned, reference])
@pytest.mark.parametrize("nan", [torch.nan, -torch.nan])
def test_sigmoid_routing_of_nan_still_names_different_experts(kernels, nan):
    rule = SigmoidRouting(groups=3, chosen_groups=2)
    routing = kernels.route(*router_with([nan] * 6), 4, False, sigmoid=rule)
    assert len(set(routing.experts[0].tolist()) & set(range(6))) == 4
    assert routing.weights.isnan().all()


@pytest.mark.parametrize(
    ("tokens", "count", "chosen", "renormalizes", "rule"),
    [
        (1, 1, 1, False, SigmoidRouting()),
        (5, 15, 4, True, SigmoidRouting(groups=5, chosen_groups=2, scale=2.5)),
        (3, 11, 3, False, SigmoidRouting(scale=1.5)),
    ],
)
def test_route_by_sigmoid(tokens, count, chosen, renormalizes, rule):
    dtype, options = torch.float16, {"sigmoid": rule, "correction_bias": draw(count, scale=0.3)}
    router = matrix_of(count, 70, dtype, 0.1)
    arguments = draw(tokens, 70), draw(70, dtype=dtype), router, EPS, chosen, renormalizes
    found = tuned.route(*arguments, **options)
    expected = reference.route(*widened(arguments), **options)
    assert torch.equal(found.experts, expected.experts)
    assert_near(found.weights, expected.weights, dtype)


def assert_experts_agree(matrices, plain, routing, activation, dtype):
    tokens, width = len(routing.experts), matrices[0].shape[1]
    hidden, norm = draw(tokens, width, scale=30), draw(width, dtype=dtype)
    rest = EPS, activation, routing
    inner = tuned.experts_gate_up(hidden, norm, matrices[0], *rest)
    expected = reference.experts_gate_up(hidden, norm.float(), widened(plain[0]), *rest)
    assert_near(inner.flatten(1), expected.flatten(1), dtype)
    for residual in (None, draw(tokens, width, scale=0.1)):
        rest = residual, 0.5
        found = tuned.project(inner, matrices[1], *rest, routing=routing)
        expected = reference.project(inner.float(), widened(plain[1]), *rest, routing=routing)
        assert_near(found, expected, dtype)
    buffer = torch.full((tokens + 2, width), 7.0, device=DEVICE)
    tuned.project(inner, matrices[1], *rest, routing=routing, out=buffer)
    assert torch.equal(buffer[:tokens], found)
    assert (buffer[tokens:] == 7).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("tokens", "width", "columns", "activation", "bias"),
    [
        (1, 21, 13, CLAMPED, True),
        (3, 150, 70, SILU, False),
        (20, 40, 21, CLAMPED, True),
        pytest.param(1, 2880, 1100, SILU, True, marks=pytest.mark.gpu),
        pytest.param(70, 2048, 768, SILU, False, marks=pytest.mark.gpu),
        pytest.param(2048, 520, 300, CLAMPED, True, marks=pytest.mark.gpu),
    ],
)
def test_experts(dtype, tokens, width, columns, activation, bias):
    # Every token takes expert 3, and none takes expert 1.
    routing = routed(torch.randn(tokens, 5) * 0.3 + torch.tensor([0, -9, 0, 2, 0]), 2)
    matrices = (
        matrix_of(5 * 2 * columns, width, dtype, width**-0.5, bias),
        matrix_of(5 * width, columns, dtype, columns**-0.5, bias),
    )
    # Whatever reads an expert that was not chosen is spoiled.
    for matrix in matrices:
        matrix.weight.unflatten(0, (5, -1))[1] = torch.nan
    assert_experts_agree(matrices, matrices, routing, activation, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("kind", ["mxfp4", "int4 scattered", "fp8", "lossless"])
def test_narrow_experts(dtype, tokens, kind):
    pairs = narrow(kind, 3 * 2 * 32, 32, dtype), narrow(kind, 3 * 32, 32, dtype)
    assert_experts_agree(*zip(*pairs, strict=True), routed(draw(tokens, 3), 2), SILU, dtype)


@pytest.mark.parametrize(("tokens", "shared"), [(1, True), (19, False)])
def test_expert_linear_keeps_float32(tokens, shared):
    routing, matrix = routed(draw(tokens, 3), 2), matrix_of(3 * 21, 50, torch.float32)
    arguments = draw(tokens, 1 if shared else 2, 50), matrix, routing
    found, expected = tuned.expert_linear(*arguments), reference.expert_linear(*arguments)
    assert (found - expected).norm() < 1e-6 * expected.norm()


def test_groups_list_each_expert_s_pairs_in_order():
    from graphfence.inference.kernels.experts.route import group

    experts = torch.rand(1500, 5).argsort(1)[:, :3].int().to(DEVICE)
    group(experts, groups := experts.new_empty((5, 1501)))
    for expert, (size, *pairs) in enumerate(groups.tolist()):
        assert pairs[:size] == (experts.flatten() == expert).nonzero()[:, 0].tolist()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "activation"), [(1, GELU), (3, CLAMPED), (65, GELU)])
def test_gate_up_with_no_norm_and_add_norm(dtype, tokens, activation):
    hidden = draw(tokens, 50)
    arguments = hidden, None, matrix_of(2 * 21, 50, dtype, 0.15, bias=True), EPS, activation
    assert_near(
        tuned.gate_up(*arguments), reference.gate_up(*widened(arguments[:4]), activation), dtype
    )
    arguments = hidden, draw(tokens, 50, scale=30), draw(50, dtype=dtype), EPS
    torch.testing.assert_close(tuned.add_norm(*arguments), reference.add_norm(*arguments))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("decodes", "shared"), [([13], 0), ([17, 0], 1)])
def test_a_norm_across_the_heads_of_several_ranks(dtype, decodes, shared):
    table, (batch, pages) = HeadTable(12, 15, 5, 7, 3, 2, 2, shared), batch_of(decodes)
    arguments = draw(len(decodes), 80), None, matrix_of(7 * 12, 80, dtype, 0.1, bias=True), EPS
    projected, squares = tuned.qkv_squares(*arguments, table)
    expected = reference.qkv_squares(*widened(arguments), table)
    assert_near(projected, expected[0], dtype)
    assert_near(squares, expected[1], dtype)
    assert squares[0].nonzero()[:, 0].tolist() == [7, 8, 9, *[17, 18][shared:]]

    angles, squares = draw(80, 6), squares + (squares == 0) * draw(20).square() * 30
    rest = (
        *(tuple(draw(heads * 12, dtype=dtype) for heads in (3, 2)), EPS),
        *(torch.cat([angles.cos(), angles.sin()], 1), batch),
        *(draw(pages, 2, PAGE_TOKENS, 12, dtype=dtype) for _ in range(2)),
    )
    wide = widened(rest)
    found = tuned.qkv_normed(projected, squares, table, *rest)
    assert_near(found, reference.qkv_normed(projected, squares, table, *wide), dtype)
    for found, expected in zip(rest[-2:], wide[-2:], strict=True):
        assert_near(found, expected, dtype)
