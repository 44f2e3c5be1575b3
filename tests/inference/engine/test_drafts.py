"""A draft changes nothing but the number of steps."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from checkpoints import greedy_of, prompt_of, write_checkpoint, write_tokenizer
from commands import run_in_process
from draft_traffic import SAMPLINGS, answers, traffic
from on_rank import answer_of, engine_of, run
from rank_pool import on_ranks
from serving import client_of, metrics_of, served

from graphfence import LLM, InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.runtime.options import MODES
from graphfence.inference.scheduling.request import Request, Sampling

TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2")
NARROW = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}


# They start together, and outgrow a small cache.
CROWD = [(Request((n,), 45, Sampling(**each)), 0) for n, each in enumerate(SAMPLINGS[1:])]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """`near` is often right. `narrow` has two heads and a short context."""
    folder = tmp_path_factory.mktemp("drafts")
    peer, near = (write_checkpoint(folder / name, "qwen2") for name in ("target", "near"))
    for parameter in near.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    near.save_pretrained(folder / "near")
    write_checkpoint(folder / "narrow", "mistral", max_position_embeddings=60, **NARROW)
    names = {name: str(folder / name) for name in ("target", "near", "narrow")}
    checkpoint = open_checkpoint(names["target"])
    return SimpleNamespace(peer=peer, checkpoint=checkpoint, names={"ngram": "ngram", **names})


def assert_same(found, expected):
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.finish_reason == theirs.finish_reason
        if theirs.logprobs is not None:
            assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
            pairs = (torch.tensor(each.top_logprobs) for each in (ours, theirs))
            torch.testing.assert_close(*pairs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("like_a_gpu", [False, True])
@pytest.mark.parametrize(("draft", "tokens"), [("ngram", 3), ("near", 4), ("narrow", 15)])
def test_any_traffic_gets_the_output_of_plain_decoding(models, draft, tokens, like_a_gpu):
    requests = CROWD + traffic(tokens + like_a_gpu, 14)
    options = {"draft": models.names[draft], "draft_tokens": tokens, "cache_tokens": 128}
    found, counts = answers(models.checkpoint, requests, options, like_a_gpu, drafts_in=0.8)
    assert_same(found, answers(models.checkpoint, requests)[0])
    assert 0 < counts.kept_drafts < counts.drafted_tokens
    assert counts.preemptions and counts.cached_tokens and not counts.used_tokens
    assert counts.new_tokens == sum(len(each.token_ids) for each in found)


@pytest.mark.parametrize("draft", [pytest.param("ngram", marks=pytest.mark.slow), "near", "narrow"])
def test_three_ranks_draft_alike_even_with_fewer_heads_than_ranks(models, draft):
    requests, options = traffic(7, 4), {"draft": models.names[draft], "cache_tokens": 160}
    first, *others = on_ranks(answers, models.checkpoint, requests, options, ranks=3)
    assert others == [first] * 2 and first[1].kept_drafts
    assert_same(first[0], answers(models.checkpoint, requests)[0])


@pytest.mark.parametrize("like_a_gpu", [False, True])
def test_a_model_that_drafts_for_itself_is_never_wrong(models, like_a_gpu):
    """So it has the target's noise and penalties, and catches up with the steps it sat out."""
    requests = [(replace(each, end_tokens=()), steps) for each, steps in traffic(1, 20)]
    options = {"draft": models.names["target"], "draft_tokens": 2, "cache_tokens": 208}
    _, counts = answers(models.checkpoint, requests, options, like_a_gpu, drafts_in=0.7)
    assert counts.preemptions and counts.cached_tokens and counts.kept_drafts > 100
    # Only a request's limit cuts a step short.
    assert counts.drafted_tokens - counts.kept_drafts <= 2 * len(requests)


@pytest.mark.parametrize(
    ("draft", "ranks"),
    [("ngram", 1), ("near", 1), ("near", 3), pytest.param("ngram", 3, marks=pytest.mark.slow)],
)
def test_when_exact_a_draft_changes_no_bit(models, draft, ranks):
    requests = [(replace(each, limit=14, logprobs=2), steps) for each, steps in CROWD]
    arguments = models.checkpoint, requests, {"exact": True, "draft": models.names[draft]}
    found, counts = on_ranks(answers, *arguments, ranks=3)[0] if ranks > 1 else answers(*arguments)
    assert found == answers(models.checkpoint, requests, {"exact": True})[0]
    assert counts.kept_drafts


def test_greedy_tokens_are_those_of_transformers_up_to_the_contexts_end(tmp_path):
    peer, prompt = write_checkpoint(tmp_path, "granite", max_position_embeddings=64), prompt_of(9)
    with LLM(tmp_path, device="cpu", draft=tmp_path, draft_tokens=9) as llm:
        assert llm.generate(prompt, max_new_tokens=55).token_ids == greedy_of(peer, prompt, 55)
        assert llm._engine.statistics().steps <= 11


@pytest.mark.parametrize("draft", ["ngram", "random:micro"])
def test_schemas_and_stop_strings_on_spawned_ranks(draft):
    pytest.importorskip("llguidance")
    word = {"type": "string", "maxLength": 12}
    schema = {"type": "array", "items": {"enum": ["ab", "abab"]}, "minItems": 6, "maxItems": 9}
    letters = {"logit_bias": dict.fromkeys(b"abc", 9.0), "temperature": 1.0, "seed": 2}
    settings = [
        {"json_schema": schema, **letters},
        {"json_schema": word, "frequency_penalty": 0.5, "logprobs": 1, **letters},
        {"json_schema": word, "top_k": 2, **letters},
        {"json_schema": schema},
        {"stop": ["cab", "bac", "aba"], **letters},
    ]

    def outputs(ranks, **options):
        with LLM("random:micro", ranks, device="cpu", **options) as llm:
            found = llm.generate(["x"] * 5, settings=settings, max_new_tokens=80)
            return found, llm._engine.statistics().kept_drafts

    (found, kept), (expected, _) = outputs(1 + (draft != "ngram"), draft=draft), outputs(1)
    assert_same(found, expected)
    assert [each.text for each in found] == [each.text for each in expected]
    assert kept and found[0].finish_reason == found[-1].finish_reason == "stop"


def test_a_draft_whose_logits_are_not_finite_fails_nothing(models, tmp_path):
    broken = write_checkpoint(tmp_path, "llama")
    broken.model.norm.weight.data[0] = torch.nan
    broken.save_pretrained(tmp_path)
    with engine_of(models.checkpoint, draft=tmp_path) as engine:
        [generation] = run(engine, [Request((1, 2), 20)])
    assert answer_of(generation) == greedy_of(models.peer, [1, 2], 20)


def test_a_draft_that_is_wrong_backs_off(models):
    with engine_of(models.checkpoint, draft=models.names["narrow"]) as engine:
        run(engine, [Request((1,), 55)])
        assert 0 < engine.statistics().drafted_tokens <= 3 * 8


def test_another_vocabulary_is_refused_and_other_padding_is_not(models, tmp_path):
    target, draft = tmp_path / "target", tmp_path / "draft"
    peer = write_checkpoint(target, "llama")
    write_checkpoint(draft, "llama", vocab_size=160, **NARROW)
    with pytest.raises(InputError, match="vocabulary: it has 160 tokens, and the target 131"):
        LLM(target, device="cpu", draft=draft)
    for folder in (target, draft):
        write_tokenizer(folder)
    with LLM(target, device="cpu", draft=draft) as llm:
        assert llm.generate([5], max_new_tokens=9).token_ids == greedy_of(peer, [5], 9)
    saved = json.loads((draft / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (draft / "tokenizer.json").write_text(json.dumps(saved))
    with pytest.raises(InputError, match="its token 4 is 'b', and the target's 'a'"):
        LLM(target, device="cpu", draft=draft)
    with pytest.raises(InputError, match="--draft takes ngram or a model"):
        LLM(target, device="cpu", draft=tmp_path / "absent")


def test_the_closing_line_and_the_json_give_the_tokens_kept_per_step(tmp_path, capsys):
    command = ["generate", "random:micro", "--device", "cpu", "--max-new-tokens", "13"]
    command += ["--draft", "random:micro", "--draft-tokens", "3"]
    assert run_in_process(*command, "--prompt", "a", "--json", tmp_path / "out") == 0
    assert json.loads((tmp_path / "out").read_text())["timings"]["tokens_per_step"] == 4
    assert "4.00 tokens kept per step" in capsys.readouterr().err
    (tmp_path / "in").write_text('{"prompt": "a"}\n')
    assert run_in_process(*command, "--input", tmp_path / "in", "--output", tmp_path / "rows") == 0
    assert "4.00 tokens kept per step" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize("launcher", [(), TORCHRUN], ids=["alone", "torchrun"])
def test_a_server_drafts_and_counts(launcher):
    with LLM("random:micro", device="cpu") as llm:
        expected = llm.generate("a", max_new_tokens=13, temperature=1.0, seed=3).text
    flags = ("--device", "cpu", "--cache-tokens", "256", "--draft", "random:micro")
    with served("random:micro", *flags, "--draft-tokens", "3", launcher=launcher) as server:
        chunks = client_of(server.url).completions.create(
            model="random:micro", prompt="a", max_tokens=13, temperature=1.0, seed=3, stream=True
        )
        assert "".join(chunk.choices[0].text for chunk in chunks) == expected
        found = {re.sub("^graphfence_", "", k): v for k, v in metrics_of(server.url).items()}
        server.terminate()
        server.wait(60)
    assert (found["tokens_per_step"], found["kept_draft_tokens_total"]) == (4, 9)


@pytest.mark.slow
@pytest.mark.parametrize("draft", ["ngram", "near"])
def test_compiled_steps_draft_too(models, draft):
    requests = traffic(3, 6, SAMPLINGS[::4])
    options = {"mode": "compile", "draft": models.names[draft]}
    found, counts = answers(models.checkpoint, requests, options, drafts_in=0.8)
    assert_same(found, answers(models.checkpoint, requests)[0])
    assert counts.kept_drafts


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("draft", ["ngram", "near"])
def test_on_a_gpu_float32_gives_plain_decodings_output(models, draft, mode):
    requests = traffic(5, 30, SAMPLINGS if mode in ("eager", "graph") else SAMPLINGS[::4])
    plain = {"device": "cuda", "dtype": "float32", "cache_tokens": 320}
    options = {**plain, "mode": mode, "draft": models.names[draft]}
    found, counts = answers(models.checkpoint, requests, options, drafts_in=0.8)
    assert_same(found, answers(models.checkpoint, requests, plain)[0])
    assert counts.kept_drafts


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mode", "ranks", "draft"),
    [
        ("graph", 1, "ngram"),
        ("graph", 1, "near"),
        ("reduce-overhead", 1, "near"),
        ("graph", 2, "near"),
        ("graph", 3, "narrow"),
    ],
)
def test_on_a_gpu_the_tuned_kernels_give_the_same_bits_when_exact(models, mode, ranks, draft):
    # `narrow` is right only where the noise decides, which it shares with the target.
    requests = traffic(6, 30 if (mode, ranks) == ("graph", 1) else 4) + CROWD[:1]
    plain = {"device": "cuda", "exact": True, "mode": "graph"}
    arguments = models.checkpoint, requests, {**plain, "mode": mode, "draft": models.names[draft]}
    if ranks == 1:
        found, counts = answers(*arguments)
    else:
        found, counts = on_ranks(answers, *arguments, ranks=ranks, device="cuda")[0]
    assert found == answers(models.checkpoint, requests, plain)[0]
    assert counts.kept_drafts


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("draft", ["ngram", "near"])
def test_a_warm_engine_meets_no_new_shape(models, draft, device, monkeypatch):
    monkeypatch.setattr("graphfence.inference.runtime.buffers.Buffers.pads", True)
    if device == "cpu":
        monkeypatch.setattr("graphfence.inference.runtime.buffers.SIZES", (1, 8, 16, 32, 64, 512))
    mode = "graph" if device == "cuda" else "eager"
    options = {"device": device, "draft": models.names[draft]}
    with engine_of(models.checkpoint, mode, 2048, **options) as engine:
        engine._workers._runner.mode.warm_up_calls += device == "cpu"
        engine.warm_up()
        for count in (1, 3, 9):
            run(engine, [request for request, _ in traffic(count, count)])
        assert engine.statistics().drafted_tokens and not engine.statistics().compile_seconds
