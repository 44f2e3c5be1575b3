"""Putting the ranks' pieces together, on recordings made by slicing known tensors."""

import pytest
import torch

from graphfence.parity.scripts.matching import compare_runs
from graphfence.parity.scripts.overrides import compile_arguments
from graphfence.parity.scripts.records import RankRecording, Record, Summary
from graphfence.parity.scripts.samples import take_sample
from graphfence.parity.scripts.series import RecordedRun
from graphfence.parity.scripts.tolerances import Tolerances, measure_noise


def seeded(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def run(pieces, kind="output", dtype="float32"):
    samples = map(take_sample, pieces)
    entries = ([(Record(kind, 0, "model", shape=each.shape), each)] for each in samples)
    return RecordedRun([RankRecording(Summary(dtype=dtype), each) for each in entries])


def verdict(pieces, whole, kind="output"):
    reference = run([whole], kind)
    comparison = compare_runs(run(pieces, kind), reference, Tolerances(reference))
    if comparison.unmatched:
        return "unmatched"
    return "differs" if comparison.differences else "agrees"


LAYOUTS = {
    "replicas": lambda t: [t, t],
    "rows": lambda t: t.chunk(2),
    "uneven columns": lambda t: t.tensor_split(5, dim=1),
    "interleaved": lambda t: [t[0::3], t[1::3], t[2::3]],
    "fused sections": lambda t: [torch.cat(t.chunk(6)[rank::2]) for rank in range(2)],
    "zigzag": lambda t: [torch.cat(t.chunk(4)[::3]), torch.cat(t.chunk(4)[1:3])],
    "rows, each on two ranks": lambda t: [t.chunk(2)[rank // 2] for rank in range(4)],
}


@pytest.mark.parametrize("shape", [(12, 10), (360, 250)], ids=["whole", "sampled"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_agrees_until_one_row_or_column_is_wrong(layout, shape):
    whole = seeded(*shape)
    pieces = [piece.clone() for piece in LAYOUTS[layout](whole)]
    assert verdict(pieces, whole) == "agrees"
    pieces[-1].select(int("columns" in layout), 1).mul_(1.1)
    assert verdict(pieces, whole) == "differs"


def test_pieces_that_do_not_make_up_the_reference_are_listed():
    whole = seeded(12, 10)
    assert verdict([whole[:5], whole[5:10]], whole) == "unmatched"


def test_one_slice_on_every_rank_is_not_a_split():
    whole = seeded(12, 10)
    assert verdict([whole[:6], whole[:6]], whole) == "differs"


@pytest.mark.parametrize("kind", ["output", "gradient"])
def test_partial_sums_that_nothing_adds_up_differ(kind):
    parts = seeded(2, 6, 4)
    assert verdict(parts, parts.sum(0), kind) == "differs"


@pytest.mark.parametrize(
    ("whole", "expected"), [(2.5, "agrees"), (5.0, "agrees"), (10.0, "differs"), (2.0, "unmatched")]
)
def test_a_loss_may_be_a_mean_or_a_sum(whole, expected):
    assert verdict(torch.tensor([1.5, 3.5]), torch.tensor(whole), "loss") == expected


def test_equal_scalar_outputs_are_copies_and_not_terms():
    assert verdict(torch.tensor([1.25, 1.25]), torch.tensor(2.5)) == "differs"


def test_a_sample_stays_small_and_reaches_every_row_and_column():
    sample = take_sample(torch.arange(2000.0 * 1000).view(2000, 1000))
    assert sum(part.numel() for part in sample.parts) <= 2**16
    assert len((sample.parts[0] // 1000).unique()) == 2000
    assert len((sample.parts[1] % 1000).unique()) == 1000


@pytest.mark.parametrize(
    ("dtype", "noise", "tolerance"),
    [("float32", 0.0, 1e-4), ("float32", 0.001, 0.003), ("bfloat16", 0.001, 2**-6)],
)
def test_the_tolerance_is_the_dtypes_or_three_times_the_noise(dtype, noise, tolerance):
    reference, perturbed = (run([seeded(8) * (1 + each)], dtype=dtype) for each in (0, noise))
    (key,) = reference.series("output")
    assert measure_noise(reference, perturbed).of(key) == pytest.approx(tolerance, rel=1e-3)


@pytest.mark.parametrize(
    ("given", "mode", "expected"),
    [
        ({"mode": "reduce-overhead", "dynamic": True}, "compile", {"dynamic": True}),
        ({"mode": "max-autotune"}, "compile", {"mode": "max-autotune-no-cudagraphs"}),
        ({}, "reduce-overhead", {"mode": "reduce-overhead", "options": None}),
        (
            {"options": {"a": 1}},
            "reduce-overhead",
            {"options": {"a": 1, "triton.cudagraphs": True}},
        ),
    ],
)
def test_a_mode_changes_only_the_cuda_graphs_of_what_the_script_asked_for(given, mode, expected):
    assert compile_arguments(given, mode) == expected
