"""Answers as each family writes them, cut at every place."""

import pytest
from transformers.utils.chat_parsing import ResponseParser

from graphfence.inference.server import dialects
from graphfence.inference.server.dialects import GRANITE_3, HERMES, LLAMA_3, MISTRAL, MISTRAL_LIST
from graphfence.inference.server.parsing import MarkupParser, TemplateParser

THINK = ("<think>", "</think>")
OSLO, NOW = ("weather", '{"city": "Oslo"}'), ("time", "{}")
TRICKY = r'{"a": {"b": "} </tool_call> \" \\"}, "c": [{}]}'


def tagged(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def parse(parser, pieces):
    reasoning, content, calls = "", "", []
    for place, piece in enumerate(pieces, start=1):
        parsed = parser.feed(piece, last=place == len(pieces))
        reasoning += parsed.reasoning
        content += parsed.content
        for call in parsed.calls:
            if call.name is not None:
                assert call.index == len(calls)
                calls.append((call.name, ""))
            calls[call.index] = (calls[call.index][0], calls[call.index][1] + call.arguments)
    return reasoning, content, calls


def cuts(text):
    return [[text], [*text, ""], *([text[:at], text[at:]] for at in range(len(text)))]


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (None, "  a < b <think> \n", ("", "  a < b <think> \n", [])),
        (None, "<think>\nHm, <b>.\n</think>\n\nYes. ", ("Hm, <b>.", "Yes. ", [])),
        (None, "<think>\nCut sho", ("Cut sho", "", [])),
        (None, " <thin", ("", " <thin", [])),
        (HERMES, "Plain <tool \n", ("", "Plain <tool \n", [])),
        (HERMES, tagged(*OSLO), ("", "", [OSLO])),
        (HERMES, tagged("weather", TRICKY), ("", "", [("weather", TRICKY)])),
        (
            HERMES,
            f"<think>\nNot {tagged(*NOW)}\n</think>\n\nWait.\n{tagged(*OSLO)}\n{tagged(*NOW)}\n",
            (f"Not {tagged(*NOW)}", "Wait.", [OSLO, NOW]),
        ),
        (HERMES, f"{tagged(*OSLO)}\n[1] And\n{tagged(*NOW)}", ("", "[1] And", [OSLO, NOW])),
        (HERMES, "Use <tool_call> tags.", ("", "Use <tool_call> tags.", [])),
        (HERMES, '<tool_call>\n{"name": "wea', ("", '<tool_call>\n{"name": "wea', [])),
        (HERMES, tagged(*OSLO)[:-18], ("", "", [("weather", '{"city": "Os')])),
        (HERMES, tagged(*OSLO).replace("}}", "}"), ("", "", [OSLO])),
        (HERMES, '<tool_call>{"name": "time"}</tool_call>', ("", "", [NOW])),
        (HERMES, "<tool_call>[1]</tool_call>", ("", "<tool_call>[1]</tool_call>", [])),
        (
            GRANITE_3,
            '<|tool_call|>[{"arguments": {"city": "Oslo"}, "name": "weather"}, '
            '{"name": "time", "arguments": {}}]',
            ("", "", [OSLO, NOW]),
        ),
        (
            MISTRAL_LIST,
            '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Oslo"}, "id": "abcdef123"}, '
            '{"name":"time","arguments":{}}]',
            ("", "", [OSLO, NOW]),
        ),
        (
            MISTRAL,
            'So.[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]time[CALL_ID]abc[ARGS]{}',
            ("", "So.", [OSLO, NOW]),
        ),
        (LLAMA_3, '\n{"name": "weather", "parameters": {"city": "Oslo"}}', ("", "", [OSLO])),
        (
            LLAMA_3,
            '<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}'
            '; {"name": "time", "parameters": {}}',
            ("", "", [OSLO, NOW]),
        ),
        (LLAMA_3, ' {"name": "Ann", "age": 3}', ("", ' {"name": "Ann", "age": 3}', [])),
    ],
)
def test_an_answer_parses_alike_wherever_it_is_cut(form, text, expected):
    for pieces in cuts(text):
        assert parse(MarkupParser(form, {"weather", "time"}, THINK), pieces) == expected, pieces


def test_reasoning_that_the_prompt_opened_is_reasoning():
    for pieces in cuts("Hm.\n</think>\nYes."):
        parser = MarkupParser(None, (), THINK, prompt_end="assistant\n<think>\n")
        assert parse(parser, pieces) == ("Hm.", "Yes.", [])


def test_arguments_come_as_they_are_written():
    parsed = MarkupParser(HERMES, (), None).feed(tagged(*OSLO)[:-18], last=False)
    assert [(call.name, call.arguments) for call in parsed.calls] == [("weather", '{"city": "Os')]


@pytest.mark.parametrize("form", dialects._FORMATS)
def test_what_we_write_we_read(form):
    text = form.write([("weather", {"city": "Oslo"})])
    assert parse(MarkupParser(form, {"weather"}, None), [text]) == ("", "", [OSLO])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            '<t>Hm</t>So<c>{"name": "weather", "arguments": {"city": "Oslo"}}</c>',
            ("Hm", "So", [OSLO]),
        ),
        ('So<c>{"name": "wea', ("", 'So{"name": "wea', [])),
    ],
)
def test_a_checkpoints_own_response_template_is_followed(text, expected):
    call = {"type": "function", "function": "{content}"}
    fields = {
        "thinking": {"open": "<t>", "close": "</t>"},
        "tool_calls": {"open": "<c>", "close": "</c>", "content": "json", "transform": call},
        "content": {},
    }
    for pieces in cuts(text):
        parser = ResponseParser({"start_anchor": "assistant", "fields": fields}, prefix="")
        assert parse(TemplateParser(parser), pieces) == expected
