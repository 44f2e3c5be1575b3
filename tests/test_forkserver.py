"""A forked test process cannot be told from a fresh one by anything that the tests rely on."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(
    not hasattr(subprocess._fork_exec, "__func__"), reason="the fork server is off"
)

PROGRAM = """# May be forked.
import json, os, sys, psutil
torch = sys.modules.get("torch")
seen = [os.getppid(), os.getcwd(), sys.argv, input(), psutil.Process().environ()["WORD"]]
print(json.dumps([seen, torch and torch.rand(2).tolist()]))
sys.exit(7)
"""


def test_a_process_is_forked_unless_its_environment_would_change_an_import(tmp_path):
    def draw(**variables):
        done = subprocess.run(
            [sys.executable, "-c", PROGRAM, "argument"],
            env={**os.environ, "WORD": "own", **variables},
            cwd=tmp_path,
            input=b"typed\n",
            capture_output=True,
        )
        seen, drawn = json.loads(done.stdout)
        assert seen == [os.getpid(), str(tmp_path), ["-c", "argument"], "typed", "own"]
        assert done.returncode == 7
        return drawn

    assert draw(OMP_NUM_THREADS="17") is None
    # Unseeded ranks must not draw the same weights.
    assert draw() != draw()
