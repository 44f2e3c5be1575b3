"""What `graphfence bench` counts and refuses. No test here judges a time."""

import json
from unittest import mock

import pytest
import torch
from checkpoints import logits_of, prompt_of, relative_error
from commands import run_in_process
from transformers import ContinuousBatchingManager

from graphfence import LLM
from graphfence.bench.contenders import Setup
from graphfence.bench.hugging_face import generate_continuously, transformers_model
from graphfence.bench.mixed import _least_seconds
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.runtime.options import resolve_options

BENCH = ["bench", "random:micro", "--device", "cpu", "--context", "16", "--new-tokens", "8"]


def test_the_table_has_each_peer_and_the_bytes_of_a_step(tmp_path, capsys):
    arguments = ["--against", "transformers", "--batch", "2", "--json", tmp_path / "out"]
    assert run_in_process(*BENCH, *arguments) == 0
    result = json.loads((tmp_path / "out").read_text())
    peer = transformers_model(open_checkpoint("random:micro"), "cpu", torch.float32)
    matrices = sum(m.weight.numel() for m in peer.modules() if isinstance(m, torch.nn.Linear))
    # sequences, keys and values, layers, KV heads, head width, mean context
    assert result["bytes_per_step"] == 4 * (matrices + 2 * 2 * 2 * 4 * 32 * 20)
    assert [row["name"] for row in result["results"]] == ["graphfence", "transformers"]
    assert "of limit" in capsys.readouterr().out


def test_a_mixed_load_counts_its_tokens_beside_transformers(tmp_path, capsys):
    arguments = ["--requests", "5", "--lengths", "7:7", "--json", tmp_path / "out"]
    assert run_in_process(*BENCH, *arguments) == 0
    result = json.loads((tmp_path / "out").read_text())
    assert (result["prompt_tokens"], result["output_tokens"]) == (35, 35)
    assert [row["name"] for row in result["results"]] == ["graphfence", "transformers"]
    for row in result["results"]:
        assert row["tokens_per_second"] == pytest.approx(35 / row["seconds"])
    assert "the limit is" in capsys.readouterr().out


def test_the_limit_counts_the_experts_that_each_step_s_tokens_choose():
    setup = Setup(open_checkpoint("random:micro-experts"), resolve_options(device="cpu"))

    def bytes_read(counts):
        return _least_seconds(setup, [1] * len(counts), counts, bandwidth=1, operations=1e30)

    # A second token reads 4 of the 16 experts, of which the first has left three quarters unread.
    layers, expert = 2, 3 * 96 * 256 * 4
    assert bytes_read([1, 1]) - bytes_read([1]) == pytest.approx(layers * 3 * expert)


def test_ctrl_c_does_not_wait_for_the_rest_of_the_peers_load():
    peer, steps = transformers_model(open_checkpoint("random:micro"), "cpu", torch.float32), []
    peer.register_forward_hook(lambda *_: steps.append(1))
    with (
        mock.patch.object(ContinuousBatchingManager, "get_result", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
        generate_continuously(peer, {"do_sample": False}) as generate,
    ):
        generate([[1, 2, 3]] * 2, [500, 500])
    assert len(steps) < 500


@pytest.mark.parametrize(
    ("weights", "row"), [("int8", (256, 704, 4)), ("lossless", (384, 1056, 20))]
)
def test_narrow_weights_are_counted_as_they_lie(weights, row, tmp_path, capsys):
    arguments = ["--weights", weights, "--against", "wide", "--repeats", "1"]
    assert run_in_process(*BENCH, *arguments, "--json", tmp_path / "out") == 0
    ours, wide = json.loads((tmp_path / "out").read_text())["results"]
    # The rows of 256 columns and of 688, and what each row has beside its codes.
    short, long, beside = 2 * (512 + 256 + 2 * 688) + 1000, 2 * 256, row[2]
    cache = 4 * 2 * 2 * 4 * 32 * 20
    assert ours["bytes_per_step"] == short * (row[0] + beside) + long * (row[1] + beside) + cache
    assert wide["bytes_per_step"] == 4 * (short * 256 + long * 688) + cache
    assert f"{weights} weights" in capsys.readouterr().out


def test_the_int8_peer_runs_the_same_model(monkeypatch):
    from graphfence.bench.contenders import Setup, in_turn
    from graphfence.inference.runtime.options import resolve_options

    monkeypatch.setattr("torch.compile", lambda function, **_: function)
    checkpoint = open_checkpoint("random:micro", weights="int8")
    setup = Setup(checkpoint, resolve_options(device="cpu"), rectangle=(1, 20))
    ours, theirs = (
        generate([prompt_of(9)], [8])[0].token_ids
        for _, generate in in_turn(setup, ["inductor-int8"])
    )
    assert ours == theirs and len(set(ours)) > 1


def test_one_shard_is_labelled(capsys):
    assert run_in_process(*BENCH, "--shard-of", "4", "--against", "none", "--repeats", "1") == 0
    assert "collectives are left out" in capsys.readouterr().out


def test_transformers_is_given_the_same_seeded_model():
    peer = transformers_model(open_checkpoint("random:micro"), "cpu", torch.float32)
    with LLM("random:micro", device="cpu") as llm:
        assert relative_error(llm.logits(prompt_of(9)), logits_of(peer, prompt_of(9))) < 1e-4


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--against", "other"], "there is no peer 'other'"),
        (["--against", "graph"], "needs a GPU"),
        (["--batch", "513"], "a batch holds 1 to 512"),
        (["--requests", "4", "--lengths", "9:3"], "give the least and the most"),
        (["--requests", "4", "--lengths", "9:1025"], "context is 2048"),
        (["--requests", "4", "--against", "inductor"], "static shapes"),
        (["--context", "2048"], "context is 2048"),
        (["--draft", "ngram", "--shard-of", "2"], "leave out --draft or --shard-of"),
        (["--against", "wide"], "a run without --weights"),
        (["--ranks", "2", "--shard-of", "2"], "leave out either"),
        (["--ranks", "2", "--against", "inductor"], "runs on one rank"),
    ],
)
def test_bad_input(arguments, words, capsys):
    assert run_in_process(*BENCH, *arguments) == 2
    assert words in capsys.readouterr().err
