"""The interpreter runs no inline assembly and has no shared memory, so these tests compile."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

TRITON = pytest.importorskip("triton").__version__
GLUON = TRITON.startswith(("3.6.", "3.7."))
ON_OUR_TRITON = pytest.mark.skipif(
    not TRITON.startswith("3.7."), reason="other releases of Triton allocate registers differently"
)
ORDINARY = {"_locate", "_adjust", "_dequantize"}
CARDS = [(90, 227), (89, 99), (80, 163)]


def compiled(capability, kib, cases):
    """What the steps in `cases` would launch on a card with so much shared memory."""
    command = sys.executable, Path(__file__).with_name("compile_for.py"), str(capability), str(kib)
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output([*command, *cases], env=environment))


@pytest.mark.parametrize(
    ("capability", "kib", "cases"),
    [
        (90, 227, ["1b,3,1,bfloat16", "1b,3,16,bfloat16", "8b,1,64,bfloat16", "8b,8,128,bfloat16"]),
        (86, 99, ["1b,1,8,bfloat16", "8b,8,128,bfloat16"]),
    ],
)
def test_a_step_fits_the_card_and_only_hopper_launches_early(capability, kib, cases):
    launches = compiled(capability, kib, cases)
    names = {kernel["name"] for kernel in launches}
    prefill = "_attend_prefill_on_hopper" if capability == 90 and GLUON else "_attend_prefill"
    assert {"_qkv", "_attend_decode", prefill, "_gate_up", "_project"} <= names
    for kernel in launches:
        assert kernel["shared"] <= kib * 1024, kernel
        assert kernel["waits"] == (capability >= 90 and kernel["name"] not in ORDINARY), kernel
        assert kernel["early"] == kernel["waits"], kernel


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "kib"), [(90, 227), (86, 99)])
def test_the_kernels_of_other_families_fit_the_card(capability, kib):
    models = ["30b-a3b,1,{},bfloat16", "gpt-oss-20b,4,{},bfloat16,mxfp4"]
    models += ["olmo3-7b,3,{},bfloat16", "gemma3-12b,4,{},bfloat16"]
    cases = [model.format(size) for model in models for size in (1, 8, 512)]
    cases += ["30b-a3b,1,8,exact", "gpt-oss-20b,4,512,exact,mxfp4", "olmo3-7b,3,1,exact"]
    cases += ["30b-a3b,8,8,bfloat16,lossless"]
    launches = compiled(capability, kib, [*cases, "30b-a3b,8,8,float32"])
    own = {"_expert_gate_up", "_expert_project", "_gemm", "_head_squares"}
    assert own <= {kernel["name"] for kernel in launches}
    for kernel in launches:
        assert kernel["shared"] <= kib * 1024, kernel
        assert kernel["waits"] == (capability >= 90 and kernel["name"] not in ORDINARY), kernel
        assert not (kernel["spills"] and kernel["name"] in own and capability >= 90), kernel


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "kib"), CARDS)
def test_the_kernels_of_a_delta_net_fit_the_card(capability, kib):
    cases = ["qwen3.5-9b,1,1,bfloat16", "qwen3.5-27b,5,512,bfloat16"]
    if capability == 90:
        cases += [f"qwen3.5-9b,{ranks},{size},exact" for ranks, size in ((1, 1), (3, 128))]
        cases += ["qwen3.5-9b,4,128,float16"]
    launches = compiled(capability, kib, cases)
    own = [kernel for kernel in launches if kernel["name"].startswith("_delta_")]
    names = [kernel["name"] for kernel in own]
    assert set(names) == {"_delta_scan", "_delta_solve", "_delta_carry", "_delta_normalize"}
    # The scan is compiled for each model and dtype, but not again for another shard or batch, or
    # for `--exact`. That is why a prefill has the bits of a decode on any number of ranks.
    assert names.count("_delta_scan") == 2 + (capability == 90)
    for kernel in own:
        assert kernel["shared"] <= kib * 1024 and not kernel["overlaps"], kernel
        assert kernel["early"] == kernel["waits"] == (capability >= 90), kernel
        assert not (kernel["spills"] and kernel["name"] == "_delta_scan"), kernel


@pytest.mark.slow
@ON_OUR_TRITON
@pytest.mark.parametrize(("capability", "kib"), CARDS)
@pytest.mark.parametrize(
    "cases",
    [
        [f"8b,1,{size},{kind}" for size in (1, 8, 64, 128) for kind in ("bfloat16", "exact")],
        [f"30b-a3b,1,{size},bfloat16" for size in (1, 8, 64, 512)],
        [f"gpt-oss-20b,1,{size},bfloat16,mxfp4" for size in (1, 8, 512)],
        [f"qwen3.5-9b,1,128,{dtype}" for dtype in ("bfloat16", "float16")],
        [f"gemma4-26b-a4b,1,{size},bfloat16" for size in (1, 8, 64, 128)],
        ["gemma4 full,1,128,bfloat16"],
        [f"glm-4.7-flash,1,{size},bfloat16" for size in (1, 128)],
    ],
    ids=lambda cases: cases[0].partition(",")[0],
)
def test_no_kernel_of_a_step_spills_a_register(capability, kib, cases):
    launches = compiled(capability, kib, cases)
    assert launches and [kernel for kernel in launches if kernel["spills"]] == []


@pytest.mark.slow
@ON_OUR_TRITON
@pytest.mark.parametrize(("capability", "kib"), CARDS[:2])
def test_no_kernel_of_a_step_in_fp8_spills_a_register(capability, kib):
    steps = [f"{model},1,{size},bfloat16" for model in ("8b", "30b-a3b") for size in (1, 8, 512)]
    cases = [f"{step},fp8 inputs,fp8 cache" for step in steps] + ["8b,1,128,exact,fp8 cache"]
    launches = compiled(capability, kib, cases)
    assert launches and [kernel for kernel in launches if kernel["spills"]] == []


@pytest.mark.parametrize("capability", [(9, 0), (9, 4), (11, 0)])
def test_an_amd_card_is_sent_nothing_of_nvidia_s_launch(capability, monkeypatch):
    from graphfence.inference.kernels.dependent_launch import launch_options

    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: capability)
    uncached, card = launch_options.__wrapped__, torch.device("cuda", 0)
    assert uncached(card) == {"PDL": True, "launch_pdl": True, "enable_fp_fusion": True}
    monkeypatch.setattr("torch.version.hip", "7.0")
    assert uncached(card) == {"PDL": False, "enable_fp_fusion": True}
