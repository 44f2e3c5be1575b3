"""The kernels on narrow weights, compiled for cards that are not here."""

import pytest
from inference.kernels.test_targets import compiled

KINDS = ("fp8", "blocks", "int8", "int4", "skewed", "scattered", "mxfp4", "lossless")
KINDS += ("fp8 inputs", "block inputs")
OURS = {"_qkv", "_gate_up", "_project", "_dequantize", "_gemm", "_prepare_inputs"}


def slow(capability, kib, *steps):
    cases = [f"{step},{kind}" for step in steps for kind in KINDS]
    return pytest.param(capability, kib, cases, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("capability", "kib", "cases"),
    [
        (90, 227, ["8b,1,1,bfloat16,int4", "8b,1,1,bfloat16,fp8", "8b,1,64,bfloat16,int8"]),
        slow(90, 227, *(f"8b,1,{size},bfloat16" for size in (1, 8, 64, 128)), "70b,1,1,bfloat16"),
        slow(89, 99, "8b,1,8,bfloat16", "8b,1,64,bfloat16"),
        slow(86, 99, "1b,3,1,bfloat16", "8b,1,16,bfloat16", "8b,1,64,bfloat16"),
        slow(80, 163, "8b,1,8,bfloat16", "8b,1,64,bfloat16"),
    ],
)
def test_they_fit_the_card_and_spill_no_register(capability, kib, cases):
    launches = [kernel for kernel in compiled(capability, kib, cases) if kernel["name"] in OURS]
    assert len(launches) >= 3 * len(cases)
    for kernel in launches:
        assert kernel["shared"] <= kib * 1024 and not kernel["spills"], kernel
        assert not kernel["overlaps"], kernel
