"""Gemma 4's heads of 256 and 512 must fit into shared memory, which only a compiler can tell."""

import pytest
from inference.kernels.test_targets import CARDS, ORDINARY, compiled


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "kib"), CARDS)
def test_a_step_of_each_kind_of_layer_fits_the_card(capability, kib):
    cases = ["gemma4-26b-a4b,1,1,bfloat16", "gemma4 small,1,1,bfloat16"]
    cases += ["gemma4 full,1,128,bfloat16", "gemma4 small,3,128,exact"]
    cases += ["gemma4 full,1,128,bfloat16,fp8 cache"] * (capability >= 89)
    launches = compiled(capability, kib, cases)
    own = {"_apply_gate", "_soft_cap", "_rotate_and_cache", "_rms_norm", "_best_experts"}
    attention = {"_attend_batch_one", "_attend_decode", "_attend_prefill", "_attend_exactly"}
    assert own | attention <= {kernel["name"] for kernel in launches}
    for kernel in launches:
        assert kernel["shared"] <= kib * 1024, kernel
        assert kernel["waits"] == (capability >= 90 and kernel["name"] not in ORDINARY), kernel
        assert not (kernel["spills"] and kernel["name"] in own), kernel
