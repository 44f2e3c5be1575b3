"""Each family's format is found from its template, and its grammar takes just its calls."""

import copy
import json
from dataclasses import replace

import pytest
from checkpoints import SMOL

from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.server.dialects import (
    GRANITE_3,
    HERMES,
    LLAMA_3,
    MISTRAL,
    MISTRAL_LIST,
    find_dialect,
    spell_out,
)
from graphfence.inference.server.protocol import Function
from graphfence.inference.server.tool_grammar import tool_grammar
from graphfence.inference.text.grammar import Matcher, schema_grammar
from graphfence.inference.text.tokenizer import open_tokenizer

END, VOCABULARY = 2, 49_160
CITY = {"properties": {"city": {"$ref": "#/$defs/c"}}, "$defs": {"c": {"enum": ["Oslo"]}}}
FUNCTIONS = [Function(name="get", parameters=CITY, strict=True), Function(name="get_time")]
OSLO = [("get", {"city": "Oslo"})]


@pytest.fixture(scope="module")
def tokenizer():
    """SmolLM2's, with the markers of the others as tokens."""
    tokenizer = open_tokenizer(open_checkpoint(SMOL))
    markers = ["<tool_call>", "</tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "[ARGS]"]
    tokenizer.pretrained.add_tokens(markers[:2])
    tokenizer.pretrained.add_tokens(markers[2:], special_tokens=True)
    return tokenizer


def with_template(tokenizer, template):
    tokenizer = copy.copy(tokenizer)
    tokenizer.pretrained = copy.copy(tokenizer.pretrained)
    tokenizer.pretrained.chat_template = template
    return tokenizer


def template_that_writes(call):
    call = call.replace("NAME", "{{ c.function.name }}").replace("ID!", "{{ c.id }}")
    call = call.replace("VALUES", "{{ c.function.arguments | tojson }}")
    loop = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
    return "{{ tools | tojson }}" + loop + call + "{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("call", "form"),
    [
        ('<tool_call>\n{"name": "NAME", "arguments": VALUES}\n</tool_call>', HERMES),
        ('[TOOL_CALLS] [{"name": "NAME", "arguments": VALUES, "id": "ID!"}]', MISTRAL_LIST),
        ("[TOOL_CALLS]NAME[ARGS]VALUES", MISTRAL),
        ("[TOOL_CALLS]NAME[CALL_ID]ID![ARGS]VALUES", MISTRAL),
        ('{"name": "NAME", "parameters": VALUES}', LLAMA_3),
        ("<tool_call>\n<function=NAME>VALUES</function>\n</tool_call>", None),
    ],
)
def test_the_format_is_the_one_that_the_template_writes(tokenizer, call, form):
    assert find_dialect(with_template(tokenizer, template_that_writes(call))).calls == form


def test_calls_that_a_template_asks_for_and_never_shows_are_written_for_it(tokenizer):
    asking = "Answer with <|tool_call|>." + template_that_writes("") + "</think>"
    dialect = find_dialect(with_template(tokenizer, asking))
    assert (dialect.calls, dialect.thought) == (GRANITE_3, ("<think>", "</think>"))
    call = {"function": {"name": "f", "arguments": {"a": 1}}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}]
    result = {"role": "tool", "content": "2"}
    assert spell_out(dialect, [*turns, result], [{}]) == [
        {"role": "assistant", "content": '<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]'},
        result,
    ]


def takes(tokenizer, grammar, tokens):
    matcher = Matcher(grammar, tokenizer, VOCABULARY, (END,))
    for token in [*tokens, END]:
        if not matcher.allowed()[token // 8] >> token % 8 & 1:
            return False
        matcher.add(token)
    return True


@pytest.mark.parametrize("forced", [True, False])
@pytest.mark.parametrize(
    "form",
    [
        *(HERMES, GRANITE_3, MISTRAL_LIST, MISTRAL, LLAMA_3),
        replace(GRANITE_3, marker="<spelt>", start="<spelt>["),
    ],
    ids=lambda form: form.marker,
)
def test_a_grammar_takes_right_calls_and_no_wrong_ones(tokenizer, form, forced):
    added = tokenizer.pretrained.get_added_vocab()
    grammar = tool_grammar(form, FUNCTIONS, added, several=True, forced=forced)

    def taken(text):
        return takes(tokenizer, grammar, tokenizer.encode(text))

    assert taken(form.write(OSLO))
    assert taken(form.write([("get_time", {}), *OSLO])) == (form.separator is not None)
    assert taken("It is {sunny}.") != forced
    for wrong in (("get", {"city": "Rome"}), ("get", {"town": "Oslo"}), ("set", {})):
        assert not taken(form.write([wrong]))


def test_a_call_may_stand_for_an_answer_with_a_schema(tokenizer):
    added, answer = tokenizer.pretrained.get_added_vocab(), schema_grammar({"type": "array"})
    grammar = tool_grammar(HERMES, FUNCTIONS, added, several=False, forced=False, answer=answer)
    texts = [HERMES.write(OSLO), json.dumps([1, 2]), "{}", HERMES.write(OSLO * 2)]
    taken = [takes(tokenizer, grammar, tokenizer.encode(text)) for text in texts]
    assert taken == [True, True, False, False]
    with pytest.raises(InputError, match="response_format"):
        tool_grammar(LLAMA_3, FUNCTIONS, added, several=False, forced=False, answer=answer)


def test_arguments_may_escape_what_is_not_ascii(tokenizer):
    function = Function(name="get", parameters={"properties": {"city": {"type": "string"}}})
    grammar = tool_grammar(LLAMA_3, [function], {}, several=False, forced=True)
    for escapes in (True, False):
        call = {"name": "get", "parameters": {"city": "Tromsø 🦊"}}
        assert takes(tokenizer, grammar, tokenizer.encode(json.dumps(call, ensure_ascii=escapes)))
