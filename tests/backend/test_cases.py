"""The faulty cases that the backend repairs, with one argument changed, for 200 calls."""

import contextlib
import io
import re

import pytest
from checker.runs.judging import CASES, assert_judged, run_case
from rank_pool import on_ranks

LOOP = re.compile(r"for (\w) in (range\(\d+\)|\([\d., ]+\))")
COMPILE = re.compile(r"(torch\.compile\(.*?)\)")


def repaired(case, device):
    text, loops = LOOP.subn(r"for \1 in map(float, range(200))", (CASES / case).read_text())
    settings = "backend='graphfence'"
    if device == "cuda" and case.startswith("cpu"):
        text = "import torch; torch.set_default_device('cuda')\n" + text
        settings += ", mode='reduce-overhead'"
    text, compilations = COMPILE.subn(rf"\1, {settings})", text)
    assert (loops, compilations) == (1, 1)
    return text


def outcome(path):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return run_case(path), output.getvalue()


def on_gpu(case):
    return pytest.param(case, "cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("case", "device"),
    [
        ("cpu/inductor_wait_on_view_bad.py", "cpu"),
        ("cpu/inductor_graph_break_bad.py", "cpu"),
        ("cpu/compiled_no_wait_bad.py", "cpu"),
        on_gpu("cpu/inductor_wait_on_view_bad.py"),
        on_gpu("cpu/inductor_graph_break_bad.py"),
        on_gpu("cuda/wait_on_copy_bad.py"),
        on_gpu("cuda/captured_graph_break_bad.py"),
    ],
)
def test_a_repaired_case_is_clean_and_right_in_every_call(case, device, tmp_path):
    path = tmp_path / device / "case.py"
    path.parent.mkdir()
    path.write_text(repaired(case, device))
    for report, output in on_ranks(outcome, path, device=device):
        assert_judged(report, ())
        assert "correct=True" in output
        assert (report.coverage.replays >= 2 * 198) == (device == "cuda")
