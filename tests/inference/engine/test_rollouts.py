"""What a trainer asks of a rollout: where it ends, and its log-probabilities, drawn or scored."""

import json
from dataclasses import replace

import pytest
import torch
from checkpoints import logits_of, prompt_of, write_checkpoint, write_tokenizer
from commands import run_in_process
from draft_traffic import answers, traffic
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from graphfence import LLM, InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.models.decoder import Decoder

PROMPTS = [prompt_of(length, seed=length) for length in (1, 9, 40)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def peer(folder):
    write_tokenizer(folder)
    return write_checkpoint(folder, "llama")


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def llm(request, folder, peer):
    with LLM(folder, request.param, device="cpu") as llm:
        yield llm


def generated(peer, prompt, **fields):
    tokens = torch.tensor([prompt])
    mask = torch.ones_like(tokens)
    out = peer.generate(tokens, attention_mask=mask, max_new_tokens=12, pad_token_id=0, **fields)
    return out[0, len(prompt) :].tolist()


def scored(peer, prompt, completion, temperature=1.0):
    rows = (logits_of(peer, prompt + completion)[len(prompt) - 1 : -1] / temperature).log_softmax(1)
    return rows[range(len(completion)), completion].tolist()


def test_stop_tokens_and_the_minimum_length_end_where_transformers_does(llm, peer):
    prompt = PROMPTS[1]
    ends = [generated(peer, prompt)[2], 130]
    minimums = (0, 2, 3, 7, 99)
    settings = [{"min_new_tokens": least} for least in minimums]
    found = llm.generate([prompt] * 5, settings=settings, stop_token_ids=ends, max_new_tokens=12)
    expected = [
        generated(peer, prompt, eos_token_id=ends, min_new_tokens=min(least, 12))
        for least in minimums
    ]
    assert [each.token_ids for each in found] == expected
    assert len(expected[0]) == len(expected[1]) == 3 < len(expected[2])
    assert (found[0].finish_reason, found[-1].finish_reason) == ("stop", "length")


def test_the_minimum_length_holds_under_drafts_and_preemption(folder, peer):
    # The end token is so likely that it comes as soon as it may.
    requests = [
        (replace(request, limit=40, end_tokens=(77,), min_new_tokens=3 * number), steps)
        for number, (request, steps) in enumerate(traffic(0, 8, [{"logit_bias": ((77, 50.0),)}]))
    ]
    options = {"draft": "ngram", "draft_tokens": 3, "cache_tokens": 96}
    found, counts = answers(open_checkpoint(str(folder)), requests, options, like_a_gpu=True)
    assert [each.token_ids.index(77) for each in found] == list(range(0, 24, 3))
    assert counts.drafted_tokens and counts.preemptions


def test_the_generation_configs_minimum_length_applies(tmp_path):
    peer = write_checkpoint(tmp_path, "llama")
    fields = {"eos_token_id": generated(peer, PROMPTS[1])[1], "min_new_tokens": 4}
    GenerationConfig(**fields).save_pretrained(tmp_path)
    with LLM(tmp_path, device="cpu") as llm:
        found = llm.generate(PROMPTS[1], max_new_tokens=12).token_ids
        assert found == generated(peer, PROMPTS[1], **fields) and len(found) > 4
        assert len(llm.generate(PROMPTS[1], min_new_tokens=0).token_ids) == 2


def test_a_schema_ends_a_short_answer_and_a_stop_token_cuts_it():
    with LLM("random:micro", device="cpu") as llm:
        for schema, text in (({"const": "ab"}, '"ab"'), ({"enum": [7]}, "7")):
            assert llm.generate("a", json_schema=schema, min_new_tokens=20).text == text
        with pytest.raises(InputError, match="stop_token_ids cut the JSON short"):
            llm.generate("a", json_schema={"const": "abc"}, stop_token_ids=[ord("b")])


def test_processed_logprobs_are_those_of_transformers_processors(llm, peer):
    cases = [
        ({"temperature": 0.7}, [TemperatureLogitsWarper(0.7)]),
        (
            {"repetition_penalty": 2.0, "temperature": 3.0, "top_k": 9, "top_p": 0.6},
            [
                RepetitionPenaltyLogitsProcessor(2.0),
                TemperatureLogitsWarper(3.0),
                TopKLogitsWarper(9),
                TopPLogitsWarper(0.6),
            ],
        ),
        ({"repetition_penalty": 0.5}, [RepetitionPenaltyLogitsProcessor(0.5)]),
        ({"temperature": 3.0, "top_k": 4, "logprobs_mode": "raw"}, []),
    ]
    common = {"logprobs": 20, "logprobs_mode": "processed", "max_new_tokens": 5, "seed": 0}
    outputs = llm.generate([PROMPTS[2]] * 4, settings=[own for own, _ in cases], **common)
    for output, (_, processors) in zip(outputs, cases, strict=True):
        for index, token in enumerate(output.token_ids):
            before = output.prompt_ids + output.token_ids[:index]
            logits = logits_of(peer, before)[-1:]
            row = LogitsProcessorList(processors)(torch.tensor([before]), logits)[0].log_softmax(0)
            assert output.logprobs[index] == pytest.approx(row[token].item(), abs=1e-4)
            values, tokens = row.topk(min(20, int(row.isfinite().sum())))
            expected = dict(zip(tokens.tolist(), values.tolist(), strict=True))
            assert dict(output.top_logprobs[index]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_scores_are_transformers_logprobs(llm, peer, temperature):
    # The last pair crosses the end of a step, and the second finds its prompt in the cache.
    prompts = [PROMPTS[2], PROMPTS[2], PROMPTS[0], PROMPTS[1], prompt_of(1700)]
    completions = [prompt_of(length, seed=7) for length in (20, 1, 3, 0, 600)]
    found = llm.score(prompts, completions, temperature=temperature)
    for ours, prompt, completion in zip(found, prompts, completions, strict=True):
        assert ours == pytest.approx(scored(peer, prompt, completion, temperature), abs=2e-4)
    assert llm.score(prompts[0], completions[0], temperature) == pytest.approx(found[0], abs=1e-4)


def test_score_computes_logits_for_the_completions_alone_and_few_at_a_time(
    folder, peer, monkeypatch
):
    rows, logits = [], Decoder.logits
    monkeypatch.setattr(Decoder, "logits", lambda *a: rows.append(len(a[1])) or logits(*a))
    with LLM(folder, device="cpu") as llm:
        llm.score([prompt_of(300)] * 6, [prompt_of(100, seed) for seed in range(6)])
        assert rows == [256, 256, 88]
        assert llm._engine.statistics().cached_tokens == 5 * 288


@pytest.mark.parametrize("mode", ["eager", pytest.param("compile", marks=pytest.mark.slow)])
def test_exact_scores_are_the_bits_with_which_the_tokens_were_drawn(folder, peer, mode):
    settings = {"logprobs": 0, "logprobs_mode": "processed", "max_new_tokens": 9, "seed": 0}
    with LLM(folder, 2, device="cpu", dtype="bfloat16", exact=True, mode=mode) as llm:
        drawn = llm.generate(PROMPTS, temperature=0.7, **settings)
    with LLM(folder, 1, device="cpu", dtype="bfloat16", exact=True) as llm:
        found = llm.score(PROMPTS, [each.token_ids for each in drawn], temperature=0.7)
    assert found == [each.logprobs for each in drawn]


def test_a_completion_may_be_text():
    with LLM("random:micro", device="cpu") as llm:
        assert llm.score(["ab", "c"], ["de", ""]) == [llm.score(list(b"ab"), list(b"de")), []]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([[1], [2]], [[3]]), "a list of 2"),
        (([[1], [2]], [3, 4]), "prompt 1 of 2 .*text or a list of token ids"),
        (([1], [131]), "token 131 is outside"),
        (([], []), "empty"),
        (([1] * 4000, [1] * 97), "context is 4096"),
        (([1], [2], 0), "temperature is 0"),
        (([1], [2], float("nan")), "temperature is nan"),
    ],
)
def test_a_mistake_in_score_is_named(llm, arguments, words):
    with pytest.raises(InputError, match=words):
        llm.score(*arguments)


@pytest.mark.parametrize(
    "settings",
    [
        {"stop_token_ids": 5},
        {"stop_token_ids": [131]},
        {"stop_token_ids": ["a"]},
        {"min_new_tokens": -1},
        {"logprobs_mode": "processed_logprobs"},
    ],
)
def test_a_bad_setting_is_named(llm, settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        llm.generate([1], **settings)


def test_flags_and_the_lines_of_a_file_take_the_settings(folder, peer, tmp_path):
    settings = {"stop_token_ids": [5, 77], "logprobs": 0, "logprobs_mode": "processed"}
    common = {"prompt": PROMPTS[1], "logit_bias": {77: 9}}
    lines = [{**common, **settings, "min_new_tokens": 3}]
    lines.append({"custom_id": "b", "body": {**common, **settings, "min_tokens": 3}})
    (tmp_path / "own").write_text("\n".join(map(json.dumps, lines)))
    (tmp_path / "plain").write_text(json.dumps(common))
    flags = ["--stop-token-ids=5", "--stop-token-ids=77", "--min-new-tokens=3", "--logprobs=0"]
    rows = []
    for name, more in (("own", []), ("plain", [*flags, "--logprobs-mode=processed"])):
        files = ["--input", tmp_path / name, "--output", tmp_path / f"{name}.out"]
        assert run_in_process("generate", folder, "--device=cpu", *files, *more) == 0
        rows += map(json.loads, (tmp_path / f"{name}.out").read_text().splitlines())
    expected = generated(
        peer, PROMPTS[1], eos_token_id=[5, 77], min_new_tokens=3, sequence_bias=[[[77], 9.0]]
    )
    assert [row["token_ids"] for row in rows] == [expected] * 3 and len(expected) == 4
    # The bias makes the last token nearly certain, which its raw log-probability does not show.
    assert all(row["logprobs"][-1] > -0.5 for row in rows)
    assert scored(peer, PROMPTS[1], expected)[-1] < -2
