"""`/v1/responses`, held to the types of the `openai` client and to transformers' prompts."""

import json

import openai
import pytest
from agent_model import NAME, PORT, TIDE, call, called
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter
from serving import post

from graphfence.errors import GraphfenceError

EVENT = TypeAdapter(ResponseStreamEvent)
HELLO = {"role": "user", "content": "Hello."}
TOOL = {"type": "function", **TIDE}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin"'},
}
TWO_CALLS = call("tide", '{"port": "Tromsø"}') + call("tide", '{"port": "Bodø"}')


def respond(stage, **fields):
    """The whole response, once a stream has been seen to build the same one from valid events."""
    body = {"input": "Hello.", **fields}
    status, whole = post(f"{stage.url}/v1/responses", body)
    assert status == 200, whole
    Response.model_validate(whole)
    _, events = post(f"{stage.url}/v1/responses", {**body, "stream": True})
    assert [EVENT.validate_python(each).sequence_number for each in events] == [*range(len(events))]
    assert [each["type"] for each in (*events[:2], events[-1])] == [
        f"response.{name}" for name in ("created", "in_progress", whole["status"])
    ]
    assert events[0]["response"]["output"] == []
    output = events[-1]["response"]["output"]
    assert contents(output) == contents(whole["output"])
    assert events[-1]["response"]["usage"] == whole["usage"]
    places = [each["output_index"] for each in events[2:-1]]
    assert places == sorted(places)
    for index, (item, (_, text, _)) in enumerate(zip(output, contents(output), strict=True)):
        added, *middle, done = [each for each in events if each.get("output_index") == index]
        assert (added["item"]["id"], added["item"]["status"]) == (item["id"], "in_progress")
        assert done["item"] == item and {each["item_id"] for each in middle} == {item["id"]}
        assert "".join(each.get("delta", "") for each in middle) == text
    return whole


def contents(output):
    def text(item):
        return (
            item["content"][0]["text"]
            if "content" in item
            else item.get("arguments", item.get("input"))
        )

    return [(item["type"], text(item), item["status"]) for item in output]


def test_reasoning_text_and_calls_are_items_that_come_back_as_one_turn(stage):
    stage.say(script := f"<think>Hm.</think>Let me see.{TWO_CALLS}")
    answer = respond(stage, tools=[TOOL], instructions="Be brief.")
    assert contents(answer["output"]) == [
        ("reasoning", "Hm.", "completed"),
        ("message", "Let me see.", "completed"),
        ("function_call", '{"port": "Tromsø"}', "completed"),
        ("function_call", '{"port": "Bodø"}', "completed"),
    ]
    usage = answer["usage"]
    assert usage["input_tokens"] == len(stage.request.prompt)
    assert usage["output_tokens"] == stage.count(script) + 1
    assert usage["output_tokens_details"] == {"reasoning_tokens": stage.count("<think>Hm.")}

    ids = [item["call_id"] for item in answer["output"][2:]]
    outputs = ["High.", [{"type": "input_text", "text": each} for each in ("Low", "now.")]]
    results = [
        {"type": "function_call_output", "call_id": id, "output": output}
        for id, output in zip(ids, outputs, strict=True)
    ]
    echoed = {name: answer[name] for name in ("tools", "tool_choice", "text", "reasoning", "top_p")}
    respond(stage, input=[HELLO, *answer["output"], *results], instructions="Be brief.", **echoed)
    turn = {"role": "assistant", "content": "Let me see.", "reasoning_content": "Hm."}
    conversation = [
        {"role": "system", "content": "Be brief."},
        HELLO,
        {**turn, "tool_calls": [called("tide", port="Tromsø"), called("tide", port="Bodø")]},
        {"role": "tool", "tool_call_id": ids[0], "content": "High."},
        {"role": "tool", "tool_call_id": ids[1], "content": "Low\nnow."},
    ]
    assert stage.prompt == stage.rendered(conversation, [TIDE])


def test_reasoning_comes_back_from_any_of_its_three_fields(stage):
    stage.say("<think>Hm, 東京.</think>Yes.")
    reasoning, message = respond(stage, include=["reasoning.encrypted_content"])["output"]
    summary = [{"type": "summary_text", "text": "Hm, 東京."}]
    for fields in (
        {"content": reasoning["content"]},
        {"encrypted_content": reasoning["encrypted_content"], "content": None},
        {"encrypted_content": "gAAAA-of-another-provider", "summary": summary},
    ):
        respond(stage, input=[HELLO, {"type": "reasoning", **fields}, message, HELLO])
        assert "assistant|<think>Hm, 東京.</think>Yes.<|end|>" in stage.prompt


def test_a_request_in_the_shape_that_codex_sends(stage):
    server = {"type": "namespace", "name": "mcp__sea", "description": "Tides.", "tools": [TOOL]}
    fields = {
        "model": NAME,
        "tools": [PATCH, server],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "high", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "text": {"verbosity": "low"},
        "client_metadata": {"installation": "1"},
    }
    rules = {
        "type": "message",
        "role": "developer",
        "content": [{"type": "input_text", "text": "A"}],
    }
    stage.say(call("patch", '{"input": "*** Begin\\n\\"a\\""}') + call("mcp__sea__tide", "{}"))
    patch, tide = output = respond(stage, input=[rules, HELLO], **fields)["output"]
    assert (patch["type"], patch["input"]) == ("custom_tool_call", '*** Begin\n"a"')
    assert (tide["namespace"], tide["name"]) == ("mcp__sea", "tide")
    assert all(text in stage.prompt for text in ("start: ", "Tides.", "The next tide."))

    result = {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "Done."}
    respond(stage, input=[rules, HELLO, *output, result], **fields)
    written = call("patch", '{"input": "*** Begin\\n\\"a\\""}') + call("mcp__sea__tide", "{}")
    assert f"{written}<|end|><|turn|>tool:{patch['call_id']}|Done." in stage.prompt


def test_tools_may_be_added_by_an_item(stage):
    respond(
        stage, input=[{"type": "additional_tools", "role": "developer", "tools": [TOOL]}, HELLO]
    )
    assert stage.prompt == stage.rendered([HELLO], [TIDE])


@pytest.mark.parametrize(
    ("script", "item"),
    [
        ("<think>Hm", ("reasoning", "Hm")),
        ("It is", ("message", "It is")),
        ('<tool_call>{"name": "tide", "arguments": {"po', ("function_call", '{"po')),
    ],
)
def test_a_cut_answer_is_incomplete_and_is_taken_back(stage, script, item):
    stage.say(script, ending="")
    fields = {"tools": [TOOL], "max_output_tokens": stage.count(script)}
    answer = respond(stage, **fields)
    assert answer["incomplete_details"] == {"reason": "max_output_tokens"}
    assert contents(answer["output"]) == [(*item, "incomplete")]
    respond(stage, input=[HELLO, *answer["output"], HELLO], **fields)
    assert json.dumps(item[1])[1:-1] in stage.prompt


def test_an_answer_with_no_text_still_has_a_message(stage):
    stage.say("")
    output = respond(stage)["output"]
    assert contents(output) == [("message", "", "completed")]
    respond(stage, input=[HELLO, *output, HELLO])


def test_a_format_is_parsed_by_the_client_and_enforced(stage):
    class Tide(BaseModel):
        port: str

    stage.say('<think>Hm.</think>{"port": "Oslo"}')
    parsed = stage.openai.responses.parse(model=NAME, input="Hello.", text_format=Tide)
    assert parsed.output_parsed == Tide(port="Oslo")
    stage.say('{"city": "Oslo"}')
    assert respond(stage, text={"format": {"type": "json_object"}})["status"] == "completed"
    with pytest.raises(openai.APIStatusError, match="grammar"):
        stage.openai.responses.parse(model=NAME, input="Hello.", text_format=Tide)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "tide"},
        {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "tide"}]},
    ],
)
def test_a_tool_choice_allows_only_its_tools(stage, choice):
    fields = {"tools": [TOOL, PATCH], "tool_choice": choice}
    stage.say('<tool_call>\n{"name": "tide", "arguments": {"port": "Oslo"}}\n</tool_call>')
    assert [item["name"] for item in respond(stage, **fields)["output"]] == ["tide"]
    # The script ignores the mask, so a token that the grammar forbids fails the request.
    stage.say('<tool_call>\n{"name": "patch", "arguments": {"input": "a"}}\n</tool_call>')
    _, failure = post(f"{stage.url}/v1/responses", {"input": "a", **fields})
    assert "grammar" in failure["error"]["message"]


def test_the_effort_sets_the_thinking_switch(stage):
    for effort, thinks in (("none", False), ("low", True)):
        respond(stage, reasoning={"effort": effort})
        assert stage.prompt == stage.rendered([HELLO], enable_thinking=thinks)


def test_input_tokens_are_counted_as_a_response_counts_them(stage):
    fields = {"model": NAME, "input": "Hello.", "tools": [TOOL], "instructions": "Be brief."}
    counted = stage.openai.responses.input_tokens.count(**fields)
    assert counted.input_tokens == respond(stage, **fields)["usage"]["input_tokens"]


def test_a_stream_that_fails_says_so_to_the_client_and_in_its_last_event(stage):
    def fail_after_the_first_event(events):
        first = next(events)
        stage.say("So", ending=GraphfenceError("not finite"))
        return [first, *events]

    create = stage.openai.responses.with_streaming_response.create
    stage.say("So", ending="")
    with create(model=NAME, input="a", stream=True) as raw:
        lines = fail_after_the_first_event(raw.iter_lines())
    *_, error, failed = [EVENT.validate_json(each[6:]) for each in lines if each[:5] == "data:"]
    assert error.message == failed.response.error.message == "not finite"
    assert contents(failed.response.to_dict()["output"]) == [("message", "So", "incomplete")]
    stage.say("So", ending="")
    with pytest.raises(openai.APIError, match="not finite"):
        fail_after_the_first_event(
            stage.openai.responses.create(model=NAME, input="a", stream=True)
        )


def test_a_number_that_could_not_be_repeated_as_json_is_refused(stage):
    body = b'{"input": "a", "metadata": {"a": 1e999}}'
    with pytest.raises(openai.BadRequestError, match="too large"):
        stage.openai.post("/responses", content=body, cast_to=object)


IMAGE = [{"type": "input_image", "image_url": "data:,"}]
SET = {"type": "json_schema", "name": "a", "strict": True, "schema": {"uniqueItems": True}}


@pytest.mark.parametrize(
    ("fields", "param", "word"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": "conv_1"}, "conversation", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type", "item_reference"),
        ({"tools": [TOOL, {"type": "web_search"}]}, "tools[1].type", "web_search"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "file_search"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "not among"),
        ({"tools": [{"type": "function", "parameters": PORT}]}, "tools[0].name", "required"),
        ({"input": [{**HELLO, "content": IMAGE}]}, "input[0].content[0].type", "input_image"),
        ({"input": []}, "input", "empty"),
        ({"input": "a" * 3000}, "input", "context"),
        ({"max_output_tokens": 3000}, "max_output_tokens", "context"),
        ({"text": {"format": SET}}, "text.format", "uniqueItems"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort", "medium"),
        ({"include": ["message.output_text.logprobs"]}, "include", "chat/completions"),
        ({"temperature": 3}, "temperature", "2"),
        ({"max_tokens": 3}, "max_tokens", "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field(stage, fields, param, word):
    seen = len(stage.engine.seen)
    status, body = post(f"{stage.url}/v1/responses", {"input": "a", **fields})
    assert (status, body["error"]["param"]) == (400, param) and word in body["error"]["message"]
    assert len(stage.engine.seen) == seen
