"""The delta net's ops on sequences that are cut up in many ways, against transformers'."""

import pytest
import torch
import torch.nn.functional as F
from checkpoints import relative_error
from transformers.models.qwen3_5 import modeling_qwen3_5 as theirs

from graphfence.inference.kernels.batch import QUERY_BLOCK_TOKENS, SMALL_BATCH
from graphfence.inference.kernels.recurrent.arguments import (
    DeltaNetState,
    DeltaNetWeights,
    ring_width,
)
from graphfence.inference.kernels.recurrent.reference import delta_rule_in_turn

EPS, DRAFTS, GROUP = 1e-6, 3, 2
GPU = torch.cuda.is_available()
# Triton's interpreter is slow, so it gets two heads in sizes that nothing divides.
KEY, VALUE = (128, 128) if GPU else (6, 35)


class Layer:
    """Value heads 1 and 2 of four, so the shard begins inside a group and has both key heads."""

    def __init__(self, kernels, dtype=torch.float32, exact=False, taps=4):
        self.op, self.device, self.exact = delta_rule_in_turn, "cpu", exact
        if kernels == "tuned":
            self.op = pytest.importorskip("graphfence.inference.kernels.recurrent.tuned").delta_rule
            self.device = "cuda" if GPU else "cpu"
        torch.manual_seed(0)
        self.weights = DeltaNetWeights(
            convolution=torch.randn(4 * KEY + 2 * VALUE, 1, taps).mul(0.5).to(dtype),
            log_rates=torch.tensor([-4.0, 0.0]),
            step_bias=torch.randn(2),
            head_norm=torch.randn(VALUE).to(dtype),
        )
        rings = 6, 2, taps + DRAFTS, ring_width(KEY, VALUE)
        # Whatever an entry held before must not matter.
        self.state = DeltaNetState(
            memory=torch.full((6, 2, KEY, VALUE), torch.nan, device=self.device),
            lengths=torch.full((6, 2), 7, dtype=torch.int32, device=self.device),
            inputs=torch.full(rings, torch.nan, device=self.device),
            table=torch.zeros((4, 8, 2), dtype=torch.int32, device=self.device),
        )

    def place(self, slot, entry, source=None, snapshots=()):
        pairs = torch.tensor([(entry, source or entry), *snapshots])
        self.state.table[slot].zero_()[: len(pairs)] = pairs

    def step(self, decodes=(), chunks=()):
        """Each is (slot, position, rows). Pads the batch as a GPU does, and gives their outputs."""
        spans, blocks = (*decodes, *chunks), []
        count = at = sum(len(rows) for _, _, rows in decodes)
        for _, _, rows in chunks:
            for before in range(0, len(rows), QUERY_BLOCK_TOKENS):
                blocks += [at + before, min(QUERY_BLOCK_TOKENS, len(rows) - before)]
            at += len(rows)
        padding = max(2, SMALL_BATCH + 1 - at) if chunks else 2
        rows = torch.cat([*(rows for _, _, rows in spans), text(padding) * torch.nan])
        slots = [slot for slot, _, rows in spans for _ in rows] + [0] * padding
        positions = [at + n for _, at, rows in spans for n in range(len(rows))] + [0] * padding
        places = (slots, positions, [count, len(blocks) // 2, *blocks])
        out = self.op(
            *(part.contiguous().to(self.device) for part in rows.tensor_split([-4], dim=1)),
            *self.state,
            [each.to(self.device) for each in self.weights],
            *(torch.tensor(each, dtype=torch.int32, device=self.device) for each in places),
            group=GROUP,
            skipped=1,
            eps=EPS,
            exact=self.exact,
        )
        return out[:at].float().cpu().split([len(rows) for _, _, rows in spans])

    def expected(self, rows):
        weights = DeltaNetWeights(*(each.float() for each in self.weights))
        channels, gate, strength, decay = rows.split([4 * KEY + 2 * VALUE, 2 * VALUE, 2, 2], dim=1)
        convolved = theirs.causal_conv1d_fn(
            channels.T[None], weights.convolution[:, 0], None, "silu"
        )
        parts = convolved.mT.split([2 * KEY, 2 * KEY, 2 * VALUE], dim=2)
        mixed, _ = theirs.torch_chunk_gated_delta_rule(
            *(each.unflatten(2, (2, -1)) for each in parts),
            g=-weights.log_rates.exp() * F.softplus(decay + weights.step_bias)[None],
            beta=strength.sigmoid()[None],
            use_qk_l2norm_in_kernel=True,
        )
        return F.rms_norm(mixed[0], (VALUE,), weights.head_norm, EPS).flatten(1) * F.silu(gate)


def text(length):
    return torch.randn(length, 4 * KEY + 4 * VALUE + 4)


def cases(*rest):
    """The tuned cases run in the interpreter here, and again on a GPU."""
    marks = [pytest.mark.gpu] if GPU else [pytest.mark.slow]
    return [pytest.param("tuned", *each, marks=marks) for each in rest]


@pytest.mark.parametrize(
    ("kernels", "dtype", "taps", "bound"),
    [
        ("reference", torch.float32, 4, 1e-5),
        ("reference", torch.float32, 1, 1e-5),
        *cases((torch.float32, 4, 1e-5), (torch.float16, 4, 1e-3), (torch.float16, 1, 1e-3)),
        pytest.param("tuned", torch.bfloat16, 4, 4e-3, marks=pytest.mark.gpu),
    ],
)
def test_chunks_drafts_and_snapshots_give_the_whole_sequences_output(kernels, dtype, taps, bound):
    layer = Layer(kernels, dtype, taps=taps)
    first, second, wrong = text(40), text(19), text(3)
    branches = [torch.cat([first[:length], text(2)]) for length in (16, 32)]
    layer.place(1, entry=3, snapshots=[(16, 4), (32, 5)])
    layer.place(2, entry=1)
    found = [*layer.step(chunks=[(2, 0, second[:1]), (1, 0, first[:2])])]
    found += layer.step([(2, 1, second[1:2])], [(1, 2, first[2:29])])
    # Two of the three drafts are rejected, and the snapshot that they wrote is written again.
    drafted = layer.step([(1, 29, torch.cat([first[29:31], wrong[:2]])), (2, 2, second[2:6])])
    found += [drafted[0][:2], drafted[1]]
    found += layer.step([(2, 6, second[6:7]), (1, 31, first[31:35])])
    found += layer.step([(1, 35, first[35:36])])
    ours = torch.cat([found[index] for index in (1, 3, 4, 7, 8)])
    assert relative_error(ours, layer.expected(first[:36])) < bound
    ours = torch.cat([found[index] for index in (0, 2, 5, 6)])
    assert relative_error(ours, layer.expected(second[:7])) < bound

    layer.place(2, entry=1, source=4)
    layer.place(3, entry=2, source=5)
    starts = layer.step(chunks=[(2, 16, branches[0][16:17]), (3, 32, branches[1][32:33])])
    ends = layer.step([(2, 17, branches[0][17:]), (3, 33, branches[1][33:])])
    for start, end, rows in zip(starts, ends, branches, strict=True):
        assert relative_error(torch.cat([start, end]), layer.expected(rows)[-2:]) < bound


@pytest.mark.parametrize(("kernels", "dtype"), cases((torch.float16,)))
def test_a_chunk_of_many_query_blocks_and_repeated_tokens(kernels, dtype):
    """Equal keys make the system of a page as far from the identity as it gets."""
    layer, rows = Layer(kernels, dtype), text(300)
    rows[100:160] = rows[100]
    layer.place(1, entry=1)
    found = [*layer.step(chunks=[(1, 0, rows[:5])]), *layer.step(chunks=[(1, 5, rows[5:])])]
    assert relative_error(torch.cat(found), layer.expected(rows)) < 1e-3


@pytest.mark.parametrize(
    ("kernels", "dtype"), [("reference", torch.float32), *cases((torch.float16,))]
)
def test_when_exact_a_prefill_has_the_bits_of_decodes(kernels, dtype):
    layer, rows = Layer(kernels, dtype, exact=True), text(9)
    for slot in (1, 2):
        layer.place(slot, entry=slot)
    [whole] = layer.step(chunks=[(1, 0, rows)])
    cuts = ((0, 1), (1, 5), (5, 6), (6, 9))
    pieces = [layer.step([(2, start, rows[start:stop])])[0] for start, stop in cuts]
    assert whole.isfinite().all() and torch.equal(torch.cat(pieces), whole)


@pytest.mark.parametrize(
    ("kernels", "dtype"), [("reference", torch.float32), *cases((torch.float16,))]
)
def test_padding_and_a_repeated_decode_change_nothing_and_a_wrong_state_gives_nan(kernels, dtype):
    layer, rows = Layer(kernels, dtype), text(6)
    layer.place(1, entry=1)
    layer.step(chunks=[(1, 0, rows[:3])])
    layer.step([(1, 3, rows[3:4])])
    [once] = layer.step([(1, 4, rows[4:])])
    before = [each.clone() for each in layer.state]
    layer.step()
    assert torch.equal(layer.step([(1, 4, rows[4:])])[0], once)
    torch.testing.assert_close(list(layer.state), before, rtol=0, atol=0, equal_nan=True)

    layer.place(2, entry=2)
    layer.place(3, entry=3)
    # The state is ahead of the first and too far behind the second, and the chunk's is at 7.
    found = layer.step([(1, 3, rows[3:4]), (2, 12, rows[:1])], [(3, 8, rows[:2])])
    assert all(each.isnan().all() for each in found)
