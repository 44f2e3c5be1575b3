"""Prompts and settings as requests. No model runs."""

import functools
import json
import math
from dataclasses import replace

import pytest
from checkpoints import SMOL, write_config
from transformers import AutoTokenizer

from graphfence import InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.engine.generation_config import note_unapplied
from graphfence.inference.engine.settings import make_request
from graphfence.inference.text.tokenizer import open_tokenizer


@functools.cache
def opened(model):
    checkpoint = open_checkpoint(model)
    return checkpoint, open_tokenizer(checkpoint)


def request(prompt="a", model=SMOL, config=None, **settings):
    checkpoint, tokenizer = opened(model)
    if config is not None:
        checkpoint = replace(checkpoint, generation=config)
    return make_request(checkpoint, tokenizer, prompt, settings)


def nested(depth):
    return functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(depth), {})


def chained(count):
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(count)}
    return {"$ref": "#/$defs/0", "$defs": {**links, str(count): {}}}


def test_a_definition_may_be_used_any_number_of_times():
    properties = {str(n): {"$ref": "#/$defs/0"} for n in range(1000)}
    assert request(json_schema={"properties": properties, "$defs": chained(200)["$defs"]}).grammar


def test_a_conversation_has_transformers_ids():
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "One,\ntwo")]
    messages = [{"role": role, "content": content} for role, content in turns]
    peer = AutoTokenizer.from_pretrained(SMOL)
    expected = peer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert list(request(messages).prompt) == expected
    parts = [{"type": "text", "text": "One,"}, {"type": "text", "text": "two"}]
    assert list(request([*messages[:3], {"role": "user", "content": parts}]).prompt) == expected
    going_on = {"continue_final_message": True}
    expected = peer.apply_chat_template(messages[:3], **going_on)["input_ids"]
    assert list(request(messages[:3], chat_template_kwargs=going_on).prompt) == expected


def test_the_generation_config_gives_what_is_left_out():
    config = {"do_sample": True, "min_p": 0.1, "repetition_penalty": 1.2, "stop_strings": "END"}
    found = request(config=config)
    assert (found.sampling.min_p, found.sampling.repetition_penalty) == (0.1, 1.2)
    assert found.sampling.temperature == 1 and found.stop == ("END",)
    found = request(config=config, min_p=0, repetition_penalty=1, stop=[])
    assert (found.sampling.min_p, found.sampling.repetition_penalty, found.stop) == (0, 1, ())


@pytest.mark.parametrize(
    "neutral", [{"top_p": 1}, {"top_k": 0}, {"top_k": -1}, {"top_k": 49152}, {"min_p": 0}], ids=str
)
def test_a_setting_that_cuts_nothing_leaves_a_greedy_model_greedy(neutral):
    greedy = {"temperature": 0.7, "top_k": 20, "top_p": 0.9}
    assert not request(config=greedy, **neutral).sampling.draws
    assert request(config={**greedy, "do_sample": True}, **neutral).sampling.temperature == 0.7


@pytest.mark.parametrize("cut", [{"top_p": 0.9}, {"top_k": 2}, {"min_p": 0.1}], ids=str)
def test_a_setting_that_cuts_turns_sampling_on(cut):
    assert request(config={}, **cut).sampling.temperature == 1


@pytest.mark.parametrize("generation_config", [None, "{}"])
def test_end_tokens_may_be_only_in_text_config(generation_config, tmp_path):
    text = {"vocab_size": 64, "num_hidden_layers": 1, "eos_token_id": [1, 7]}
    fields = {"model_type": "gemma3", "eos_token_id": None, "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    if generation_config:
        (tmp_path / "generation_config.json").write_text(generation_config)
    assert request([3], str(tmp_path)).end_tokens == (1, 7)


def test_a_ban_in_the_generation_config_outweighs_a_bias():
    config = {"suppress_tokens": [5, 10**6], "bad_words_ids": [[2], [7]], "eos_token_id": 2}
    bias = request(config=config, logit_bias={"5": 3, 6: 1}).sampling.logit_bias
    assert bias == ((5, -math.inf), (6, 1.0), (7, -math.inf))


def test_a_stop_string_may_be_a_special_token():
    assert request(stop="<|im_start|>").end_tokens == (1, 2)


def test_config_json_stands_in_for_a_missing_generation_config(tmp_path):
    write_config(tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())
    fields |= {"repetition_penalty": 1.5, "stop_strings": ["a"]}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert request([1], str(tmp_path), stop=[]).sampling.repetition_penalty == 1.5
    with pytest.raises(InputError, match="stop_strings included, need a tokenizer"):
        request([1], str(tmp_path))


def test_a_config_that_changes_nothing_gets_no_note(caplog):
    from transformers import GenerationConfig

    defaults = GenerationConfig._get_default_generation_params()
    note_unapplied(replace(opened(SMOL)[0], generation=defaults))
    note_unapplied(opened(SMOL)[0])
    assert request(config=defaults).prompt and not caplog.messages


@pytest.mark.parametrize(
    ("prompt", "settings", "words"),
    [
        ("a", {"temprature": 1}, "no setting 'temprature': did you mean temperature?"),
        ("a", {"n": 2}, "no setting 'n': use chat,"),
        ("a", {"chat": "false"}, "must be true or false"),
        ("a", {"logprobs": True}, "give 0 for the chosen token alone"),
        ("a", {"logprobs": 21}, "from 0 to 20"),
        ("a", {"min_p": "x" * 10**6}, "min_p is 'xxx"),
        ("a", {"seed": nested(5000)}, "seed is {"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty is 0"),
        ("a", {"presence_penalty": math.nan}, "presence_penalty is nan"),
        ("a", {"logit_bias": {"the": 1}}, "use token ids"),
        ("a", {"logit_bias": {49152: 1}}, "from 0 to 49151"),
        ("a", {"logit_bias": {1: math.inf}}, "adds inf to token 1"),
        ("a", {"logit_bias": [1]}, "must be a dict"),
        ("a", {"logit_bias": dict.fromkeys(range(49152), -math.inf)}, "every token is banned"),
        ("a", {"stop": ""}, "must have 1 to 1000"),
        ("a", {"stop": [2]}, "text or a list of texts"),
        ("a", {"stop": ["a"] * 65}, "the limit is 64"),
        ("a", {"json_schema": "{}"}, "must be a dict"),
        ("a", {"json_schema": {"enum": [{1}]}}, "is not JSON"),
        ("a", {"json_schema": nested(64)}, "more than 64 deep"),
        ("a", {"json_schema": nested(5000)}, "more than 64 deep"),
        ("a", {"json_schema": chained(3000)}, "may lead more than 1,000 deep"),
        ("a", {"json_schema": {"required": list(map(str, range(1001)))}}, "1,001 properties"),
        ("a", {"json_schema": {"const": "a" * 200_000}}, "more than 200,000 characters"),
        ("a", {"json_schema": {"uniqueItems": True}}, "cannot be enforced: .*uniqueItems"),
        ("a", {"json_schema": {"not": {"const": 1}, "x-guidance": {"lenient": True}}}, "enforced"),
        ("a", {"json_schema": {"oneOf": [{"type": "number"}, {"const": 1}]}}, "write anyOf"),
        ("a", {"json_schema": {"$ref": "#/missing"}}, "cannot be enforced"),
        ("a", {"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "enforced"),
        ("a", {"chat_template_kwargs": {"a": 1}}, "add --chat"),
        ("a", {"config": {"top_p": 2}}, "the checkpoint's top_p is 2"),
        ("a" * 20_000_000, {}, "the limit is 1,000,000"),
        ("a" * 20_000_000, {"chat": True}, "the limit is 1,000,000"),
        ("\udcff", {"chat": True}, "not UTF-8"),
        ([1], {"chat": True}, "not to token ids"),
        ({"role": "user", "content": "a"}, {}, "in a list"),
        ([{"content": "a"}], {}, "message 1 has no role"),
        ([{"role": "user", "content": "a"}, "b"], {}, "message 2 has no role"),
        ([{"role": "user", "text": "a"}], {}, "content of message 1 is None"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "type 'image'.*must be text"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) and value.isascii() else "",
)
def test_a_mistake_is_one_short_line(prompt, settings, words):
    with pytest.raises(InputError, match=words) as raised:
        request(prompt, **settings)
    assert "\n" not in str(raised.value) and len(str(raised.value)) < 400
