"""The interpreter runs no inline assembly and has no shared memory, so these tests compile."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("capability", "kib", "cases"),
    [(90, 227, ["1b,3,1,256", "1b,3,16,256", "8b,1,64,256"]), (86, 99, ["1b,1,8,256"])],
)
def test_a_step_fits_the_card_and_only_hopper_launches_early(capability, kib, cases):
    script = Path(__file__).with_name("compile_for.py")
    printed = subprocess.check_output(
        [sys.executable, script, str(capability), str(kib), *cases],
        env={**os.environ, "TRITON_INTERPRET": "0"},
    )
    launches = json.loads(printed)
    assert {"_qkv", "_attend_split", "_gate_up", "_project"} <= {k["name"] for k in launches}
    for kernel in launches:
        assert kernel["shared"] <= kib * 1024, kernel
        assert kernel["waits"] == (capability >= 90 and kernel["name"] != "_embed"), kernel
