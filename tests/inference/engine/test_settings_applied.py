"""Each setting through `LLM`, against transformers' own logits and processors."""

import json
import math
from collections import Counter

import pytest
import torch
from checkpoints import logits_of, prompt_of, write_checkpoint, write_tokenizer
from transformers import GenerationConfig, MinPLogitsWarper

from graphfence import LLM, InputError

PROMPTS = [prompt_of(length, seed=length) for length in (1, 9, 40)]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}{{ mood }}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def peer(folder):
    return write_checkpoint(folder, "llama")


@pytest.fixture(scope="module")
def tokenizer(folder):
    return write_tokenizer(folder, chat_template=TEMPLATE)


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def llm(request, folder, peer, tokenizer):
    with LLM(folder, request.param, device="cpu") as llm:
        yield llm


def generated(peer, prompt, count=24, **fields):
    tokens = torch.tensor([prompt])
    out = peer.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, **fields
    )
    return out[0, len(prompt) :].tolist()


def penalized(peer, prompt, presence, frequency):
    """OpenAI's definition, which transformers lacks."""

    def process(tokens, scores):
        for token, count in Counter(tokens[0, len(prompt) :].tolist()).items():
            scores[0, token] -= presence + frequency * count
        return scores

    return generated(peer, prompt, logits_processor=[process])


def test_each_prompt_of_a_batch_has_its_own_penalties_and_bias(llm, peer):
    prompt = PROMPTS[2]
    plain = generated(peer, prompt)
    cases = [
        ({}, plain),
        ({"repetition_penalty": 1.7}, generated(peer, prompt, repetition_penalty=1.7)),
        ({"repetition_penalty": 0.6}, generated(peer, prompt, repetition_penalty=0.6)),
        ({"presence_penalty": 0.9}, penalized(peer, prompt, 0.9, 0)),
        ({"frequency_penalty": -0.4}, penalized(peer, prompt, 0, -0.4)),
        ({"presence_penalty": -2, "frequency_penalty": 1}, penalized(peer, prompt, -2, 1)),
        ({"logit_bias": {130: 2.5}}, generated(peer, prompt, sequence_bias=[[[130], 2.5]])),
        (
            {"logit_bias": {plain[1]: -math.inf}},
            generated(peer, prompt, suppress_tokens=plain[1:2]),
        ),
    ]
    settings, expected = map(list, zip(*cases, strict=True))
    assert len(set(map(tuple, expected))) == len(cases)
    found = llm.generate([prompt] * len(cases), settings=settings, max_new_tokens=24)
    assert [output.token_ids for output in found] == expected


def test_min_p_draws_from_transformers_tokens(llm, peer):
    scores = logits_of(peer, PROMPTS[1])[-1:] / 2
    kept = MinPLogitsWarper(0.5)(None, scores)[0].isfinite().nonzero().flatten().tolist()
    found = llm.generate([PROMPTS[1]] * 200, max_new_tokens=1, temperature=2, min_p=0.5, seed=0)
    assert 2 < len(kept) < 30 and {output.token_ids[0] for output in found} == set(kept)


def test_logprobs_are_of_the_models_own_distribution(llm, peer):
    drawn = {"temperature": 3, "top_k": 20, "repetition_penalty": 2, "seed": 0, "logprobs": 20}
    settings = [{"logprobs": 0}, drawn, {"logprobs": 3, "logit_bias": {7: 50}}]
    outputs = llm.generate([*PROMPTS, [1]], settings=[*settings, {}], max_new_tokens=6)
    assert (outputs[-1].logprobs, outputs[-1].top_logprobs) == (None, None)
    for output, own in zip(outputs, settings, strict=False):
        rows = logits_of(peer, output.prompt_ids + output.token_ids)[-7:-1].log_softmax(-1)
        assert output.logprobs == pytest.approx(rows[range(6), output.token_ids].tolist(), abs=1e-4)
        for row, alternatives in zip(rows, output.top_logprobs, strict=True):
            values, tokens = row.topk(own["logprobs"])
            assert [token for token, _ in alternatives] == tokens.tolist()
            assert [value for _, value in alternatives] == pytest.approx(values.tolist(), abs=1e-4)


def test_a_stop_string_ends_where_transformers_does(llm, peer, tokenizer):
    words = {"logit_bias": dict.fromkeys([0, 1, 2, *range(120, 131)], -math.inf)}
    banned = {"suppress_tokens": list(words["logit_bias"])}
    text = tokenizer.decode(generated(peer, PROMPTS[1], **banned))
    stop = text[9:14]
    expected = generated(peer, PROMPTS[1], stop_strings=stop, tokenizer=tokenizer, **banned)
    output = llm.generate(PROMPTS[1], stop=["never", stop], **words)
    assert (output.token_ids, output.finish_reason) == (expected, "stop") and len(expected) < 24
    assert output.text == text[: text.index(stop)]
    assert "".join(llm.stream(PROMPTS[1], stop=stop, **words)) == output.text


def test_conversations_are_one_prompt_or_a_batch(llm, peer, tokenizer):
    messages = [{"role": "system", "content": "be"}, {"role": "user", "content": "go"}]
    prompt = tokenizer.apply_chat_template(messages, mood="glad")["input_ids"]
    settings = {"chat_template_kwargs": {"mood": "glad"}, "max_new_tokens": 24}
    output = llm.generate(messages, **settings)
    assert (output.prompt_ids, output.token_ids) == (prompt, generated(peer, prompt))
    assert llm.generate([messages, messages], **settings) == [output, output]
    assert len(llm.logits(messages)) == len(tokenizer.apply_chat_template(messages)["input_ids"])


def test_the_generation_config_gives_transformers_tokens(tmp_path):
    peer, tokenizer = write_checkpoint(tmp_path, "llama"), write_tokenizer(tmp_path)
    plain = generated(peer, PROMPTS[1])
    fields = {
        "repetition_penalty": 1.5,
        "suppress_tokens": plain[:1],
        "bad_words_ids": [plain[1:2]],
    }
    GenerationConfig(**fields, stop_strings=["ab"]).save_pretrained(tmp_path)
    fields |= {"stop_strings": ["ab"], "tokenizer": tokenizer}
    with LLM(tmp_path, device="cpu") as llm:
        found = [output.token_ids for output in llm.generate(PROMPTS, max_new_tokens=24)]
    assert found == [generated(peer, prompt, **fields) for prompt in PROMPTS]


def test_a_schema_binds_its_own_request_and_no_other():
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}
    common = {"temperature": 1, "seed": 0, "max_new_tokens": 30}
    with LLM("random:micro", device="cpu") as llm:
        free = llm.generate(["a", "b", "c"], **common)
        mixed = llm.generate(["a", "b", "c"], settings=[{}, {"json_schema": schema}, {}], **common)
    assert mixed[::2] == free[::2] and mixed[1].finish_reason == "stop"
    values = json.loads(mixed[1].text)
    assert 2 <= len(values) <= 3 and all(type(value) is bool for value in values)


def test_a_prompt_that_cannot_fit_leaves_the_others_their_outputs(folder, peer):
    with (
        LLM(folder, device="cpu", cache_tokens=256) as llm,
        pytest.raises(InputError, match=r"prompt 2 of 3: .*cache") as raised,
    ):
        llm.generate([PROMPTS[0], prompt_of(1000), PROMPTS[1]], max_new_tokens=24)
    first, failed, last = raised.value.outputs
    assert failed is None
    assert [first.token_ids, last.token_ids] == [generated(peer, one) for one in PROMPTS[:2]]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ([{}], "a list of 2"),
        ({"seed": 1, "top_k": 1}, "a list of 2"),
        ([{}, 3], "prompt 2 of 2: .*must be a dict"),
        ([{}, {"sead": None}], "prompt 2 of 2: .*did you mean seed"),
    ],
)
def test_a_mistake_in_a_list_of_settings_says_where(llm, settings, words):
    with pytest.raises(InputError, match=words):
        llm.generate(PROMPTS[:2], settings=settings)
