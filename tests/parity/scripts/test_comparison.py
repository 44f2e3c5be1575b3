"""Whole scripts, right and faulty, on real ranks. What a fault changes follows by arithmetic."""

from pathlib import Path

import pytest
from forked_ranks import forked_ranks

from graphfence.errors import InputError
from graphfence.parity.scripts.comparison import compare_script

PROGRAMS = Path(__file__).parent / "programs"
CASES = Path(__file__).parents[2] / "cases" / "parity"
slow = pytest.mark.slow


@pytest.fixture(autouse=True, scope="module")
def _quick_starts():
    with forked_ranks("graphfence.parity.scripts.instrument"):
        yield


def compare(command, ranks=(1, 2), **options):
    name, *arguments = command.split()
    (script,) = (file for top in (PROGRAMS, CASES) if (file := top / f"{name}.py").exists())
    return compare_script([str(script), *arguments], ranks, **options)


def first_wrong(report):
    assert report.outcome.verdict == "disagree", report.text()
    return next(run for run in report.outcome.runs if not run.agrees)


def marked_line(program, mark):
    lines = (PROGRAMS / program).read_text().splitlines()
    return f"{program}:{next(n for n, line in enumerate(lines, 1) if line.endswith(mark))}"


def test_a_missing_all_reduce_is_narrowed_to_the_row_layer_and_its_line():
    report = compare("tensor_parallel train missing", steps=1)
    wrong = first_wrong(report)
    assert (wrong.step, wrong.tensor) == ("step 0", "the output of model")
    assert (wrong.first_divergence, wrong.varies) == ("model.1.down", False)
    assert "their sum is the reference" in report.text()
    assert marked_line("tensor_parallel.py", "# down") in report.text()


def test_accumulation_over_an_interleaved_batch_agrees():
    report = compare("data_parallel accumulate interleaved")
    assert report.outcome.verdict == "agree" and not report.unmatched, report.text()
    # In each of 3 steps: the output, the loss, and 6 gradients and parameters.
    assert report.outcome.runs[0].compared == 3 * (2 + 2 * 6)


@slow
@pytest.mark.parametrize(
    ("command", "ranks"),
    [
        ("clip_by_own_shard_ok", (1, 2, 4)),
        ("contrastive_gather_ok", (1, 2, 4)),
        ("compiled_view_ok", (2,)),
        ("data_parallel accumulate interleaved", (2, 4)),
        ("data_parallel accumulate bfloat16", (1, 4)),
        ("data_parallel dropout", (1, 2)),
        ("tensor_parallel train large", (1, 4)),
        ("tensor_parallel train dropout", (1, 2)),
        ("tensor_parallel train", (2, 4)),
        ("tensor_parallel bare", (1, 2)),
        ("assorted autocast", (1, 2)),
    ],
)
def test_right_scripts_agree(command, ranks):
    report = compare(command, ranks)
    assert report.outcome.verdict == "agree", report.text()


@slow
@pytest.mark.parametrize(
    ("way", "ranks"),
    [
        ("ddp", 2),
        ("fsdp2", 4),
        ("tp", 2),
        ("fsdp2+tp", 4),
        ("trainer", 2),
        ("tp --dtype bfloat16", 2),
    ],
)
def test_other_peoples_parallelism_agrees_in_every_tensor(way, ranks):
    report = compare(f"libraries {way}", (1, ranks))
    assert report.outcome.verdict == "agree" and not report.unmatched, report.text()
    # In each of 5 steps: the logits, the loss twice, and 21 gradients and parameters.
    assert report.outcome.runs[0].compared == 5 * (3 + 2 * 21)


@slow
@pytest.mark.parametrize(
    ("command", "tensor", "words"),
    [
        ("clip_by_own_shard_bad", "the gradient of layer.weight", "a constant factor of its own"),
        ("contrastive_gather_bad", "the gradient of model.weight", "it repeats"),
        ("data_parallel accumulate unscaled", "the gradient of model.0.weight", "0.5 times"),
        ("data_parallel sum", "the gradient of model.0.weight", "2 times the reference"),
        ("data_parallel sum bfloat16", "the gradient of model.0.weight", ": the rank count"),
        ("data_parallel missing-reduce", "the gradient of model.3.weight", "their mean is"),
        ("data_parallel batch-norm", "the output of model", "differs is model.1,"),
        ("data_parallel seed-by-rank", "model.0.weight before its first step", "right on rank 0"),
        ("data_parallel unseeded", "model.0.weight before its first step", "no seed at"),
        ("data_parallel rate-by-ranks", "model.1.bias after the step", "2 times"),
        ("tensor_parallel train missing-backward", "the gradient of model.0.weight", "2 of the"),
        ("tensor_parallel train dropout seed-by-rank", "the output of model", "dropout at"),
        ("tensor_parallel train doubled large", "the output of model", "2 times"),
        ("tensor_parallel bare missing", "the output of model.1.down", "all-reduce is missing"),
        ("tensor_parallel bare mean", "the output of model.1.down after its all-reduce", "0.5 t"),
    ],
)
def test_a_fault_is_named_by_the_first_tensor_that_it_changes(command, tensor, words):
    report = compare(command, steps=1)
    assert first_wrong(report).tensor == tensor and words in report.text(), report.text()


@slow
@pytest.mark.parametrize(
    ("name", "mode", "first_divergence"),
    [
        ("sampler", "eager", "the output of model"),
        ("token_mean", "eager", "the loss"),
        ("no_sync", "eager", "the gradient of model.0.weight"),
        ("closure", "eager", "the gradient of model.0.weight"),
        ("zero", "eager", "model.0.0"),
        ("reducing_optimizer", "eager", "the gradient of model.0.weight"),
        ("no_optimizer", "eager", "the gradient of model.0.weight"),
        ("by_hand", "eager", "model.0.weight after the step"),
        ("between_modules", "eager", "the output of second"),
        ("masked_embedding", "eager", "the output of embedding"),
        ("convolutions", "eager", "the gradient of model.6.weight"),
        ("pipeline", "eager", "the gradient of stage.0.0.weight"),
        ("handle", "eager", "the output[0] of row"),
        ("turns", "eager", "the output of model"),
        ("exchange", "eager", "the output of Exchange"),
        ("vocabulary", "eager", "the output['probabilities'] of Head"),
        ("fsdp1", "eager", "the loss"),
        ("checkpointed", "eager", "the output of head"),
        ("compiled_module", "compile", "model.1"),
        ("compiled_in_place", "compile", "model.1"),
        ("compiled_step", "compile", "the loss"),
    ],
)
def test_a_program_agrees_until_its_fault_is_planted(name, mode, first_divergence):
    right = compare(f"assorted {name}")
    assert right.outcome.verdict == "agree", right.text()
    wrong = first_wrong(compare(f"assorted {name} faulty"))
    assert (wrong.mode, wrong.first_divergence) == (mode, first_divergence)


@slow
def test_a_step_before_the_wait_is_called_a_race():
    assert compare("assorted late_wait").outcome.verdict == "agree"
    report = compare("assorted late_wait faulty")
    assert first_wrong(report).mode == "eager" and "a race" in report.text(), report.text()


@slow
def test_a_race_that_only_compiled_code_has_is_blamed_on_that_mode():
    wrong = first_wrong(compare("compiled_view_bad", [2]))
    assert (wrong.mode, wrong.tensor) == ("compile", "the output of step")


@slow
@pytest.mark.parametrize(
    ("word", "options", "reason", "words"),
    [
        ("crash", {}, "a rank failed", "rank 1 failed first: ValueError: this rank count"),
        ("hang", {"timeout": 30}, "timed out", "had not finished after 30 s"),
        ("noise", {}, "random numbers differ", "randn_like at"),
    ],
)
def test_a_run_that_cannot_be_judged_leaves_no_verdict(word, options, reason, words):
    report = compare(f"data_parallel {word}", **options)
    assert report.outcome.exit_code == 3 and words in report.text(), report.text()
    assert [(cell.ranks, cell.reason) for cell in report.outcome.not_run] == [(2, reason)]


@slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_one_mode_at_one_rank_count_has_no_verdict(ranks):
    report = compare("clip_by_own_shard_bad", [ranks])
    assert report.outcome.exit_code == 3 and "nothing was compared" in report.text()


@slow
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import torch\nprint(torch.ones(2))", "no module output, loss, gradient or parameter"),
        ("import sys\nsys.exit('give a file')", "give a file"),
    ],
)
def test_a_script_with_nothing_to_compare_has_no_verdict(source, words, tmp_path):
    (tmp_path / "script.py").write_text(source)
    report = compare_script([str(tmp_path / "script.py")], [1, 2])
    assert report.outcome.exit_code == 3 and words in report.text(), report.text()


@slow
def test_a_script_that_rejects_added_errors_is_still_judged(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, torch\n"
        "assert (torch.eye(8) @ torch.ones(8, 8) == 1).all()\n"
        "torch.nn.Identity()(torch.ones(3) * int(os.environ['WORLD_SIZE']))\n"
    )
    report = compare_script([str(tmp_path / "script.py")], [1, 2])
    assert first_wrong(report).tolerance == 1e-4 and "the dtype alone" in report.text()


@slow
def test_a_script_that_starts_its_own_ranks_is_refused(tmp_path):
    (tmp_path / "script.py").write_text(
        "import torch\ntorch.multiprocessing.spawn(print, nprocs=2)"
    )
    with pytest.raises(InputError, match="starts its own ranks"):
        compare_script([str(tmp_path / "script.py")], [1, 2])
