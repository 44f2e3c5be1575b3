"""`graphfence check --model`, with and without --dry-run, and faults planted in our runtime."""

import json
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from typer.testing import CliRunner

from graphfence.checker.runs.dry_run import dry_run
from graphfence.cli.app import app
from graphfence.compat.collectives import functional
from graphfence.distributed.group import Group
from graphfence.errors import InputError


@pytest.fixture
def check(tmp_path):
    def run(*arguments):
        path = tmp_path / "out.json"
        result = CliRunner().invoke(app, ["check", "--dry-run", "--json", str(path), *arguments])
        assert path.exists(), result.exception
        return result, json.loads(path.read_text())

    return run


def test_the_plan_the_memory_and_the_traffic_of_a_70b(check):
    result, fields = check("--model", "random:70b", "--ranks", "8", "--mode", "eager")
    assert (result.exit_code, fields["verdict"]) == (0, "clean")
    # 70.6 billion parameters of 2 bytes on 8 ranks; a key and a value of 128 in each of 80 layers.
    last = "7 56-63 7 25088-28671 112224-128255 17.6 GB 41.0 kB a token"
    assert last.split() in [line.split() for line in result.stdout.splitlines()]
    assert "161 all_reduce" in result.stdout and "1 all_gather" in result.stdout
    assert "not seen: streams, CUDA graphs and GPU kernels" in result.stdout
    assert "78 of the 80 layers repeat" in result.stdout


def test_the_plan_of_narrow_experts(check):
    result, fields = check("--model", "random:gpt-oss-20b", "--ranks", "2", "--mode", "eager")
    assert (result.exit_code, fields["verdict"]) == (0, "clean")
    # Half of 19.1 billion weights of 4.25 bits, and of 1.8 billion of 16.
    last = "1 32-63 4-7 1440-2879 100544-201087 6.9 GB 24.6 kB a token"
    assert last.split() in [line.split() for line in result.stdout.splitlines()]
    assert "each expert's columns" in result.stdout and "49 all_reduce" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("model", ["micro-experts", "olmo3-7b"])
def test_inductors_schedule_of_experts_and_of_norms_across_ranks_is_clean(check, model):
    result, fields = check("--model", f"random:{model}", "--ranks", "2")
    assert (result.exit_code, fields["verdict"]) == (0, "clean")
    assert fields["coverage"]["compiled_graphs"] == 8


def test_inductors_schedule_of_our_decoder_is_clean(check):
    result, fields = check("--model", "random:micro", "--ranks", "2")
    assert (result.exit_code, fields["verdict"]) == (0, "clean")
    # Prefill, decode and two ways to choose a token, on each rank.
    assert fields["coverage"]["compiled_graphs"] == 8 and fields["coverage"]["kernels"] > 8


def sum_with_no_wait(group, x):
    return functional.all_reduce(x, "sum", group.name)


def maximum_on_rank_2(group, x):
    kind = "max" if group.rank == 2 else "sum"
    return functional.wait_tensor(functional.all_reduce(x, kind, group.name))


@pytest.mark.parametrize(
    ("fault", "rule"), [(sum_with_no_wait, "use-before-wait"), (maximum_on_rank_2, "rank-mismatch")]
)
def test_a_fault_planted_in_the_decoder_is_found(check, monkeypatch, fault, rule):
    monkeypatch.setattr(Group, "sum_", fault)
    result, fields = check("--model", "random:micro", "--ranks", "3", "--mode", "eager")
    assert result.exit_code == 1
    assert {(each["rule"], *each["ranks"]) for each in fields["findings"]} == {(rule, 0, 1, 2)}


def overlapped(x, w):
    gathered = functional.all_gather_into_tensor(x @ w, dist.get_world_size(), "0")
    other = (x @ w.t()) @ w
    return other @ functional.wait_tensor(gathered.view(64, -1))


@pytest.mark.parametrize(
    ("backend", "rules"), [("inductor", ["write-in-flight"]), ("graphfence", [])]
)
def test_a_fault_that_only_inductors_buffer_reuse_makes_is_found(backend, rules):
    def program(step):
        return lambda: step(torch.empty(64, 64), torch.empty(64, 64))

    report = dry_run(program(overlapped), program(torch.compile(overlapped, backend=backend)), 4)
    assert [(each.rule, each.ranks) for each in report.findings] == [
        (rule, (0, 1, 2, 3)) for rule in rules
    ]
    assert not report.incomplete


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--dry-run", "--ranks", "9"], "8 attention heads"),
        (["--dry-run", "--ranks", "1"], "use --ranks 2 or more"),
        (["--dry-run", "--mode", "graph"], "leave out --dry-run"),
        (["--dry-run", "--device", "tpu"], "tpu"),
        (["--device", "cpu", "--ranks", "1"], "use --ranks 2 or more"),
        (["--device", "cpu", "--mode", "graph"], "needs a GPU"),
    ],
)
def test_bad_input_is_refused(arguments, words):
    result = CliRunner().invoke(app, ["check", "--model", "random:micro", *arguments])
    assert isinstance(result.exception, InputError) and words in str(result.exception)


def on_gpu(*arguments):
    return pytest.param(arguments, marks=pytest.mark.gpu, id=" ".join(arguments))


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(("--device", "cpu"), id="cpu"),
        *(on_gpu("--mode", mode) for mode in ("eager", "compile", "reduce-overhead", "graph")),
        *(on_gpu("--collectives", "symmetric", "--ranks", ranks) for ranks in "248"),
    ],
)
def test_our_runtime_is_clean_on_real_ranks(arguments):
    command = [sys.executable, "-m", "graphfence", "check", "--model", "random:micro", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "graphfence: clean" in done.stdout, done.stdout + done.stderr
