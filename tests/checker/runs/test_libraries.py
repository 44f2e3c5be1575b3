"""Programs built on other people's libraries are clean, and compute what they do unchecked."""

import os
import runpy
from pathlib import Path

import pytest
from checker.runs.judging import assert_judged, report_of
from rank_pool import DEVICES, on_ranks

BENCHMARK = Path(__file__).parents[3] / "benchmarks" / "check_libraries.py"
TRAINING = ["ddp", "fsdp2_checkpointed", "trainer", "accelerate", "pipelining"]
COMPILED = [*TRAINING, "transformers_tp"]


def both_ways(name, device):
    # These libraries take the local rank for the index of a GPU, and the ranks may share one.
    run, checked = runpy.run_path(str(BENCHMARK))["run"], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_RANK", "0" if device == "cuda" else os.environ["LOCAL_RANK"])
        report = report_of(lambda: checked.extend(run(name, 32, device, 3)[0]), "", device, True)
        return report, checked, run(name, 32, device, 3)[0]


@pytest.mark.parametrize("name", [*TRAINING, "transformers_tp", "checkpoint"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_library_is_clean_and_unchanged(name, device):
    for report, checked, unchecked in on_ranks(both_ways, name, device, device=device):
        assert_judged(report, ())
        assert len(checked) == 3 and checked == unchecked
        assert report.coverage.collectives > 12


@pytest.mark.parametrize("name", COMPILED)
@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_a_compiled_library_is_clean_and_unchanged(name, device):
    for report, checked, unchecked in on_ranks(
        both_ways, f"{name}-compiled", device, device=device
    ):
        assert_judged(report, ())
        assert len(checked) == 3 and checked == unchecked
        assert report.coverage.kernels
