"""Each Triton op against its reference in float32: on a GPU, or else in Triton's interpreter."""

import pytest
import torch

from graphfence.inference.kernels import reference

tuned = pytest.importorskip("graphfence.inference.kernels.tuned")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter has no bfloat16.
DTYPES = [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
EPS = 1e-5


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def draw(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape) * scale).to(DEVICE, dtype)


def widened(arguments):
    return [
        x.to(torch.float32, copy=True) if torch.is_tensor(x) and x.is_floating_point() else x
        for x in arguments
    ]


def assert_near(found, expected, dtype):
    """Within two roundings to `dtype`, row by row."""
    assert found.shape == expected.shape
    error = (found.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert error.max() < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", DTYPES)
def test_embed_gives_zeros_for_tokens_of_other_shards(dtype):
    arguments = (
        torch.tensor([[9, 10], [29, 30]], device=DEVICE),
        draw(20, 1100, dtype=dtype),
        10,
        3.0,
    )
    assert torch.equal(tuned.embed(*arguments), reference.embed(*arguments))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("batch", "rows", "columns", "extras"),
    [
        (1, 37, 4500, True),
        (1, 16, 35, False),
        (2, 37, 600, True),
        (4, 16, 35, False),
        (16, 37, 7000, True),
        (32, 64, 1024, False),
    ],
)
def test_project(dtype, batch, rows, columns, extras):
    x, weight = draw(batch, 1, columns, dtype=dtype), draw(rows, columns, dtype=dtype, scale=0.05)
    bias, residual = (draw(rows, dtype=dtype), draw(batch, 1, rows)) if extras else (None, None)
    arguments = x, weight, bias, residual, 0.5
    found = tuned.project(*arguments)
    assert_near(found, reference.project(*widened(arguments)), dtype)
    buffer = torch.full((40, 1, rows), 7.0, device=DEVICE)
    tuned.project_into(*arguments, buffer)
    assert torch.equal(buffer[:batch], found)
    assert (buffer[batch:] == 7).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("batch", "tokens", "width"), [(1, 1, 2100), (4, 1, 96), (2, 5, 96)])
def test_head_and_gate_up(dtype, batch, tokens, width):
    hidden, gain = draw(batch, tokens, width, scale=300), draw(width, dtype=dtype)
    weight, bias = draw(2 * 43, width, dtype=dtype, scale=width**-0.5), draw(2 * 43, dtype=dtype)
    for name, arguments in [("head", (weight, EPS, 0.25)), ("gate_up", (weight, bias, EPS))]:
        arguments = (hidden, gain, *arguments)
        expected = getattr(reference, name)(*widened(arguments))
        assert_near(getattr(tuned, name)(*arguments), expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("head_norms", [False, True])
@pytest.mark.parametrize(("batch", "tokens", "width"), [(1, 1, 18), (2, 1, 32), (2, 3, 24)])
def test_qkv_writes_only_the_new_rows_of_the_cache(dtype, head_norms, batch, tokens, width):
    rows, angles = (3 + 2 * 2) * width, draw(16, width // 2)
    gains = [draw(width, dtype=dtype) if head_norms else None for _ in range(2)]
    arguments = (
        *(draw(batch, tokens, 80), draw(80, dtype=dtype), draw(rows, 80, dtype=dtype, scale=0.1)),
        *(draw(rows, dtype=dtype), *gains, EPS, torch.cat([angles.cos(), angles.sin()], 1)),
        torch.tensor([13, 0][:batch], device=DEVICE),
        *(draw(batch, 2, 16, width, dtype=dtype) for _ in range(2)),
    )
    wide = widened(arguments)
    assert_near(tuned.qkv(*arguments), reference.qkv(*wide), dtype)
    for found, expected in zip(arguments[-2:], wide[-2:], strict=True):
        assert_near(found, expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("positions", "tokens", "capacity", "window", "heads", "group", "skipped", "width"),
    [
        ([0], 1, 256, 0, 4, 2, 0, 64),
        ([300, 17], 1, 512, 0, 4, 3, 2, 24),
        ([400], 1, 512, 100, 2, 4, 1, 16),
        ([2000, 0], 1, 2048, 0, 5, 3, 1, 128),
        ([1500], 1, 2048, 700, 2, 2, 0, 80),
        (list(range(0, 256, 8)), 1, 256, 0, 3, 3, 0, 32),
        ([0, 0], 80, 256, 0, 4, 3, 2, 24),
        ([100], 144, 256, 9, 2, 2, 0, 128),
    ],
)
def test_attend_reads_only_the_live_context(
    dtype, positions, tokens, capacity, window, heads, group, skipped, width
):
    batch, kv_heads = len(positions), (skipped + heads - 1) // group + 1
    keys, values = (draw(batch, kv_heads, capacity, width, dtype=dtype) for _ in range(2))
    arguments = (
        *(draw(batch, tokens, heads, width, dtype=dtype, scale=2), keys, values),
        *(torch.tensor(positions, device=DEVICE), width**-0.5, window, group, skipped),
    )
    expected = reference.attend(*widened(arguments))
    for row, position in enumerate(positions):
        for cache in (keys, values):
            cache[row, :, position + tokens :] = torch.nan
            cache[row, :, : max(0, position - window + 1) if window else 0] = torch.nan
    assert_near(tuned.attend(*arguments), expected, dtype)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.0, 50, 1.0), (0.7, 3000, 0.9), (0.6, 40, 0.5), (3.0, 2900, 0.99), (1e-3, 9999, 1e-6)],
)
def test_threshold_keeps_the_same_tokens(temperature, top_k, top_p):
    logits = (draw(2, 3000, scale=3) - torch.tensor([[0.0], [40.0]], device=DEVICE)).half().float()
    settings = torch.tensor([temperature, top_k, top_p], device=DEVICE)
    assert torch.equal(tuned.threshold(logits, settings), reference.threshold(logits, settings))


def test_threshold_admits_no_more_than_float16_ties():
    logits, settings = draw(2, 3000, scale=3), torch.tensor([1.0, 20, 1], device=DEVICE)
    gap = reference.threshold(logits, settings) - tuned.threshold(logits, settings)
    assert ((gap >= 0) & (gap < 2**-7)).all()


@pytest.mark.parametrize("draws", [False, True])
def test_best_token_draws_the_same_noise(draws):
    logits = draw(8, 2500)
    logits[0, [2400, 700]] = 5
    floor, seed = (draw(8), torch.tensor([2**40 + 5], device=DEVICE)) if draws else (None, None)
    settings = torch.tensor([2.0, 0, 1], device=DEVICE)
    arguments = logits, 1000, floor, settings, seed, torch.arange(8, device=DEVICE) + 3
    torch.testing.assert_close(tuned.best_token(*arguments), reference.best_token(*arguments))


@pytest.mark.parametrize("ops", [tuned, reference])
def test_advance_takes_the_best_rank_and_flags_nan(ops):
    logits = torch.tensor([[1, 2, 5, 0, 3, 1], [4, 0, 1, 4, 0, 4], [0, 1, 0, torch.nan, 9, 0]])
    tokens = torch.zeros(3, 1, dtype=torch.int64, device=DEVICE)
    positions, settings = torch.tensor([4, 5, 6], device=DEVICE), torch.ones(3, device=DEVICE)
    candidates = [
        ops.best_token(shard, 2 * rank, None, settings, None, positions)
        for rank, shard in enumerate(logits.to(DEVICE).split(2, dim=1))
    ]
    ops.advance(torch.stack(candidates), tokens, positions)
    assert tokens.tolist() == [[2], [0], [-1]]
    assert positions.tolist() == [5, 6, 7]
