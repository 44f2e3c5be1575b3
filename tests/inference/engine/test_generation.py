"""One request's state, fed tokens by hand."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
from checkpoints import SMOL, write_config, write_tokenizer
from hypothesis import given
from hypothesis import strategies as st

from graphfence import InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.engine.generation import Generation
from graphfence.inference.engine.settings import make_request
from graphfence.inference.text.tokenizer import open_tokenizer

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 90},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}


class Model:
    def __init__(self, name):
        self.checkpoint = open_checkpoint(name)
        self.tokenizer = open_tokenizer(self.checkpoint)

    def begin(self, prompt="a", changes=(), **settings):
        request = make_request(self.checkpoint, self.tokenizer, prompt, settings)
        request = replace(request, **dict(changes))
        return Generation(request, self.tokenizer, self.checkpoint.spec.vocabulary)


@pytest.fixture(scope="module")
def smol():
    return Model(SMOL)


@pytest.fixture(scope="module", params=[SMOL, "random:micro"])
def model(request, smol):
    return smol if request.param == SMOL else Model(request.param)


def allowed(generation):
    bits = np.unpackbits(np.frombuffer(generation.allowed(), np.uint8), bitorder="little")
    return bits.nonzero()[0].tolist()


@given(
    text=st.text("ab 東", min_size=1, max_size=20),
    stops=st.lists(st.text("ab 東", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_a_stop_string_ends_the_text_and_never_shows_in_part(model, text, stops):
    tokens = model.tokenizer.encode(text)
    generation, shown = model.begin(stop=stops, max_new_tokens=len(tokens)), []
    for token in tokens:
        generation.add(token)
        shown.append(generation.text)
    expected = (text, "length")
    for count in range(1, len(tokens) + 1):
        so_far = model.tokenizer.decode(tokens[:count])
        if so_far.endswith("\ufffd"):
            continue
        if starts := [so_far.index(stop) for stop in stops if stop in so_far]:
            expected = (so_far[: min(starts)], "stop")
            break
    output = generation.output()
    assert (output.text, output.finish_reason, output.token_ids) == (*expected, tokens[:count])
    assert all(output.text.startswith(earlier) for earlier in shown)


def test_text_is_held_back_only_while_it_may_start_a_stop_string():
    generation, shown = Model("random:micro").begin(stop="aab"), []
    for token in b"xaaacaab":
        generation.add(token)
        shown.append(generation.text)
    assert shown == ["x", "x", "x", "xa", "xaaac", "xaaac", "xaaac", "xaaac"] and generation.done


def test_an_end_token_is_a_token_but_no_text(smol):
    generation = smol.begin(logprobs=1, max_new_tokens=3)
    for token in (81, 1, 2, 81):
        generation.add(token, -1.0, [(5, -0.5), (6, -2.0)])
    output = generation.output()
    assert (output.token_ids, output.text, output.finish_reason) == ([81, 1, 2], "a", "stop")
    assert (output.logprobs, output.top_logprobs) == ([-1.0] * 3, [[(5, -0.5)]] * 3)


def test_a_prompt_that_is_only_scored_ends_with_its_last_score(smol):
    changes = {"limit": 0, "scores_prompt": True}
    assert smol.begin([5], changes).done
    generation = smol.begin([5, 6, 7], changes, logprobs=0)
    generation.add_score(-1.0)
    assert not generation.done
    generation.add_score(-2.0)
    assert generation.done and generation.prompt_logprobs == [-1.0, -2.0]


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_any_allowed_tokens_fit_the_schema(model, ignore_eos):
    choose = random.Random(0).choice
    for schema in [PERSON, PERSON["properties"]["age"]] * 10:
        generation = model.begin(json_schema=schema, ignore_eos=ignore_eos)
        while not generation.done:
            assert len(generation.allowed()) == -(-model.checkpoint.spec.vocabulary // 32) * 4
            generation.add(choose(allowed(generation)))
        value = json.loads(generation.text)
        if schema is PERSON:
            assert list(value) == ["name", "age"] and len(value["name"]) <= 6
            value = value["age"]
        assert type(value) is int and 3 <= value <= 90 and generation.finish_reason == "stop"


def test_a_vocabulary_may_be_larger_than_its_tokenizer(tmp_path):
    write_config(tmp_path, vocab_size=200, eos_token_id=[2, 1])
    peer = write_tokenizer(tmp_path)
    generation = Model(str(tmp_path)).begin(json_schema={"enum": [1, 12]})
    generation.add(peer.convert_tokens_to_ids("<0x31>"))
    assert allowed(generation) == [1, 2, peer.convert_tokens_to_ids("<0x32>")]


def test_a_token_outside_the_grammar_fails_the_generation(model):
    generation = model.begin(json_schema=PERSON)
    generation.add(100)
    assert generation.done and isinstance(generation.error, InputError) and allowed(generation)


@pytest.mark.parametrize(("drops", "text"), [(True, "b c"), (False, " b c")])
def test_stop_strings_see_the_space_that_sentencepiece_drops(tmp_path, drops, text):
    write_config(tmp_path, vocab_size=200)
    tokens = write_tokenizer(tmp_path).convert_tokens_to_ids(["▁b", "▁c"])
    model = Model(str(tmp_path))
    for stop, expected in (("z", text), (" b", "")):
        request = model.begin(stop=stop, max_new_tokens=2).request
        generation = Generation(request, model.tokenizer, 200, drops_first_space=drops)
        for token in tokens:
            generation.add(token)
        assert generation.text == expected
