"""Which schemas are taken, and that an answer to one can always be finished."""

import json
import pathlib
from decimal import Decimal

import pydantic
import pytest
from chat_models import HELLO, answer, byte_tokenizer, spelt
from checkpoints import SMOL

from graphfence import InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.engine.model import Model, RequestBuilder
from graphfence.inference.text.chat import ChatRequest, ResponseSchema
from graphfence.inference.text.schemas import MAX_PROPERTIES, schema_grammar
from graphfence.inference.text.tokenizer import open_tokenizer

BIG = 1234567890123456789


@pytest.fixture(scope="module")
def takes():
    tokenizer = byte_tokenizer("{{ messages[0].content }}", added=["<think>", "[CITE]"])

    def takes(schema, value, strict=True):
        chat = ChatRequest(HELLO, response_schema=ResponseSchema(schema, strict))
        done = answer(tokenizer, spelt(tokenizer, text := json.dumps(value)), chat)
        return done is not None and (done.content, done.finish) == (text, "stop")

    return takes


@pytest.fixture(scope="module")
def smol():
    """SmolLM2's tokenizer, with a template that opens reasoning. No weights are loaded."""
    checkpoint = open_checkpoint(SMOL)
    tokenizer = open_tokenizer(checkpoint, "{{ messages[0].content }}<think>")
    return Model(checkpoint, tokenizer, options=None, ranks=1)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    "schema", [{"enum": [BIG, BIG + 2]}, {"items": {"const": {"id": -BIG}}}, {"minimum": 2**64}]
)
def test_an_integer_that_would_change_is_refused(schema, strict):
    with pytest.raises(InputError, match=r"past 2\^"):
        schema_grammar(schema, strict=strict)


def test_a_large_bound_is_never_passed(takes):
    int64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    assert takes(int64, BIG) and takes(int64, -BIG) and not takes(int64, 2**63)
    # The nearest float64 is 21 below the bound.
    assert not takes({**int64, "minimum": BIG}, BIG - 1)
    assert takes({**int64, "minimum": BIG}, BIG + 1000)
    assert takes({"properties": {"enum": {"default": BIG}}}, {"enum": BIG})


def test_fixed_text_may_spell_an_added_token(takes, smol):
    assert takes({"const": "<s> <think> [CITE]"}, "<s> <think> [CITE]")
    generation = smol.begin(
        RequestBuilder(smol, {"json_schema": {"const": "cat <filename>"}}).request("a")
    )
    while not generation.done:
        generation.add(int.from_bytes(generation.allowed(), "little").bit_length() - 1)
    assert (generation.text, generation.error) == ('"cat <filename>"', None)


def test_an_object_may_have_as_many_optional_properties_as_the_limit_says(takes):
    properties = {f"p{n}": {"type": "integer"} for n in range(MAX_PROPERTIES)}
    assert takes({"type": "object", "properties": properties}, {"p1": 1, "p999": 2})


def test_a_definition_that_can_never_end_is_refused(takes):
    link = {"type": "object", "properties": {"next": {"$ref": "#/$defs/link"}}}
    schema = {"properties": {"first": {"$ref": "#/$defs/link"}}, "$defs": {"link": link}}
    assert takes(schema, {"first": {"next": {}}})
    with pytest.raises(InputError, match="must contain itself"):
        schema_grammar({**schema, "$defs": {"link": {**link, "required": ["next"]}}})


@pytest.mark.parametrize(
    ("kind", "right", "wrong"),
    [
        (set[int], [1, 2], ["a"]),
        (pathlib.Path, "a/b", 1),
        (pydantic.UUID4, "f47ac10b-58cc-4372-a567-0e02b2c3d479", 1),
        (Decimal, "1.5", []),
    ],
)
def test_a_schema_that_is_not_strict_is_enforced_as_far_as_it_can_be(takes, kind, right, wrong):
    schema = pydantic.create_model("Model", value=(kind, ...)).model_json_schema()
    assert takes(schema, {"value": right}, strict=False)
    assert not takes(schema, {"value": wrong}, strict=False)
    if kind is not Decimal:
        with pytest.raises(InputError, match="cannot be enforced"):
            schema_grammar(schema)


def test_llm_keeps_reasoning_out_of_json_and_away_from_stop_strings(smol):
    def output(text, **settings):
        generation = smol.begin(RequestBuilder(smol, {"chat": True, **settings}).request("a"))
        for token in [*smol.tokenizer.encode(text), 2]:
            generation.add(token)
        assert generation.error is None
        return generation.output().reasoning, generation.output().text

    assert output("Hm.</think>\n[1]", json_schema={"type": "array"}) == ("Hm.", "[1]")
    assert output("Q: a</think> Paris. Q: b", stop="Q:") == (None, "Q: a</think> Paris. ")
