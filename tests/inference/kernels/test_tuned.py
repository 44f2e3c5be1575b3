"""Each Triton op against its reference in float32: on a GPU, or else in Triton's interpreter."""

import copy

import pytest
import torch

from graphfence.inference.kernels.attention.ops import CacheScales
from graphfence.inference.kernels.batch import (
    CONTEXT_BUCKETS,
    MAX_SPLITS,
    PAGE_TOKENS,
    QUERY_BLOCK_TOKENS,
    SMALL_BATCH,
    Batch,
)
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.reference import reference
from graphfence.inference.kernels.sampling import ops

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


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def matrix_of(rows, columns, dtype, scale=1.0, bias=False):
    matrix = Linear(rows, columns, bias, device=DEVICE, dtype=dtype)
    matrix.weight.copy_(draw(rows, columns, scale=scale))
    if bias:
        matrix.bias.copy_(draw(rows))
    return matrix


def widened(x):
    if type(x) is tuple:
        return tuple(map(widened, x))
    if isinstance(x, Linear):
        return copy.deepcopy(x).float()
    return x.to(torch.float32, copy=True) if torch.is_tensor(x) and x.is_floating_point() else x


def batch_of(decodes, chunks=(), size=None):
    """Of decodes at these positions and of (position, count) chunks, on shuffled pages.

    Also returns the number of pages.
    """
    spans = [(position, 1) for position in decodes] + list(chunks)
    held = [-(-(position + count) // PAGE_TOKENS) for position, count in spans]
    free, table = (torch.randperm(sum(held)) + 1).tolist(), [[0] * max(held)]
    table += [[free.pop() for _ in range(count)] + [0] * (max(held) - count) for count in held]
    places, pieces = [], []
    for slot, (position, count) in enumerate(spans, 1):
        for before in range(0, count if slot > len(decodes) else 0, QUERY_BLOCK_TOKENS):
            pieces += [len(places) + before, min(QUERY_BLOCK_TOKENS, count - before)]
        places += [(slot, position + offset) for offset in range(count)]
    places += [(0, 0)] * ((size or len(places)) - len(places))
    rows = [table[slot][at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for slot, at in places]
    slots, positions = map(integers, zip(*places, strict=True))
    layout = integers([len(decodes), len(pieces) // 2, *pieces])
    reach = (
        next((n for n in CONTEXT_BUCKETS if n > spans[0][0]), CONTEXT_BUCKETS[-1])
        // PAGE_TOKENS
    )
    first_pages = integers((table[1] + [0] * reach)[:reach])
    arrivals = integers([0] * MAX_SPLITS * 8)
    batch = Batch(
        slots * 0,
        positions,
        slots,
        integers(rows),
        layout,
        integers(table),
        arrivals,
        first_pages,
    )
    return batch, sum(held) + 1


def settings_of(*rows):
    """For slots 1 and up, each as a dict by column."""
    table = [[row.get(column, 0.0) for column in range(ops.SETTINGS)] for row in ({}, *rows)]
    return integers(range(1, len(rows) + 1)), torch.tensor(table, device=DEVICE).float()


def assert_near(found, expected, dtype):
    """Within two roundings to `dtype`, row by row."""
    assert found.shape == expected.shape
    error = (found.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert error.max() < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("kernels", [tuned, reference])
def test_locate_takes_a_decode_from_its_slot(kernels):
    given = integers([0, 7, 8, 0]), integers([-1, 15, 16, 0]), integers([2, 1, 1, 0])
    state = integers([0, 5, 6]), integers([0, 16, 20]), integers([[0, 0], [4, 2], [1, 3]])
    first_pages = integers([9] * 16)
    found = [each.tolist() for each in kernels.locate(*given, *state, first_pages)]
    assert first_pages[:2].tolist() == [1, 3]
    assert found == [[6, 7, 8, 0], [20, 15, 16, 0], [3 * 16 + 4, 4 * 16 + 15, 2 * 16, 0]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_embed_gives_zeros_for_tokens_of_other_shards(dtype):
    arguments = integers([9, 10, 29, 30]), matrix_of(20, 1100, dtype), 10, 3.0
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
    x, matrix = draw(batch, columns, dtype=dtype), matrix_of(rows, columns, dtype, 0.05, bias=True)
    arguments = x, matrix, draw(batch, rows) if extras else None, 0.5
    found = tuned.project(*arguments)
    assert_near(found, reference.project(*widened(arguments)), dtype)
    buffer = torch.full((40, rows), 7.0, device=DEVICE)
    tuned.project(*arguments, out=buffer)
    assert torch.equal(buffer[:batch], found)
    assert (buffer[batch:] == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("adds", [False, True])
def test_a_large_batch_is_never_rounded_to_16_bits(adds):
    x, matrix = draw(128, 600, dtype=torch.bfloat16), matrix_of(37, 600, torch.bfloat16, bias=True)
    arguments = x, matrix, draw(128, 37) if adds else None, 0.5
    expected = reference.project(*widened(arguments))
    assert (tuned.project(*arguments) - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "width"), [(1, 2100), (4, 96), (65, 96)])
def test_head_and_gate_up(dtype, tokens, width):
    hidden, norm = draw(tokens, width, scale=300), draw(width, dtype=dtype)
    matrix = matrix_of(2 * 43, width, dtype, width**-0.5, bias=True)
    calls = {"gate_up": (matrix, EPS), "head": (matrix, EPS, 0.25)}
    # A CPU has no product from 16 bits to float32.
    for name in calls if tokens <= SMALL_BATCH or DEVICE == "cuda" else ["gate_up"]:
        arguments = (hidden, norm, *calls[name])
        expected = getattr(reference, name)(*widened(arguments))
        assert_near(getattr(tuned, name)(*arguments), expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("head_norms", [False, True])
@pytest.mark.parametrize(
    ("decodes", "chunks", "width"), [([13], [], 18), ([17, 0], [], 32), ([3], [(2, 64)], 24)]
)
def test_qkv_writes_only_the_new_rows_of_the_cache(dtype, head_norms, decodes, chunks, width):
    (batch, pages), angles = batch_of(decodes, chunks), draw(80, width // 2)
    norms = tuple(draw(width, dtype=dtype) for _ in range(2)) if head_norms else None
    arguments = (
        *(draw(len(batch.tokens), 80), draw(80, dtype=dtype)),
        *(matrix_of((3 + 2 * 2) * width, 80, dtype, 0.1, bias=True), norms, EPS),
        *(torch.cat([angles.cos(), angles.sin()], 1), batch),
        *(draw(pages, 2, PAGE_TOKENS, width, dtype=dtype) for _ in range(2)),
    )
    wide = widened(arguments)
    assert_near(tuned.qkv(*arguments), reference.qkv(*wide), dtype)
    for found, expected in zip(arguments[-2:], wide[-2:], strict=True):
        assert_near(found, expected, dtype)


@pytest.mark.parametrize("dtype", [*DTYPES, pytest.param(torch.float32, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("decodes", "chunks", "size", "window", "heads", "group", "skipped", "width"),
    [
        ([0], [], 1, 0, 4, 2, 0, 64),
        ([300, 17], [], 8, 0, 4, 3, 2, 24),
        ([400], [], 1, 100, 2, 4, 1, 16),
        ([2000, 0], [], 2, 0, 5, 3, 1, 128),
        ([2100], [], 1, 0, 2, 2, 0, 16),
        ([255], [], 1, 0, 5, 3, 1, 128),
        ([1024], [], 1, 0, 6, 7, 3, 72),
        ([700], [], 1, 0, 4, 2, 0, 256),
        ([900], [], 1, 200, 2, 2, 0, 200),
        ([2047], [], 1, 0, 5, 3, 1, 96),
        ([3000], [], 1, 300, 2, 2, 0, 16),
        ([2200], [], 1, 2050, 1, 1, 0, 16),
        ([1500], [], 1, 700, 2, 2, 0, 80),
        (list(range(0, 256, 8)), [], 32, 0, 3, 3, 0, 32),
        ([], [(0, 80), (0, 80)], 192, 0, 4, 3, 2, 24),
        ([30], [(100, 144)], 145, 9, 2, 2, 0, 128),
        ([200, 5], [(15 + n, 1 + n) for n in range(7)], 65, 0, 1, 1, 0, 16),
    ],
)
def test_attend_reads_only_the_live_context(
    dtype, decodes, chunks, size, window, heads, group, skipped, width
):
    (batch, pages), kv_heads = batch_of(decodes, chunks, size), (skipped + heads - 1) // group + 1
    live = torch.zeros(pages, 1, PAGE_TOKENS, 1, dtype=torch.bool)
    for slot, (position, count) in enumerate([*((at, 1) for at in decodes), *chunks], 1):
        seen = torch.arange(max(0, position - window + 1) if window else 0, position + count)
        live[batch.page_table.cpu()[slot, seen // PAGE_TOKENS], 0, seen % PAGE_TOKENS] = True
    keys, values = (
        draw(pages, kv_heads, PAGE_TOKENS, width, dtype=dtype).where(live.to(DEVICE), torch.nan)
        for _ in range(2)
    )
    queries = draw(size, heads, width, dtype=dtype, scale=2)
    arguments = queries, keys, values, batch, width**-0.5, window, group, skipped
    real = batch.slots > 0
    # Both sides round at every step in float32, which is judged as float16 is.
    judged = torch.float16 if dtype == torch.float32 else dtype
    assert_near(tuned.attend(*arguments)[real], reference.attend(*widened(arguments))[real], judged)
    assert not batch.arrivals.any()


@pytest.mark.parametrize("kernels", [tuned, reference])
def test_adjust_against_arithmetic(kernels):
    own = {ops.ADJUSTS: 1, ops.REPETITION: 2, ops.PRESENCE: 0.5, ops.FREQUENCY: 0.25}
    slots, settings = settings_of(own | {ops.ENDS_FROM: 9}, {})
    logits = torch.tensor([[4.0, -4, 4, 4, 4, 4]] * 2, device=DEVICE)
    # Tokens 30 to 35: unseen, in the prompt, new 3 times, both, biased, and not allowed.
    counts = integers([[0, 1, 6, 3, 0, 0]] * 3)
    bias = torch.tensor([[0, 0, 0, 0, 7.0, 0]] * 3, device=DEVICE)
    # Tokens 31 and 32 are end tokens.
    tables = counts, bias, integers([[-1, 7]] * 3), integers([[-(2**31), 1]] * 3)
    found = kernels.adjust(logits, 30, slots, settings, *tables, integers([9] * 3))
    assert found.tolist() == [[4, -8, 0.75, 1.25, 11, -torch.inf], logits[1].tolist()]
    early = kernels.adjust(logits, 30, slots, settings, *tables, integers([8] * 3))
    assert early.tolist() == [[4, -torch.inf, -torch.inf, 1.25, 11, -torch.inf], logits[1].tolist()]


def cut(temperature, top_k, top_p, min_p=0.0):
    return {ops.TEMPERATURE: temperature, ops.TOP_K: top_k, ops.TOP_P: top_p, ops.MIN_P: min_p}


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.0, 50, 1.0), (0.7, 3000, 0.9), (0.6, 40, 0.5), (3.0, 2900, 0.99), (1e-3, 9999, 1e-6)],
)
def test_threshold_keeps_the_same_tokens(temperature, top_k, top_p):
    logits = (draw(2, 3000, scale=3) - torch.tensor([[0.0], [40.0]], device=DEVICE)).half().float()
    settings = settings_of(*[cut(temperature, top_k, top_p)] * 2)
    assert torch.equal(tuned.threshold(logits, *settings), reference.threshold(logits, *settings))


def test_each_row_has_its_own_cut_or_none():
    logits = draw(3, 3000, scale=3).half().float()
    settings = settings_of(cut(1.0, 7, 1.0), {}, cut(2.0, 3000, 1.0, min_p=0.1))
    chances = (logits[2] / 2).softmax(0)
    for kernels in (tuned, reference):
        kept = (logits >= kernels.threshold(logits, *settings)[:, None]).sum(1)
        assert kept.tolist() == [7, 3000, (chances >= 0.1 * chances.max()).sum()]


def test_threshold_admits_no_more_than_float16_ties():
    logits, settings = draw(2, 3000, scale=3), settings_of(*[cut(1.0, 20, 1.0)] * 2)
    gap = reference.threshold(logits, *settings) - tuned.threshold(logits, *settings)
    assert ((gap >= 0) & (gap < 2**-7)).all()


@pytest.mark.parametrize("draws", [False, True])
def test_best_token_draws_the_same_noise(draws):
    logits = draw(8, 2500)
    logits[0, [2400, 700]] = 5
    floor, keys = (draw(8), 2**32 - 1 - torch.arange(9, device=DEVICE)) if draws else (None, None)
    slots, settings = settings_of(*({ops.TEMPERATURE: row / 2} for row in range(8)))
    arguments = logits, 1000, floor, slots, settings, keys, integers(range(3, 30, 3))
    torch.testing.assert_close(tuned.best_token(*arguments), reference.best_token(*arguments))


@pytest.mark.parametrize("kernels", [tuned, reference])
def test_advance_takes_the_best_rank_and_flags_nan(kernels):
    logits = torch.tensor([[1, 2, 5, 0, 3, 1], [4, 0, 1, 4, 0, 4], [0, 1, 0, torch.nan, 9, 0]])
    tokens, positions, chosen = integers([0] * 4), integers([0, 4, 5, 6]), integers([0] * 3)
    slots, settings = settings_of({}, {}, {})
    candidates = [
        kernels.best_token(shard, 2 * rank, None, slots, settings, None, positions)
        for rank, shard in enumerate(logits.to(DEVICE).split(2, dim=1))
    ]
    kernels.advance(torch.stack(candidates), slots, tokens, positions, chosen)
    assert tokens[1:].tolist() == chosen.tolist() == [2, 0, -1]
    assert positions.tolist() == [0, 5, 6, 7]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kernels", [tuned, reference])
@pytest.mark.parametrize(("decodes", "chunks"), [([13], []), ([3], [(2, 64)])])
def test_an_fp8_cache_holds_scaled_and_clamped_heads(dtype, kernels, decodes, chunks):
    (batch, pages), angles = batch_of(decodes, chunks), draw(80, 8)
    rotation, scales = torch.cat([angles.cos(), angles.sin()], 1), CacheScales(0.05, 0.003)
    inputs = draw(len(batch.tokens), 40), None, matrix_of(64, 40, dtype, 0.15), None, EPS, rotation
    wide = [torch.zeros(pages, 1, PAGE_TOKENS, 16, device=DEVICE) for _ in scales]
    cache = [each.to(torch.float8_e4m3fn) for each in wide]
    queries = kernels.qkv(*inputs, batch, *cache, scales)
    assert_near(queries, reference.qkv(*widened(inputs), batch, *wide), dtype)
    assert cache[1].float().abs().max() == 448
    for found, unrounded, scale in zip(cache, wide, scales, strict=True):
        expected = (unrounded / scale).clamp(-448, 448)
        # Half of e4m3's step, and the rounding of the projection itself.
        slack = 4 * torch.finfo(dtype).eps / scale
        torch.testing.assert_close(found.float(), expected, rtol=2**-4, atol=slack)
