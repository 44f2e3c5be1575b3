"""Sinks, several decodes of one sequence, and exact attention, against a plain softmax."""

from dataclasses import replace

import pytest
import torch
from inference.kernels.test_tuned import assert_near, batch_of
from tensor_cores import ordered_dot

from graphfence.inference.kernels.attention import reference as reference_attention
from graphfence.inference.kernels.attention.ops import UNSCALED, CacheScales
from graphfence.inference.kernels.batch import PAGE_TOKENS, Batch

tuned = pytest.importorskip("graphfence.inference.kernels.tuned")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter has no bfloat16.
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16


class Sequence:
    """One sequence's queries, keys and values, and the answer in float64."""

    def __init__(self, length, heads, group, width, window, sinks, dtype, device, scales=None):
        torch.manual_seed(length)
        self.window, self.group, self.device = window, group, device
        self.queries = (2 * torch.randn(length, heads, width)).to(dtype)
        self.keys, self.values = torch.randn(2, length, heads // group, width).to(dtype)
        self.scales = scales or UNSCALED
        if scales:
            self.keys, self.values = (
                (rows / scale).to(torch.float8_e4m3fn)
                for rows, scale in zip((self.keys, self.values), scales, strict=True)
            )
        self.sinks = (torch.randn(heads) * 3 + 2).to(dtype) if sinks else None
        keys, values = (x.double().repeat_interleave(group, 1) for x in (self.keys, self.values))
        keys, values = keys * self.scales.keys, values * self.scales.values
        scores = torch.einsum("qhw,khw->hqk", self.queries.double(), keys) * width**-0.5
        age = torch.arange(length)[:, None] - torch.arange(length)
        weights = scores.exp() * ((age >= 0) & (age < (window or length)))
        total = weights.sum(2, keepdim=True)
        if sinks:
            total += self.sinks.double().exp()[:, None, None]
        self.expected = torch.einsum("hqk,khw->qhw", weights / total, values)

    def attend(self, attend, tokens, decoded, heads=None, size=0, exact=False):
        """For a range of tokens and of heads. The rows that none of those sees hold NaN."""
        length, all_heads, width = self.queries.shape
        heads = heads or range(all_heads)
        kv = slice(heads[0] // self.group, heads[-1] // self.group + 1)
        pages = -(-length // PAGE_TOKENS)
        oldest = max(0, tokens[0] - self.window + 1) if self.window else 0
        caches = []
        for rows in (self.keys[:, kv], self.values[:, kv]):
            cache = torch.full(((pages + 1) * PAGE_TOKENS, *rows.shape[1:]), torch.nan).to(rows)
            cache[PAGE_TOKENS:][oldest : tokens.stop] = rows[oldest : tokens.stop]
            caches.append(cache.unflatten(0, (-1, PAGE_TOKENS)).transpose(1, 2).contiguous())
        padding = [0] * (size - len(tokens))
        table = [[0] * (pages + 16), *[[*range(1, pages + 1), *[0] * 16]] * 64]
        batch = Batch(
            *([0] * len(tokens) + padding, [*tokens, *padding], [1] * len(tokens) + padding),
            [PAGE_TOKENS + position for position in tokens] + padding,
            [len(tokens), 0] if decoded else [0, 1, 0, len(tokens)],
            *(table, [0] * 1024, (table[1] + [0] * 32)[: 32 if length <= 512 else 129]),
        )
        like = {"dtype": torch.int32, "device": self.device}
        batch = replace(
            batch, **{n: torch.tensor(getattr(batch, n), **like) for n in Batch.__slots__[:-1]}
        )
        queries = self.queries[[*tokens, *padding], heads.start : heads.stop]
        sinks = None if self.sinks is None else self.sinks[heads.start : heads.stop].to(self.device)
        found = attend(
            *(x.to(self.device) for x in (queries, *caches)),
            *(batch, width**-0.5, self.window, self.group, heads.start % self.group, sinks, exact),
            cache_scales=self.scales,
        )
        assert not batch.arrivals.any()
        found = found[: len(tokens)].unflatten(1, (-1, width)).cpu()
        expected = self.expected[tokens.start : tokens.stop, heads.start : heads.stop]
        error = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
        least = 1e-12 if found.dtype == torch.float64 else 4e-6
        assert error.max() < max(4 * torch.finfo(found.dtype).eps, least)
        return found


KINDS = [
    pytest.param(reference_attention.attend, torch.float32, "cpu", id="reference"),
    pytest.param(tuned.attend, HALF, DEVICE, id="tuned"),
]


@pytest.mark.parametrize(("attend", "dtype", "device"), KINDS)
@pytest.mark.parametrize(
    ("width", "window", "sinks"), [(64, 0, True), (80, 130, True), (256, 0, False)]
)
def test_every_kernel_counts_a_sink_once(attend, dtype, device, width, window, sinks):
    if dtype == torch.float32 and width == 256:
        # The rounding of so long a sum follows the processor's BLAS, and would decide the test.
        dtype = torch.float64
    sequence = Sequence(300, 4, 2, width, window, sinks, dtype, device)
    sequence.attend(attend, range(299, 300), True, range(1, 4))
    sequence.attend(attend, range(1), True)
    sequence.attend(attend, range(290, 292), True, range(1, 3), size=8)
    sequence.attend(attend, range(200, 230), False, range(1, 3), size=128)


@pytest.mark.parametrize(("attend", "dtype", "device"), KINDS)
@pytest.mark.parametrize(("first", "count"), [(0, 16), (250, 12)])
def test_a_decode_sees_the_earlier_decodes_of_its_sequence(attend, dtype, device, first, count):
    sequence = Sequence(270, 2, 2, 32, 0, False, dtype, device)
    sequence.attend(attend, range(first, first + count), True, size=16)


@pytest.mark.parametrize(("attend", "dtype", "device"), KINDS)
@pytest.mark.parametrize(("width", "window", "sinks"), [(64, 0, False), (80, 150, True)])
@ordered_dot()
def test_exact_attention_has_one_answer(attend, dtype, device, width, window, sinks):
    sequence = Sequence(280, 6, 3, width, window, sinks, dtype, device)
    prefilled = sequence.attend(attend, range(180, 280), False, size=128, exact=True)
    for tokens, decoded, heads, size in [
        (range(279, 280), True, range(6), 1),
        (range(254, 258), True, range(2, 4), 8),
        (range(240, 258), True, range(5, 6), 32),
        (range(191, 260), False, range(1, 3), 128),
    ]:
        found = sequence.attend(attend, tokens, decoded, heads, size, exact=True)
        expected = prefilled[tokens.start - 180 : tokens.stop - 180, heads.start : heads.stop]
        assert torch.equal(found, expected)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("scales", [None, CacheScales(0.02, 0.013)])
@ordered_dot()
def test_heads_of_512_have_tiles_of_their_own(scales, exact):
    sequence = Sequence(170, 2, 2, 512, 0, False, HALF, DEVICE, scales)
    decoded = sequence.attend(tuned.attend, range(169, 170), True, exact=exact)
    prefilled = sequence.attend(tuned.attend, range(165, 170), False, size=128, exact=exact)
    assert not exact or torch.equal(decoded[-1], prefilled[-1])


@pytest.mark.parametrize(
    ("length", "window"), [(2330, 0), (2330, 200), pytest.param(4500, 0, marks=pytest.mark.gpu)]
)
@ordered_dot()
def test_exact_attention_has_one_answer_where_segments_have_several_tiles(length, window):
    sequence = Sequence(length, 1, 1, 16, window, True, HALF, DEVICE)
    last = range(length - 40, length)
    prefilled = sequence.attend(tuned.attend, last, False, size=128, exact=True)
    # The first has many programs for a token, the second a few, and the third one.
    for count in (1, 3, 17) if window or DEVICE == "cuda" else (1,):
        found = sequence.attend(tuned.attend, last[-count:], True, size=count, exact=True)
        assert torch.equal(found, prefilled[-count:])


@pytest.mark.parametrize(("attend", "dtype", "device"), KINDS)
@pytest.mark.parametrize("exact", [False, True])
@ordered_dot()
def test_every_kernel_reads_an_fp8_cache_with_its_scales(attend, dtype, device, exact):
    sequence = Sequence(150, 4, 2, 32, 0, True, dtype, device, CacheScales(0.02, 0.013))
    found = [
        sequence.attend(attend, range(149, 150), True, exact=exact),
        sequence.attend(attend, range(148, 150), True, size=8, exact=exact),
        sequence.attend(attend, range(130, 150), False, size=128, exact=exact),
    ]
    assert not exact or all(torch.equal(each[-1], found[0][-1]) for each in found)


USUAL_HEADS = [(64, 0, True), (64, 256, True), (128, 0, False), (128, 300, False)]
USUAL_HEADS += [(256, 0, False), (256, 270, True)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "scales"),
    [(torch.bfloat16, None), (torch.float16, None), (torch.bfloat16, CacheScales(0.02, 0.013))],
)
@pytest.mark.parametrize(("width", "window", "sinks"), USUAL_HEADS)
def test_a_chunk_reads_only_what_its_tokens_see(width, window, sinks, dtype, scales):
    """On Hopper, these widths have a kernel of their own."""
    sequence = Sequence(900, 4, 2, width, window, sinks, dtype, DEVICE, scales)
    for first, stop in [(0, 1), (0, 128), (128, 193), (645, 773), (767, 895), (899, 900)]:
        sequence.attend(tuned.attend, range(first, stop), False, range(1, 4), size=128)


@pytest.mark.gpu
@pytest.mark.parametrize("cached", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize(("width", "window", "sinks"), USUAL_HEADS)
def test_a_step_of_many_prompts_has_the_same_bits_every_time(width, window, sinks, cached):
    """There are more blocks of queries than programs, so some use their buffers for a second."""
    torch.manual_seed(0)
    chunks = [(3000, 700), (0, 129), (17, 1), *((97 * n, 11 * n) for n in range(1, 14))]
    batch, pages = batch_of([5, 700], chunks, 2048)
    keys, values = torch.randn(2, pages, 4, PAGE_TOKENS, width, device=DEVICE).to(cached)
    queries = (2 * torch.randn(2048, 32, width, device=DEVICE)).to(HALF)
    sinks = torch.randn(32, device=DEVICE).to(HALF) if sinks else None
    arguments, live = (batch, width**-0.5, window, 8, 0, sinks), batch.slots > 0
    found = [tuned.attend(queries, keys, values, *arguments)[live] for _ in range(10)]
    assert all(torch.equal(each, found[0]) for each in found)
    expected = reference_attention.attend(queries.float(), keys.float(), values.float(), *arguments)
    assert_near(*(x.unflatten(1, (32, width)) for x in (found[0], expected[live])), HALF)


@pytest.mark.gpu
@pytest.mark.parametrize("prefills", [False, True])
def test_an_fp8_cache_of_100_000_tokens_is_summed_in_float32(prefills):
    """The values have a mean of 1, so an accumulator of few bits would stop growing."""
    torch.manual_seed(0)
    batch, pages = batch_of([], [(99_900, 100)], 128) if prefills else batch_of([99_999])
    keys, values = (
        (torch.randn(pages, 1, PAGE_TOKENS, 128, device="cuda") + mean).to(torch.float8_e4m3fn)
        for mean in (0, 1)
    )
    queries = torch.randn(len(batch.tokens), 4, 128, device="cuda").bfloat16()
    arguments = keys, values, batch, 128**-0.5, 0, 4, 0
    found = tuned.attend(queries, *arguments)[:100].float()
    expected = reference_attention.attend(queries.float(), *arguments)[:100]
    error = ((found - expected).norm(dim=1) / expected.norm(dim=1)).max()
    print(f"relative error: {error:.1e}")
    assert error < torch.finfo(torch.bfloat16).eps / 2
