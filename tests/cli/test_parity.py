"""`graphfence parity`, as a user runs it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from processes import children, ended
from rank_pool import DEVICES
from typer.testing import CliRunner

from graphfence.cli.app import app
from graphfence.errors import InputError
from graphfence.parity.results import Outcome
from graphfence.parity.scripts.report import ScriptReport

PARITY = ["-m", "graphfence", "parity", "random:micro"]
PROGRAMS = Path(__file__).parents[1] / "parity" / "scripts" / "programs"
QUICK = ["--device", "cpu", "--modes", "eager"]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def run(tmp_path, *arguments):
    command = [sys.executable, *arguments, "--json", tmp_path / "out.json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=580)
    assert (tmp_path / "out.json").exists(), done.stderr
    return done, json.loads((tmp_path / "out.json").read_text())


def run_script(tmp_path, *arguments):
    command = [sys.executable, *PARITY[:-1], "--json", tmp_path / "out.json", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=580)
    assert (tmp_path / "out.json").exists(), done.stderr
    return done, json.loads((tmp_path / "out.json").read_text())


def test_rank_counts_that_divide_nothing_fill_the_table(tmp_path):
    done, result = run(tmp_path, *PARITY, *QUICK, "--ranks", "3,1")
    assert (done.returncode, result["schema"], result["verdict"]) == (0, 1, "agree")
    assert {each["ranks"] for each in result["runs"]} == {1, 3}
    promised = {"ranks", "mode", "call", "captured", "relative_error", "agrees", "first_divergence"}
    assert promised <= result["runs"][0].keys()
    assert done.stdout.splitlines()[2].split() == ["1", "rank", "3", "ranks"]
    assert done.stdout.splitlines()[3].count("agrees") == 2


@pytest.mark.parametrize("exact", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_fp8_activations_and_caches_are_compared_as_they_run(tmp_path, exact):
    options = ["--weights", "fp8", "--activations", "fp8", "--kv-cache-dtype", "fp8"]
    options += ["--max-model-len", "64", "--ranks", "2", *["--exact"] * exact]
    done, result = run(tmp_path, *PARITY, *QUICK, *options)
    assert (done.returncode, result["verdict"]) == (0, "agree")
    assert ("widens the tolerances" in done.stdout) != exact
    assert {each["tolerance"] > 0 for each in result["runs"] if each["ranks"] == 2} == {not exact}


def test_under_torchrun_one_rank_prints(tmp_path):
    done, result = run(tmp_path, *TORCHRUN, "--nproc-per-node=2", *PARITY, *QUICK)
    assert done.returncode == 0 and done.stdout.count("parity: every run agrees") == 1
    assert {each["ranks"] for each in result["runs"]} == {2}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--ranks", "2,many"], "give whole numbers"),
        (["--ranks", ""], "give whole numbers"),
        (["--ranks", "0"], "use --ranks 1 or more"),
        (["--ranks", "2,9"], "8 attention heads"),
        (["--modes", "eager,fast"], "one or more of"),
        (["--modes", "graph"], "needs CUDA"),
        (["--dtype", "int8"], "there is no dtype"),
        (["--collectives", "nccl"], "need a GPU"),
    ],
)
def test_bad_input_is_refused_before_any_rank_starts(arguments, words):
    result = CliRunner().invoke(app, ["parity", "random:micro", "--device", "cpu", *arguments])
    assert isinstance(result.exception, InputError) and words in str(result.exception)


def test_what_follows_a_script_is_the_scripts(tmp_path):
    script = str(PROGRAMS / "libraries.py")
    arguments = ["--json", str(tmp_path / "out.py"), "--steps=2", script, "--steps", "9", "--help"]
    report = ScriptReport(Outcome(), reference_ranks=1)
    with mock.patch("graphfence.parity.scripts.comparison.compare_script") as compare:
        compare.return_value = report
        result = CliRunner().invoke(app, ["parity", *arguments])
    compare.assert_called_once_with([script, "--steps", "9", "--help"], [1, 2], None, 2, None)
    assert result.exit_code == 3
    assert json.loads((tmp_path / "out.py").read_text())["verdict"] == "incomplete"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "cannot read the script"),
        (["--ranks", "0,2", __file__], "rank counts from 1 to"),
        (["--modes", "graph", __file__], "a script takes one or more of"),
        (["--dtype", "float16", __file__], "a script chooses its own"),
        (["--timeout", "0", __file__], "seconds above 0"),
        (["random:micro", "--steps", "2"], "go with a script"),
    ],
)
def test_bad_input_for_a_script_is_refused(arguments, words):
    result = CliRunner().invoke(app, ["parity", *arguments])
    assert isinstance(result.exception, InputError) and words in str(result.exception)


@pytest.mark.slow
def test_a_faulty_script_exits_with_1_and_its_json_names_the_tensor(tmp_path):
    done, result = run_script(tmp_path, PROGRAMS / "data_parallel.py", "sum")
    assert (done.returncode, result["schema"], result["verdict"]) == (1, 1, "disagree")
    (wrong,) = result["runs"]
    assert (wrong["ranks"], wrong["step"], wrong["module"]) == (2, "step 0", "model.0")
    assert wrong["first_divergence"] == "the gradient of model.0.weight"
    lines = (PROGRAMS / "data_parallel.py").read_text().splitlines()
    assert lines[int(wrong["line"].rpartition(":")[2]) - 1].endswith("# step")
    assert "same global work" in done.stdout


@pytest.mark.slow
def test_a_script_without_pytorch_has_no_verdict(tmp_path):
    (tmp_path / "script.py").write_text("print(1)")
    done, result = run_script(tmp_path, tmp_path / "script.py")
    assert (done.returncode, result["verdict"]) == (3, "incomplete")
    assert "never imported torch" in done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="only there do ranks follow their parent")
@pytest.mark.parametrize(
    ("victim", "number", "code"),
    [
        ("rank", signal.SIGKILL, 3),
        ("parent", signal.SIGINT, 130),
        ("parent", signal.SIGKILL, -signal.SIGKILL),
    ],
)
@pytest.mark.parametrize("device", DEVICES)
def test_a_killed_rank_or_parent_leaves_no_process(victim, number, code, device, tmp_path):
    command = [sys.executable, *PARITY, "--device", device, "--json", tmp_path / "out.json"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as parent:
        next(line for line in parent.stderr if line.startswith("comparing"))
        pids = {rank: pid for pid, rank in children(parent.pid).items()}
        os.kill(pids[1] if victim == "rank" else parent.pid, number)
        errors = parent.communicate(timeout=60)[1]
    assert parent.returncode == code and "Traceback" not in errors
    assert ended(pids.values())
    if victim == "rank":
        (message,) = (line for line in errors.splitlines() if not line.startswith("comparing"))
        assert "rank 1 failed first: it was killed by SIGKILL" in message
        assert json.loads((tmp_path / "out.json").read_text())["verdict"] == "incomplete"


@pytest.mark.gpu
def test_all_twelve_cells_agree_on_nccl(tmp_path):
    done, result = run(tmp_path, *PARITY, "--ranks", "2,4,8")
    assert done.returncode == 0 and done.stdout.count("agrees ") == 12, done.stdout
    captured = {(each["mode"], each["call"]) for each in result["runs"] if each["captured"]}
    assert captured == {(m, c) for m in ("reduce-overhead", "graph") for c in ("record", "replay")}


@pytest.mark.gpu
def test_the_founding_defect_is_blamed_on_the_warm_up_of_reduce_overhead(tmp_path):
    script = Path(__file__).parents[1] / "parity" / "founding_defect.py"
    done, result = run(tmp_path, *TORCHRUN, "--nproc-per-node=2", script, *PARITY[2:])
    wrong = {(each["mode"], each["call"]) for each in result["runs"] if not each["agrees"]}
    assert wrong == {("reduce-overhead", "warm-up")}, done.stdout


@pytest.mark.gpu
@pytest.mark.parametrize(("words", "wrong"), [([], []), (["defect"], ["reduce-overhead"])])
def test_the_founding_defect_in_a_script_is_blamed_on_reduce_overhead(words, wrong, tmp_path):
    done, result = run_script(tmp_path, "--ranks", "2", PROGRAMS / "cuda_graphs.py", *words)
    assert [each["mode"] for each in result["runs"]] == ["eager", "compile", "reduce-overhead"]
    blamed = [(each["mode"], each["call"]) for each in result["runs"] if not each["agrees"]]
    assert blamed == [(mode, "warm-up") for mode in wrong], done.stdout
    assert done.returncode == len(wrong), done.stdout
