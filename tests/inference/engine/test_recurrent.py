"""Models with recurrent layers, through everything that would cut their state back."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from checkpoints import edit, greedy_of, logits_of, prompt_of, relative_error, write_checkpoint
from draft_traffic import answers, traffic
from inference.checkpoints.test_quantized import FP8, INT4, PROMPT, assert_gives, codes_of
from inference.engine.test_drafts import CROWD, assert_same
from inference.engine.test_on_gpu import assert_tokens_that_float32_would_pick
from on_rank import engine_of, serve_turns
from quantizers import write_compressed
from rank_pool import on_ranks

from graphfence import LLM, InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.engine.generation import Generation
from graphfence.inference.scheduling.request import Request

SLOW = pytest.mark.slow
LINEAR = "linear_attention"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """`near` is often right as a draft, and `attention` has no recurrent layers."""
    folder = tmp_path_factory.mktemp("recurrent")
    peer, near = (write_checkpoint(folder / name, "qwen3_5_text") for name in ("target", "near"))
    for parameter in near.parameters():
        parameter.data += 0.005 * torch.randn_like(parameter)
    near.save_pretrained(folder / "near")
    write_checkpoint(folder / "attention", "qwen3")
    names = {name: str(folder / name) for name in ("target", "near", "attention")}
    checkpoint = open_checkpoint(names["target"])
    return SimpleNamespace(peer=peer, checkpoint=checkpoint, names={"ngram": "ngram", **names})


@pytest.mark.parametrize(
    ("family", "rank_counts"),
    [
        ("qwen3_5_text", (1,)),
        *(
            pytest.param(family, (1, 3, 4), marks=SLOW)
            for family in ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
        ),
    ],
)
def test_every_turn_reuses_the_state_and_gives_transformers_answer(family, rank_counts, tmp_path):
    peer, prompts, expected = write_checkpoint(tmp_path, family), [prompt_of(40)], []
    for turn in range(4):
        expected.append(greedy_of(peer, prompts[-1], 20))
        # The second answer is dropped, with the end of its prompt, as templates drop reasoning.
        talk = prompts[-1][:-3] if turn == 1 else prompts[-1] + expected[-1]
        prompts.append(talk + prompt_of(11, seed=turn))
    arguments = open_checkpoint(str(tmp_path)), prompts[:4], 20
    for ranks in rank_counts:
        found = on_ranks(serve_turns, *arguments, ranks=ranks) if ranks > 1 else None
        for outputs, cached in found or [serve_turns(*arguments)]:
            assert [each.token_ids for each in outputs] == expected
            # The prompts have 40, 71, 79 and 110 tokens.
            assert cached == [0, 48, 48, 96]
            for prompt, output in zip(prompts, outputs, strict=False):
                scores = logits_of(peer, prompt + output.token_ids)[len(prompt) - 1 : -1]
                theirs = scores.log_softmax(-1).amax(-1)
                assert relative_error(torch.tensor(output.logprobs), theirs) < 1e-4


def test_a_long_prompt_is_prefilled_in_chunks_and_its_prefix_serves_another(models):
    long = prompt_of(2100)
    other = long[:600] + prompt_of(30, seed=1)
    with LLM(models.names["target"], device="cpu") as llm:
        assert relative_error(llm.logits(long), logits_of(models.peer, long)) < 1e-4
        output = llm.generate(other, max_new_tokens=5)
        assert llm._engine.statistics().cached_tokens == 512
    assert output.token_ids == greedy_of(models.peer, other, 5)


@pytest.mark.parametrize(
    ("draft", "tokens", "like_a_gpu"),
    [
        ("ngram", 3, True),
        ("near", 4, False),
        pytest.param("ngram", 15, False, marks=SLOW),
        pytest.param("near", 15, True, marks=SLOW),
        pytest.param("attention", 2, True, marks=SLOW),
    ],
)
def test_rejected_drafts_and_preemptions_leave_nothing_behind(models, draft, tokens, like_a_gpu):
    requests = CROWD + traffic(tokens, 6)
    options = {"draft": models.names[draft], "draft_tokens": tokens, "cache_tokens": 128}
    found, counts = answers(models.checkpoint, requests, options, like_a_gpu, drafts_in=0.8)
    assert_same(found, answers(models.checkpoint, requests)[0])
    assert 0 < counts.kept_drafts < counts.drafted_tokens
    assert counts.preemptions and not counts.used_tokens


@pytest.mark.parametrize("like_a_gpu", [pytest.param(False, marks=SLOW), True])
def test_a_recurrent_model_that_drafts_for_itself_is_never_wrong(models, like_a_gpu):
    """So the draft's own state is right after steps that it sat out, and after a cached prefix."""
    requests = [(replace(each, end_tokens=()), steps) for each, steps in traffic(1, 10)]
    options = {"draft": models.names["target"], "draft_tokens": 3, "cache_tokens": 208}
    _, counts = answers(models.checkpoint, requests, options, like_a_gpu, drafts_in=0.7)
    assert counts.cached_tokens and counts.kept_drafts > 50
    # Only a request's limit cuts a step short.
    assert counts.drafted_tokens - counts.kept_drafts <= 3 * len(requests)


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=SLOW)])
def test_when_exact_a_draft_changes_no_bit(models, ranks):
    requests = [(replace(each, limit=20, logprobs=2), steps) for each, steps in CROWD[:3]]
    arguments = models.checkpoint, requests, {"exact": True, "draft": models.names["near"]}
    found, counts = on_ranks(answers, *arguments, ranks=3)[0] if ranks > 1 else answers(*arguments)
    assert found == answers(models.checkpoint, requests, {"exact": True})[0]
    assert 0 < counts.kept_drafts < counts.drafted_tokens


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=SLOW)])
def test_when_exact_a_prefill_gives_the_bits_of_the_decodes(models, dtype):
    prompt, options = prompt_of(7), {"device": "cpu", "exact": True, "dtype": dtype}
    with LLM(models.names["target"], **options) as llm:
        output = llm.generate(prompt, max_new_tokens=45, temperature=1.0, seed=1, logprobs=0)
        assert llm.score([prompt], [output.token_ids]) == [output.logprobs]


def test_a_cancelled_request_and_a_warm_up_change_no_other_state(models, monkeypatch):
    kept, dropped, later = (
        Generation(Request(tuple(prompt_of(length, seed=length)), 12), None, 0)
        for length in (9, 20, 1)
    )
    with engine_of(models.checkpoint) as engine:
        for each in (kept, dropped):
            engine.submit(each)
        engine.run_until(lambda: len(kept.token_ids) == 4)
        engine.cancel(dropped)
        # A CPU has nothing to warm up unless it is told so.
        runner = engine._workers._runner
        monkeypatch.setattr(runner.mode, "warm_up_calls", 2)
        engine.warm_up()
        assert runner.mode._calls
        # It takes the slot and the state's entry of the one that was cancelled.
        engine.submit(later)
        engine.run_until(lambda: not engine.busy)
    for each in (kept, later):
        assert each.token_ids == greedy_of(models.peer, list(each.request.prompt), 12)


@pytest.mark.parametrize("kind", [LINEAR, "full_attention"])
def test_a_model_may_have_only_one_kind_of_layer(kind, tmp_path):
    peer, prompt = write_checkpoint(tmp_path, "qwen3_5_text", layer_types=[kind] * 2), prompt_of(9)
    with LLM(tmp_path, device="cpu") as llm:
        tokens = llm.generate(prompt, max_new_tokens=9).token_ids
    peer.config.use_cache = False
    assert tokens == logits_of(peer, prompt + tokens)[8:-1].argmax(-1).tolist()


@SLOW
@pytest.mark.parametrize(
    ("family", "weights", "ignore"),
    [
        # Published checkpoints leave the small projections in 16 bits, but need not.
        ("qwen3_5_text", FP8 | {"strategy": "block", "block_structure": [48, 32]}, ["re:.*_[ab]$"]),
        ("qwen3_next", INT4 | {"group_size": 32}, []),
    ],
)
def test_a_quantized_checkpoint_stays_quantized(family, weights, ignore, tmp_path, caplog):
    sizes = {"linear_value_head_dim": 16}
    if family == "qwen3_next":
        sizes["mlp_only_layers"] = [0, 1]
    groups = [{"weights": weights}]
    peer = write_compressed(tmp_path, groups, ["lm_head", *ignore], family=family, **sizes)
    assert_gives(tmp_path, logits_of(peer, PROMPT))
    quantized = {name.rpartition(".")[2] for name in codes_of(tmp_path) if "delta_net" in name}
    assert quantized == {"qkvz", "out"} and "dequantized" not in caplog.text


@SLOW
@pytest.mark.parametrize(
    "arguments",
    [
        "parity {} --ranks 3 --modes eager",
        "check --model {} --ranks 3 --mode eager",
        "check --model {} --ranks 2 --dry-run",
    ],
)
def test_parity_agrees_and_the_checker_finds_nothing(models, arguments):
    words = arguments.format(models.names["target"]).split()
    command = [sys.executable, "-m", "graphfence", *words, "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_config_with_experts_needs_no_intermediate_size(tmp_path):
    peer, prompt = write_checkpoint(tmp_path, "qwen3_5_moe_text"), prompt_of(5)
    edit(tmp_path / "config.json", drop=["intermediate_size"])
    with LLM(tmp_path, device="cpu") as llm:
        assert relative_error(llm.logits(prompt), logits_of(peer, prompt)) < 1e-4


def test_a_recurrent_draft_is_refused_for_a_target_that_is_not(models):
    with pytest.raises(InputError, match="the draft has recurrent layers"):
        LLM(models.names["attention"], device="cpu", draft=models.names["target"])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mode", "draft"),
    [("eager", None), ("compile", None), ("reduce-overhead", "ngram"), ("graph", "near")],
)
def test_turns_on_a_gpu_pick_tokens_that_float32_would(models, mode, draft):
    """Each mode warms up, records and replays in the middle of these sequences."""
    talks = [prompt_of(length, seed=length) for length in (1, 70, 300)]
    options = {"mode": mode, "dtype": "float16", "draft": models.names.get(draft)}
    with LLM(models.names["target"], **options) as llm:
        for turn in range(3):
            outputs = llm.generate(talks, max_new_tokens=24, temperature=0)
            for talk, output in zip(talks, outputs, strict=True):
                assert_tokens_that_float32_would_pick(models.peer, talk, output.token_ids)
                talk += output.token_ids + prompt_of(9, seed=turn)
        assert llm._engine.statistics().cached_tokens > 2 * (70 + 300)
