"""`/v1/messages`, held to the types of the `anthropic` client and to transformers' prompts."""

import json

import anthropic
import pytest
from agent_model import NAME, PORT, TEMPLATE, TIDE, agent_model, call, called
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter
from serving import KEY, anthropic_client_of, post, scripted

from graphfence.errors import GraphfenceError

EVENT = TypeAdapter(RawMessageStreamEvent)
HELLO = {"role": "user", "content": "Hello."}
TOOL = {"name": "tide", "description": "The next tide.", "input_schema": PORT}
ASKED = {"model": NAME, "max_tokens": 500, "messages": [HELLO]}


@pytest.fixture(scope="module")
def client(shared_stage):
    return anthropic_client_of(shared_stage.url)


@pytest.fixture
def ask(stage, client):
    def without_ids(message):
        fields = message.model_dump(exclude_none=True, exclude={"id"})
        return {**fields, "content": [{**block, "id": None} for block in fields["content"]]}

    def ask(**fields):
        """The whole message, once the client has been seen to build the same one from a stream."""
        body, url = {**ASKED, **fields}, f"{stage.url}/v1/messages?beta=true"
        status, whole = post(url, body, {"x-api-key": KEY})
        assert status == 200, whole
        _, events = post(url, {**body, "stream": True})
        kinds = [EVENT.validate_python(each).type for each in events if each["type"] != "ping"]
        blocks = ["content_block_start", "content_block_stop"] * len(whole["content"])
        outline = [kind for kind in kinds if kind != "content_block_delta"]
        assert outline == ["message_start", *blocks, "message_delta", "message_stop"]
        with client.messages.stream(**ASKED, extra_body=fields) as stream:
            streamed = stream.get_final_message()
        assert without_ids(streamed) == without_ids(Message.model_validate(whole))
        return whole

    return ask


def test_thinking_text_and_calls_are_blocks_that_come_back_as_one_turn(stage, ask):
    calls = call("tide", '{"port": "Tromsø"}') + call("tide", "{}")
    stage.say(script := f"<think>Hm.</think>Let me see.{calls}")
    answer = ask(tools=[TOOL], system="Be brief.")
    thinking, text, first, second = answer["content"]
    assert (thinking["thinking"], text["text"]) == ("Hm.", "Let me see.") and thinking["signature"]
    assert (first["input"], second["input"]) == ({"port": "Tromsø"}, {})
    assert answer["stop_reason"] == "tool_use"
    assert answer["usage"]["input_tokens"] == len(stage.request.prompt)
    assert answer["usage"]["output_tokens"] == stage.count(script) + 1

    lines = [{"type": "text", "text": each} for each in ("No", "port.")]
    results = [
        {"type": "text", "text": "Go on."},
        {"type": "tool_result", "tool_use_id": first["id"], "content": "High."},
        {"type": "tool_result", "tool_use_id": second["id"], "content": lines, "is_error": True},
    ]
    ask(tools=[TOOL], system="Be brief.", messages=[HELLO, answer, {**HELLO, "content": results}])
    turn = {"role": "assistant", "content": "Let me see.", "reasoning_content": "Hm."}
    conversation = [
        {"role": "system", "content": "Be brief."},
        HELLO,
        {**turn, "tool_calls": [called("tide", port="Tromsø"), called("tide")]},
        {"role": "tool", "tool_call_id": first["id"], "content": "High."},
        {"role": "tool", "tool_call_id": second["id"], "content": "Error: No\nport."},
        {"role": "user", "content": "Go on."},
    ]
    assert stage.prompt == stage.rendered(conversation, [TIDE])


def test_a_request_in_the_shape_that_claude_code_sends(stage, ask):
    cached = {"cache_control": {"type": "ephemeral"}}
    reminder = {"role": "system", "content": "Few tokens are left."}
    document = {"type": "document", "title": "A", "source": {"type": "text", "data": "B"}}
    answer = ask(
        max_tokens=32000,
        system=[
            {"type": "text", "text": "x-anthropic-billing-header: cc_version=1; cch=1f2e;"},
            {"type": "text", "text": "You write code.", **cached},
        ],
        messages=[{**HELLO, "content": [document, {"type": "text", "text": "C"}]}, reminder],
        tools=[{**TOOL, **cached, "eager_input_streaming": True}],
        metadata={"user_id": '{"session_id": "1"}'},
        thinking={"type": "adaptive"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        temperature=1,
    )
    assert (answer["content"], answer["stop_reason"]) == (
        [{"type": "text", "text": "Yes."}],
        "end_turn",
    )
    system = {"role": "system", "content": "You write code."}
    assert stage.prompt == stage.rendered(
        [system, {**HELLO, "content": "A\nB\nC"}, reminder], [TIDE]
    )


def test_thinking_sets_the_switch_and_the_effort_alone_does_not_override_it(stage, ask):
    for kind, thinks in (("disabled", False), ("enabled", True)):
        ask(thinking={"type": kind, "budget_tokens": 1024}, output_config={"effort": "high"})
        assert stage.prompt == stage.rendered([HELLO], enable_thinking=thinks)


def test_a_model_that_does_not_reason_takes_thinking_and_effort_as_hints():
    model = agent_model(TEMPLATE.replace("think", "muse"))
    with scripted(model) as server:
        server.engine.script = model.tokenizer.encode("</s>")
        hints = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
        assert post(f"{server.url}/v1/messages", {**ASKED, **hints})[0] == 200


def test_a_last_assistant_message_is_a_prefill(stage, ask):
    ask(messages=[HELLO, {"role": "assistant", "content": "It is"}])
    assert stage.prompt == stage.rendered([HELLO]) + "It is"
    ask(messages=[HELLO, {"role": "assistant", "content": []}])
    assert stage.prompt == stage.rendered([HELLO])


def test_each_reason_to_stop(stage, ask):
    def ending(**fields):
        answer = ask(**fields)
        return answer["content"][-1]["text"], answer["stop_reason"], answer["stop_sequence"]

    stage.say("One. Two. Three.")
    assert ending(stop_sequences=["Three", " Two"]) == ("One.", "stop_sequence", " Two")
    assert ending(max_tokens=3) == ("One", "max_tokens", None)
    room = 2048 - stage.count(stage.rendered([{**HELLO, "content": ""}]))
    nearly_full = [{**HELLO, "content": "a" * (room - 2)}]
    assert ending(messages=nearly_full) == ("On", "model_context_window_exceeded", None)


@pytest.mark.parametrize("arguments", ["{'port': 1}", '{"port": NaN}', '{"port": 1e999}'])
def test_arguments_that_are_no_json_object_are_kept_as_text(stage, ask, arguments):
    stage.say(call("tide", arguments))
    assert ask(tools=[TOOL])["content"][0]["input"] == {"arguments": arguments}


def test_a_cut_call_is_not_completed_and_is_taken_back(stage, ask):
    stage.say(script := '<tool_call>{"name": "tide", "arguments": {"port": "Os', ending="")
    fields = {"tools": [TOOL], "max_tokens": stage.count(script)}
    answer = ask(**fields)
    assert answer["stop_reason"] == "max_tokens"
    assert answer["content"][0]["input"] == {"arguments": '{"port": "Os'}
    ask(messages=[HELLO, answer, HELLO], **fields)
    assert json.dumps('{"port": "Os') in stage.prompt


def test_an_empty_answer_is_taken_back(stage, ask):
    stage.say("")
    assert ask(messages=[HELLO, ask(), HELLO])["content"] == []


def test_the_tool_choice(stage, ask):
    stage.say(call("tide", "{}") * 2)
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(ask(tools=[TOOL], tool_choice=one)["content"]) == 1
    assert ask(tools=[TOOL], tool_choice={"type": "none"})["stop_reason"] == "end_turn"
    # The script ignores the mask, so a token that the grammar forbids fails the request.
    stage.say("No call.")
    for forced in ({"type": "any"}, {"type": "tool", "name": "tide"}):
        body = {**ASKED, "tools": [TOOL], "tool_choice": forced}
        assert "grammar" in post(f"{stage.url}/v1/messages", body)[1]["error"]["message"]


def test_a_format_is_parsed_by_the_client_and_enforced(stage, client):
    class Tide(BaseModel):
        port: str

    stage.say('{"port": "Oslo"}')
    assert client.messages.parse(**ASKED, output_format=Tide).parsed_output == Tide(port="Oslo")
    stage.say('{"city": "Oslo"}')
    with pytest.raises(anthropic.APIStatusError, match="grammar"):
        client.messages.parse(**ASKED, output_format=Tide)


def test_tokens_are_counted_as_a_message_counts_them_and_past_the_context(ask, client):
    fields = {"model": NAME, "messages": [HELLO], "tools": [TOOL], "system": "Be brief."}
    count = client.messages.count_tokens(**fields).input_tokens
    assert count == ask(**fields)["usage"]["input_tokens"]
    fields["system"] += "a" * 3000
    assert client.messages.count_tokens(**fields).input_tokens == count + 3000


def test_the_models_have_anthropics_fields(client):
    (listed,) = client.models.list()
    assert ModelInfo.model_validate(listed.to_dict()) == client.models.retrieve(NAME)
    assert (listed.id, listed.max_input_tokens) == (NAME, 2048)


def test_a_stream_that_fails_raises_in_the_client(stage, client):
    stage.say("So", ending="")
    stream = client.messages.create(**ASKED, stream=True)
    stage.say("So", ending=GraphfenceError("not finite"))
    with pytest.raises(anthropic.APIStatusError, match="not finite") as failed:
        list(stream)
    assert failed.value.body["error"]["type"] == "api_error"


def test_every_kind_of_refusal_has_anthropics_shape(stage, client):
    def kind_of(request):
        with pytest.raises(anthropic.APIStatusError) as refused:
            request()
        return refused.value.status_code, ErrorResponse.model_validate(
            refused.value.body
        ).error.type

    stranger = anthropic_client_of(stage.url, "sk-wrong")
    assert kind_of(lambda: stranger.messages.create(**ASKED)) == (401, "authentication_error")
    assert kind_of(stranger.models.list) == (401, "authentication_error")
    page = {"origin": "https://page.example"}
    from_page = kind_of(lambda: stranger.messages.create(**ASKED, extra_headers=page))
    assert from_page == (403, "permission_error")
    assert kind_of(lambda: client.models.retrieve("another")) == (404, "not_found_error")
    assert kind_of(client.messages.batches.list) == (404, "not_found_error")
    stage.say("Wait", ending="")
    with client.messages.stream(**ASKED), client.messages.stream(**ASKED):
        assert kind_of(lambda: client.messages.create(**ASKED)) == (429, "rate_limit_error")


def saying(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


IMAGE = {"type": "image", "source": {"type": "base64", "data": ""}}
PDF = {"type": "document", "source": {"type": "base64", "data": ""}}


@pytest.mark.parametrize(
    ("fields", "start", "word"),
    [
        ({"max_tokens": None}, "max_tokens", "required"),
        (saying(IMAGE), "messages[0].content[0].type", "'image'"),
        (saying(PDF), "messages[0].content[0].source.type", "only text"),
        (
            saying({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}),
            "messages[0].content[0].content[0].type",
            "'image'",
        ),
        (saying({"type": "tool_use", "name": "f"}), "messages[0]", "assistant"),
        (saying(*[{"type": "tool_result", "tool_use_id": "a"}] * 8193), "messages", "8,192"),
        ({"system": "a" * 3000}, "prompt is too long", "2048"),
        ({"system": "a" * 1_000_001}, "prompt is too long", "characters"),
        ({"tools": [{"type": "web_search_20250305"}]}, "tools[0].type", "web_search_20250305"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool"}}, "tool_choice", "name"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers", "not supported"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences", "64"),
        ({"thread": {"type": "continue"}}, "thread", "stores nothing"),
        ({"stop": ["a"]}, "stop", "stop_sequences"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field(stage, fields, start, word):
    status, body = post(f"{stage.url}/v1/messages", {**ASKED, **fields})
    error = ErrorResponse.model_validate(body).error
    assert (status, error.type) == (400, "invalid_request_error")
    assert error.message.startswith(f"{start}: ") and word in error.message
