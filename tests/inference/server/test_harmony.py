"""gpt-oss's format, through the `openai` client and through `graphfence chat`."""

import io
import json
import sys

import openai
import pytest
from commands import run_in_process
from harmony_model import FINAL, THINK, write_harmony_model
from serving import client_of, scripted, served

from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.engine.generation import Generation
from graphfence.inference.server.served import served_model
from graphfence.inference.text.formats.harmony import HarmonyFormat
from graphfence.inference.text.tokenizer import open_tokenizer

HELLO = [{"role": "user", "content": "Hello."}]
CITY = {"properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
OSLO = '{"city": "Oslo"}'
TOOLS = [
    {"type": "function", "function": {"name": "get", "parameters": CITY}},
    {"type": "function", "function": {"name": "get_time", "description": "Now."}},
]
STRICT = [{"type": "function", "function": {"name": "get", "parameters": CITY, "strict": True}}]
NAMED = {"type": "function", "function": {"name": "get"}}
SCHEMA = {
    "type": "json_schema",
    "json_schema": {"name": "it", "schema": {"type": "object", **CITY}},
}
CALL = "<|channel|>commentary to=functions.get <|constrain|>json<|message|>"
CALL_FIRST = " to=functions.get<|channel|>commentary json<|message|>"
ASIDE = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"


def model_in(folder):
    checkpoint = open_checkpoint(str(folder))
    return served_model(checkpoint, open_tokenizer(checkpoint), "oss")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_harmony_model(folder := tmp_path_factory.mktemp("harmony"))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with scripted(model := model_in(folder)) as server:
        server.tokenizer = model.tokenizer
        yield server


def ask(server, script, messages=HELLO, **fields):
    """The reasoning, content, calls and finish reason, which are the same when streamed."""
    tokens = server.tokenizer.encode(script) if isinstance(script, str) else script
    server.engine.script = tokens
    fields = {"model": "oss", "messages": messages, "max_tokens": len(tokens), **fields}
    choice = server.client.chat.completions.create(**fields).choices[0]
    message = choice.message
    calls = [(each.function.name, each.function.arguments) for each in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning_content", "")
    chunks = [
        each.choices[0] for each in server.client.chat.completions.create(**fields, stream=True)
    ]
    deltas = [each.delta for each in chunks]
    parts = [call.function for delta in deltas for call in delta.tool_calls or ()]
    assert "".join(getattr(each, "reasoning_content", "") for each in deltas) == reasoning
    assert "".join(each.content or "" for each in deltas) == (message.content or "")
    assert [each.name for each in parts if each.name] == [name for name, _ in calls]
    assert "".join(each.arguments for each in parts) == "".join(text for _, text in calls)
    assert chunks[-1].finish_reason == choice.finish_reason
    return reasoning, message.content, calls, choice.finish_reason


def prompt_of(server):
    return server.tokenizer.decode(server.engine.seen[-1].request.prompt, True)


@pytest.mark.parametrize(
    ("script", "wanted"),
    [
        (f"{THINK}{FINAL}A 🦊<|pad|>.<|return|>more", ("Hm, 東京.", "A 🦊.", [], "stop")),
        (f"{THINK}{THINK}<|channel|>fin", ("Hm, 東京.\nHm, 東京.", "", [], "length")),
        (f"{THINK}{CALL}{OSLO}<|call|>more", ("Hm, 東京.", None, [("get", OSLO)], "tool_calls")),
        (f"{ASIDE}{CALL_FIRST}{OSLO}<|call|>", ("", "Wait.", [("get", OSLO)], "tool_calls")),
        (
            "<|channel|>analysis to=get<|message|>{}<|call|>",
            ("", None, [("get", "{}")], "tool_calls"),
        ),
        (f'{CALL}{{"ci', ("", None, [("get", '{"ci')], "length")),
        ("<|channel|>analysis to=python code<|message|>1<|call|>", ("1", "", [], "stop")),
        (f"{ASIDE}<|channel|>final <|constrain|>json<|message|>1", ("", "Wait.\n1", [], "length")),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}Yes.<|return|>", ("Hm.", "Yes.", [], "stop")),
        ("too plain<|return|>", ("", "too plain", [], "stop")),
    ],
)
def test_channels_come_apart_whole_and_streamed(server, script, wanted):
    assert ask(server, script, tools=TOOLS) == wanted


def test_a_call_with_no_tools_on_offer_is_content(server):
    done = ask(server, f"{CALL}{OSLO}<|call|>", tools=TOOLS, tool_choice="none")
    assert done == ("", OSLO, [], "stop") and "get_time" not in prompt_of(server)


def test_a_mark_that_is_spelt_out_is_text(server):
    encode = server.tokenizer.encode
    script = [*encode(f"{FINAL}Write <|e"), *encode("nd|>.<|return|>")]
    assert ask(server, script)[1] == "Write <|end|>."


def test_stop_strings_see_only_the_content(server):
    done = ask(server, f"{THINK}{FINAL}One, two.<|return|>", stop=[",", "final", "assistant"])
    assert done == ("Hm, 東京.", "One", [], "stop")


def test_a_message_that_the_prompt_has_begun_goes_on(server):
    fields = {
        "messages": [*HELLO, {"role": "assistant", "content": "It is"}],
        "extra_body": {"chat_template_kwargs": {"continue_final_message": True}},
    }
    assert ask(server, " to=be<|return|>", **fields) == ("", " to=be", [], "stop")
    assert ask(server, OSLO, response_format=SCHEMA, **fields)[1] == OSLO
    with pytest.raises(openai.BadRequestError, match="ends inside a message"):
        ask(server, OSLO, tools=TOOLS, tool_choice="required", **fields)


ANSWERS = {
    "text": f"{THINK}{FINAL}Sunny.<|return|>",
    "json": f"{THINK}{FINAL}{OSLO}<|return|>",
    "json at once": f"<|channel|>final <|constrain|>json<|message|>{OSLO}<|return|>",
    "call": f"{THINK}{CALL}{OSLO}<|call|>",
    "call at once": f"{CALL_FIRST}{OSLO}<|call|>",
    "call after an aside": f"{THINK}{ASIDE}{CALL}{OSLO}<|call|>",
    "other call": f"{CALL.replace('get', 'get_time')}{{}}<|call|>",
    "wrong arguments": f'{CALL}{{"city": "Rome"}}<|call|>',
    "no such function": f"{CALL.replace('get', 'set')}{{}}<|call|>",
    "only reasoning": "<|channel|>analysis<|message|>Hm.<|return|>",
}


@pytest.mark.parametrize(
    ("fields", "allowed"),
    [
        ({"response_format": SCHEMA}, {"json", "json at once"}),
        ({"response_format": SCHEMA, "stop": "<|end|>"}, {"json", "json at once"}),
        ({"tools": TOOLS, "tool_choice": NAMED}, {"call", "call at once"}),
        ({"tools": TOOLS, "tool_choice": "required"}, {"call", "call at once", "other call"}),
        (
            {"tools": STRICT},
            {"text", "json", "json at once", "call", "call at once", "call after an aside"},
        ),
        (
            {"tools": STRICT, "response_format": SCHEMA},
            {"json", "json at once", "call", "call at once"},
        ),
    ],
)
def test_a_grammar_leaves_room_to_reason_and_allows_only_what_was_asked(server, fields, allowed):
    reasoning, content, calls, _ = ask(server, ANSWERS[min(allowed)], **fields)
    assert reasoning == "Hm, 東京." and (calls == [("get", OSLO)] or content == OSLO)

    def is_allowed(answer):
        generation = Generation(request, server.tokenizer, 264)
        for token in server.tokenizer.encode(answer):
            if not generation.allowed()[token // 8] >> token % 8 & 1:
                return False
            generation.add(token)
        return generation.finish_reason == "stop"

    ask(server, ANSWERS[min(allowed)], **fields, max_tokens=1000)
    request = server.engine.seen[-1].request
    assert {name for name, answer in ANSWERS.items() if is_allowed(answer)} == allowed


def test_the_template_is_given_all_that_the_client_sent(server):
    calls = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}}
        for name in ("get", "get_time")
    ]
    messages = [
        {"role": "system", "content": "A."},
        *HELLO,
        {"role": "developer", "content": "B."},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "get_time", "content": "Noon."},
        {"role": "tool", "tool_call_id": "get", "content": "Rain."},
    ]
    ask(server, "<|return|>", messages, tools=TOOLS, reasoning_effort="low")
    assert prompt_of(server).split("<|start|>")[1:] == [
        "system<|message|>Effort: low<|end|>",
        "developer<|message|>A.\n\nB.<|end|>get:;get_time:Now.;",
        "user<|message|>Hello.<|end|>",
        "assistant<|channel|>analysis<|message|>Hm.\nWait.<|end|>",
        "assistant to=functions.get<|channel|>commentary json<|message|>{}<|call|>",
        "functions.get<|message|>Rain.<|end|>",
        "assistant to=functions.get_time<|channel|>commentary json<|message|>{}<|call|>",
        "functions.get_time<|message|>Noon.<|end|>",
        "assistant",
    ]
    stray = {"role": "tool", "tool_call_id": "set", "content": "Done."}
    for wrong in ([*messages, stray], [*HELLO, stray]):
        with pytest.raises(openai.BadRequestError, match="messages: a tool"):
            ask(server, "<|return|>", wrong)
    ask(server, "<|return|>", reasoning_effort="minimal")
    assert "Effort: low" in prompt_of(server)
    with pytest.raises(openai.BadRequestError, match="reasoning_effort: must be one of"):
        ask(server, "<|return|>", reasoning_effort="utmost")


def test_the_marks_alone_do_not_make_the_format(folder, tmp_path, caplog):
    assert isinstance(model_in(folder).chat_format, HarmonyFormat) and "parsed" not in caplog.text
    write_harmony_model(tmp_path, template="{{ messages[0].content }}")
    assert not isinstance(model_in(tmp_path).chat_format, HarmonyFormat)


def test_chat_shows_reasoning_apart_and_keeps_only_the_answer(folder, server, monkeypatch, capsys):
    script = server.tokenizer.encode(f"{THINK}{FINAL}Yes.<|return|>")
    add, prompts = Generation.add, {}

    def add_from_script(generation, *_):
        prompts[generation] = server.tokenizer.decode(generation.request.prompt, True)
        if not generation.done:
            add(generation, script[len(generation.token_ids)])

    monkeypatch.setattr(Generation, "add", add_from_script)
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\ntwo\n"))
    assert run_in_process("chat", folder, "--device=cpu") == 0
    out, err = capsys.readouterr()
    assert out == "Yes.\nYes.\n" and err.count("Hm, 東京.\n") == 2
    *_, last = prompts.values()
    assert f"one<|end|><|start|>assistant{FINAL}Yes.<|end|><|start|>user<|message|>two" in last


@pytest.mark.slow
def test_a_random_model_on_two_ranks_is_held_to_its_call_and_its_schema(folder, server):
    # Else it reasons without end.
    [end] = server.tokenizer.encode("<|end|>")
    fields = {"model": str(folder), "messages": HELLO, "logit_bias": {end: 4}, "n": 8}
    fields |= {"temperature": 1, "seed": 0, "max_tokens": 500}
    with served(str(folder), "--device=cpu", "--ranks=2") as real:
        create = client_of(real.url).chat.completions.create
        called = create(**fields, tools=TOOLS, tool_choice=NAMED).choices
        closed = {"type": "object", **CITY, "additionalProperties": False}
        shape = {**SCHEMA, "json_schema": {"name": "it", "schema": closed}}
        answered = create(**fields, response_format=shape).choices
    for choice in called:
        [call] = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == (
            "get",
            {"city": "Oslo"},
        )
    assert all(json.loads(each.message.content) == {"city": "Oslo"} for each in answered)
    assert any(hasattr(each.message, "reasoning_content") for each in called + answered)
