"""Answers as each family writes them, split into reasoning, content and calls."""

import functools
from dataclasses import replace

import pytest
from chat_models import HELLO, answer, byte_tokenizer, spelt

from graphfence.inference.text.chat import (
    ChatRequest,
    Message,
    ResponseSchema,
    Tool,
    ToolCall,
    ToolChoice,
)
from graphfence.inference.text.formats.detect import chat_format

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}CALLS[end]{% endfor %}"
THINK, HERMES_TOKENS = ["<think>", "</think>"], ["<tool_call>", "</tool_call>"]
# How a template writes a call with the one argument `key`, and which of its markers are tokens.
FAMILIES = {
    "hermes": ('<tool_call>\n{"name": "NAME", "arguments": JSON}\n</tool_call>', HERMES_TOKENS),
    "granite": ('<|tool_call|>[{"name": "NAME", "arguments": JSON}]', ["<|tool_call|>"]),
    "nemo": ('[TOOL_CALLS][{"name": "NAME", "arguments": JSON}]', ["[TOOL_CALLS]"]),
    "mistral": ("[TOOL_CALLS]NAME[ARGS]JSON", ["[TOOL_CALLS]", "[ARGS]"]),
    "llama": ('{"name": "NAME", "parameters": JSON}', ["<|python_tag|>"]),
    "qwen": ("<tool_call>\n<function=NAME>\n<parameter=key>\nVALUE", HERMES_TOKENS),
    "glm": ("<tool_call>NAME<arg_key>key</arg_key><arg_value>VALUE", HERMES_TOKENS),
    "olmo": ('<function_calls>NAME(key="VALUE")', ["<function_calls>"]),
    "gemma": ('<|tool_call>call:NAME{key:<|"|>VALUE', ["<|tool_call>", "<tool_call|>", '<|"|>']),
}
TYPED = {"properties": {"city": {"type": "string"}, "n": {"type": ["integer", "null"]}}}
CHAT = ChatRequest(HELLO, tools=(Tool("weather", parameters=TYPED), Tool("time")))
OSLO, NOW = ("weather", '{"city": "Oslo"}'), ("time", "{}")
TRICKY = r'{"a": {"b": "} </tool_call> \" \\"}, "c": [{}]}'


@functools.cache
def model(family="hermes", has_tokens=True, opening=""):
    call, markers = FAMILIES[family]
    call = call.replace("{", "{{ '{' }}").replace("NAME", "{{ c.function.name }}")
    call = call.replace("JSON", "{{ c.function.arguments | tojson }}")
    call = call.replace("VALUE", "{{ c.function.arguments.key }}")
    calls = "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"
    start = "{# <think> #}{% if add_generation_prompt %}[assistant]" + opening + "{% endif %}"
    template = "{{ tools | tojson }}" + TURNS.replace("CALLS", calls) + start
    return byte_tokenizer(template, special=[], added=[*markers, *THINK] * has_tokens)


def tagged(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def xml(*arguments):
    inside = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments)
    return f"<tool_call>\n<function=weather>\n{inside}</function>\n</tool_call>"


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("hermes", "  a < b <think> \n", ("", "  a < b <think> \n", [])),
        ("hermes", "<think>\nHm, <b>.\n</think>\n\nYes. ", ("Hm, <b>.", "Yes. ", [])),
        ("hermes", "<think>\nCut sho", ("Cut sho", "", [])),
        ("hermes", " <thin", ("", " <thin", [])),
        ("hermes", "Plain <tool \n", ("", "Plain <tool \n", [])),
        ("hermes", tagged("weather", TRICKY), ("", "", [("weather", TRICKY)])),
        (
            "hermes",
            f"<think>\nNot {tagged(*NOW)}\n</think>\n\nWait.\n{tagged(*OSLO)}\n{tagged(*NOW)}\n",
            (f"Not {tagged(*NOW)}", "Wait.", [OSLO, NOW]),
        ),
        ("hermes", f"<think>I need it.\n{tagged(*OSLO)}", ("I need it.", "", [OSLO])),
        ("hermes", "<think>Use <tool_call> tags", ("Use <tool_call> tags", "", [])),
        ("hermes", f"So{tagged(*OSLO)}\n[1] And\n{tagged(*NOW)}", ("", "So\n[1] And", [OSLO, NOW])),
        ("hermes", "Use <tool_call> tags.", ("", "Use <tool_call> tags.", [])),
        ("hermes", '<tool_call>\n{"name": "wea', ("", '<tool_call>\n{"name": "wea', [])),
        ("hermes", tagged(*OSLO)[:-18], ("", "", [("weather", '{"city": "Os')])),
        ("hermes", tagged(*OSLO).replace("}}", "}"), ("", "", [OSLO])),
        ("hermes", '<tool_call>{"name": "time"}</tool_call>', ("", "", [NOW])),
        ("hermes", "<tool_call>[1]</tool_call>", ("", "<tool_call>[1]</tool_call>", [])),
        (
            "granite",
            '<|tool_call|>[{"arguments": {"city": "Oslo"}, "name": "weather"}, '
            '{"name": "time", "arguments": {}}]',
            ("", "", [OSLO, NOW]),
        ),
        (
            "nemo",
            '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Oslo"}, "id": "abcdef123"}, '
            '{"name":"time","arguments":{}}]',
            ("", "", [OSLO, NOW]),
        ),
        (
            "mistral",
            'So.[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]time[CALL_ID]abc[ARGS]{}',
            ("", "So.", [OSLO, NOW]),
        ),
        ("llama", '\n{"name": "weather", "parameters": {"city": "Oslo"}}', ("", "", [OSLO])),
        (
            "llama",
            '<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}'
            '; {"name": "time", "parameters": {}}',
            ("", "", [OSLO, NOW]),
        ),
        ("llama", ' {"name": "Ann", "age": 3}', ("", ' {"name": "Ann", "age": 3}', [])),
        (
            "qwen",
            xml(("city", 12), ("n", 12), ("other", [1, True])),
            ("", "", [("weather", '{"city": "12", "n": 12, "other": [1, true]}')]),
        ),
        (
            "qwen",
            xml(("city", "\n a </parameter> b\n"), ("n", None)),
            ("", "", [("weather", r'{"city": "\n a </parameter> b\n", "n": null}')]),
        ),
        ("qwen", xml(("city", "Oslo")).replace("</parameter>\n", ""), ("", "", [OSLO])),
        ("qwen", "The <tool_call> tag", ("", "The <tool_call> tag", [])),
        (
            "glm",
            "So.<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
            "</tool_call><tool_call>time</tool_call>",
            ("", "So.", [OSLO, NOW]),
        ),
        ("glm", "The <tool_call> tag is", ("", "The <tool_call> tag is", [])),
        (
            "olmo",
            "<function_calls>weather(from='a), \\'b', n=[None, true])\ntime()</function_calls>",
            ("", "", [("weather", '{"from": "a), \'b", "n": [null, true]}'), NOW]),
        ),
        (
            "gemma",
            '<|tool_call>call:weather{a:[1,{b:<|"|>x,"}<|"|>}],n:None}<tool_call|>',
            ("", "", [("weather", r'{"a": [1, {"b": "x,\"}"}], "n": null}')]),
        ),
    ],
)
def test_an_answer_is_split(family, has_tokens, text, expected):
    assert answer(model(family, has_tokens), text, CHAT).parts == expected


def test_phi_4_mini_is_given_its_tools_in_the_system_message_and_its_calls_are_read():
    turns = TURNS.replace("CALLS", "{% if m.tools %}<|tool|>{{ m['tools'] }}<|/tool|>{% endif %}")
    tokenizer = byte_tokenizer(turns, special=[], added=["<|tool_call|>", "<|/tool_call|>"])
    calls = '[{"name": "weather", "arguments": {"city": "Oslo"}}]'
    text = f"<|tool_call|>{calls}<|/tool_call|>"
    forced = replace(CHAT, tool_choice=ToolChoice("required"))
    for script, chat in ((text, CHAT), (text, forced), (f"functools{calls}", CHAT)):
        assert answer(tokenizer, script, chat).parts == ("", "", [OSLO])
    assert answer(tokenizer, "import functools\n", CHAT).content == "import functools\n"


@pytest.mark.parametrize("text", ["Was <s>9</s> now 5", f"<think>a</think>{tagged(*OSLO)}"])
def test_ordinary_tokens_that_spell_a_marker_are_text(text):
    assert answer(model(), spelt(model(), text), CHAT).parts == ("", text, [])


@pytest.mark.parametrize("has_tokens", [True, False])
def test_reasoning_may_be_opened_by_the_template_or_a_prefill_but_not_by_a_user(has_tokens):
    plain, opening = model(has_tokens=has_tokens), model("hermes", has_tokens, "<think>\n")
    script = "so four.\n</think>\nIt is 4."
    assert answer(opening, script).parts == ("so four.", "It is 4.", [])
    for prefill, is_open in (("<think>Two and two,", True), ("<think>a</think>It", False)):
        chat = ChatRequest((*HELLO, Message("assistant", prefill)), continues=True)
        assert answer(plain, script, chat).reasoning == "so four." * is_open
    bare = byte_tokenizer("{# <think> #}{{ messages[0].content }}", added=THINK * has_tokens)
    assert answer(bare, "Yes.", ChatRequest((Message("user", "<think>"),))).content == "Yes."


def test_stop_strings_apply_only_to_the_content():
    done = answer(model(), "<think>Q: which?</think>Paris.Q: next", stop=["Q:"])
    assert (done.parts, done.finish) == (("Q: which?", "Paris.", []), "stop")
    done = answer(model(), tagged("weather", '{"city": "St. Ives"}'), CHAT, stop=["."])
    assert (done.values, done.finish) == ([("weather", {"city": "St. Ives"})], "tool_calls")


def test_a_cut_call_is_never_reported_as_tool_calls():
    text = f"{tagged(*NOW)}\n{tagged(*OSLO)[:-18]}"
    assert answer(model(), text, CHAT).finish == "stop"
    assert answer(model(), text, CHAT, cut=True).finish == "length"


def test_only_the_first_call_comes_unless_calls_may_be_parallel():
    chat = replace(CHAT, tool_choice=ToolChoice(parallel=False))
    assert answer(model(), tagged(*OSLO) + tagged(*NOW), chat).calls == [OSLO]


def test_a_free_text_tool_gets_its_text():
    chat = ChatRequest(HELLO, tools=(Tool("weather", free_text=True),))
    for family, text in (
        ("hermes", tagged("weather", r'{"input": "a \"b\"\n"}')),
        ("qwen", xml(("input", 'a "b"\n'))),
    ):
        assert answer(model(family), text, chat).calls == [("weather", 'a "b"\n')]


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("opening", ["", "<think>\n", "<think></think>"])
def test_a_grammar_leaves_room_for_reasoning(has_tokens, opening):
    tokenizer = model("hermes", has_tokens, opening)
    thought = {"": "<think>\nHm.\n</think>\n\n", "<think>\n": "Hm.</think>"}.get(opening, "")
    schema = ResponseSchema({"type": "array"})
    asked = {
        "schema": ChatRequest(HELLO, response_schema=schema),
        "either": replace(CHAT, response_schema=schema),
        "named": replace(CHAT, tool_choice=ToolChoice.named("weather")),
        "required": replace(CHAT, tool_choice=ToolChoice("required")),
        "allowed": replace(CHAT, tool_choice=ToolChoice(allowed=("time",))),
    }
    allowed_under = {
        "[1, 2]": {"schema", "either", "allowed"},
        "Sunny.": {"allowed"},
        tagged(*OSLO): {"either", "named", "required"},
        tagged(*NOW): {"either", "required", "allowed"},
        f"{tagged(*OSLO)}\n{tagged(*NOW)}": {"either", "required"},
        f"Wait.\n{tagged(*NOW)}": {"allowed"},
    }
    for text, names in allowed_under.items():
        done = {name: answer(tokenizer, thought + text, chat) for name, chat in asked.items()}
        assert {name for name in done if done[name]} == names, text
        assert all(done[name].reasoning == "Hm." * bool(thought) for name in names)
    if not thought:
        assert answer(tokenizer, "<think>Hm.</think>[1]", asked["schema"]) is None


def test_a_marker_in_a_string_of_the_schemas_answer_is_no_call():
    chat = replace(CHAT, response_schema=ResponseSchema({"type": "string"}))
    text = '"<tool_call>time</tool_call>"'
    assert answer(model("glm", has_tokens=False), text, chat).parts == ("", text, [])


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"enum": ["a", "ab", 1]}, ["a", "ab", 1], ["b", 2]),
        ({"type": "string", "pattern": r"^\d+$|x"}, ["12", "axb"], ["1a"]),
        ({"type": "string", "minLength": 2, "maxLength": 3}, ["é🦊", "abc"], ["a", "abcd"]),
        ({"type": "string", "pattern": "^(ab)+$", "maxLength": 5}, ["ab", "abab"], ["ababab"]),
        ({"type": "string", "pattern": "b", "maxLength": 2}, ["ab", "b"], ["aa"]),
        ({"type": "string", "format": "date"}, ["2024-02-29"], ["2023-02-30", "May"]),
        ({"type": ["integer", "null"], "minimum": 2}, [2, None], [1, "x"]),
        ({"type": "array", "items": {"const": 1}, "maxItems": 2}, [[], [1, 1]], [[1, 1, 1], [2]]),
        ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, [{"v": {"v": None}}], [{"w": None}]),
        ({}, ["a", 1, [{"b": True}]], []),
    ],
)
@pytest.mark.parametrize("family", ["hermes", "mistral", "qwen", "glm", "olmo", "gemma"])
def test_a_strict_tools_values_are_enforced_in_every_syntax(family, schema, right, wrong):
    parameters = {"type": "object", "properties": {"v": schema}, "required": ["v"]}
    chat = ChatRequest(HELLO, tools=(Tool("f", parameters=parameters, strict=True),))
    for value in (*right, *wrong):
        text = chat_format(model(family)).write_calls([ToolCall("f", {"v": value})])
        done = answer(model(family), text, chat)
        assert (done and done.values) == ([("f", {"v": value})] if value in right else None), value
