"""The HTTP layer over an engine that reads a script, through the `openai` client."""

import json
import socket
import threading
from http.client import HTTPConnection

import openai
import pytest
from checkpoints import SMOL
from serving import KEY, ScriptedEngine, client_of, metrics_of, scripted, wait_for

from graphfence.errors import GraphfenceError, InputError, RankError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.server.guards import Access
from graphfence.inference.server.run import Server, listen
from graphfence.inference.server.served import served_model
from graphfence.inference.text.chat import ToolCall
from graphfence.inference.text.formats.json_calls import HERMES
from graphfence.inference.text.tokenizer import open_tokenizer

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

END = 2
HELLO = [{"role": "user", "content": "Hello."}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def model():
    checkpoint = open_checkpoint(SMOL)
    # A template that names the marker of reasoning makes this a reasoning model.
    template = open_tokenizer(checkpoint).template_source + "{# <think> #}"
    return served_model(checkpoint, open_tokenizer(checkpoint, template), "smol")


@pytest.fixture(scope="module")
def server(model):
    with scripted(model, max_queue=8) as server:
        yield server


@pytest.fixture
def say(server, model):
    def say(text, *ending):
        server.engine.script = [*model.tokenizer.encode(text), *ending]

    say("Yes.", END)
    yield say
    wait_for(lambda: not server.engine.open)


def chat(server, messages=HELLO, **fields):
    return server.client.chat.completions.create(model="smol", messages=messages, **fields)


def connect(server):
    return HTTPConnection(server.url.removeprefix("http://"))


def post(server, path, body, **headers):
    connection = connect(server)
    connection.request("POST", path, body, {"Authorization": f"Bearer {KEY}", **headers})
    response = connection.getresponse()
    return response.status, json.load(response)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def schema(value):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": value, "strict": True}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n": 129}, "n"),
        ({"n": 9}, "n"),
        ({"n": True}, "n"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 8192}, "max_tokens"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"stop": "a" * 1001}, "stop[0]"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias.1"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hello."]}, "messages[0]"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        ({"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": "a " * 9000}]}, "messages"),
        ({"messages": [{"role": "user", "content": "a" * 4_000_000}]}, "messages"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "messages[0].content[0].type",
        ),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": schema(nested(70))}, "response_format"),
        ({"response_format": schema({"enum": ["a" * 200_001]})}, "response_format"),
        ({"response_format": schema({"type": "array", "uniqueItems": True})}, "response_format"),
        ({"response_format": schema({"$ref": "file:///schema.json"})}, "response_format"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "any"}, "tool_choice"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "time"}}},
            "tool_choice",
        ),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"tools": TOOLS}}, "chat_template_kwargs"),
        ({"reasoning_effort": "none"}, "reasoning_effort"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"prompt": []}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": [1, 49152]}, "prompt"),
        ({"prompt": [[1, 0.5]]}, "prompt[0][1]"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "best_of": 3}, "best_of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field(server, say, fields, param):
    seen = len(server.engine.seen)
    with pytest.raises(openai.BadRequestError) as refused:
        if "prompt" in fields:
            server.client.completions.create(model="smol", prompt="", extra_body=fields)
        else:
            chat(server, extra_body=fields)
    error = refused.value
    assert error.param == param
    assert error.type == "invalid_request_error" and len(error.body["message"]) < 500
    assert error.param in error.body["message"] and len(server.engine.seen) == seen


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"top_p": NaN}', b'{"prompt": "\\ud800"}', b"[" * 9999]
)
def test_a_body_that_is_no_json_object_is_refused(server, body):
    status, answer = post(server, "/v1/completions", body)
    assert status == 400 and answer["error"]["message"].startswith("the body ")


def test_other_refusals_have_openais_status_and_shape(server, say):
    for key in ("sk-wrong", KEY[:-1], KEY + "x"):
        with pytest.raises(openai.AuthenticationError):
            client_of(server.url, key).chat.completions.create(model="smol", messages=HELLO)
        with pytest.raises(openai.AuthenticationError):
            client_of(server.url, key).models.list()
    with pytest.raises(openai.NotFoundError, match="this server has smol"):
        server.client.completions.create(model="another", prompt="a")
    with pytest.raises(openai.NotFoundError, match="embeddings"):
        server.client.embeddings.create(model="smol", input="a")
    with pytest.raises(openai.APIStatusError) as large:
        server.client.completions.create(model="smol", prompt="a" * 2**23)
    assert large.value.status_code == 413
    assert post(server, "/v1/completions", iter([b" " * 2**20] * 9))[0] == 413
    assert [each.id for each in server.client.models.list()] == ["smol"]


def test_fields_that_change_nothing_are_taken(server, say):
    idle = {"user": "a", "best_of": 1, "suffix": "", "stop": None, "unheard_of": None, "top_k": -1}
    body = json.dumps({"prompt": "a", "seed": -5, **idle}).encode("utf-8-sig")
    status, answer = post(server, "/v1/completions", body)
    assert (status, answer["choices"][0]["text"]) == (200, "Yes.")


def test_a_full_queue_refuses_until_a_client_leaves(server, say):
    say("Wait")
    with chat(server, n=8, stream=True), pytest.raises(openai.RateLimitError):
        chat(server)
    wait_for(lambda: not server.engine.open)
    say("Yes.", END)
    assert len(chat(server, n=8).choices) == 8


def test_a_client_that_leaves_before_any_answer_is_cancelled(server, say):
    say("")
    left = metrics_of(server.url).get("graphfence_requests_total499", 0)
    connection = connect(server)
    connection.request(
        "POST", "/v1/completions", '{"prompt": "a"}', {"Authorization": f"Bearer {KEY}"}
    )
    wait_for(lambda: server.engine.open)
    connection.close()
    wait_for(lambda: metrics_of(server.url).get("graphfence_requests_total499") == left + 1)


def test_a_client_that_does_not_read_holds_up_nobody_and_loses_nothing(server, say):
    say(" word" * 3000, END)
    slow = connect(server)
    slow.connect()
    slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    body = {"messages": HELLO, "stream": True, "n": 2, "logprobs": True, "top_logprobs": 20}
    seen = len(server.engine.seen)
    slow.request(
        "POST", "/v1/chat/completions", json.dumps(body), {"Authorization": f"Bearer {KEY}"}
    )
    wait_for(lambda: len(server.engine.seen) > seen)
    assert chat(server).choices[0].message.content == " word" * 3000
    assert all(generation.done for generation in server.engine.seen[seen:])
    events = slow.getresponse().read().decode().split("data: ")[1:-1]
    choices = [json.loads(event)["choices"][0] for event in events]
    second = [choice["delta"].get("content", "") for choice in choices if choice["index"] == 1]
    assert "".join(second) == " word" * 3000 and len(second) < 3000


def test_reasoning_content_and_calls_come_apart_whole_and_streamed(server, say):
    calls = HERMES.write([ToolCall("weather", {"city": "Tromsø"}), ToolCall("weather", {})])
    say(f"<think>\nHm.\n</think>\nLet me<|im_start|> see.\n{calls}", END)
    with server.client.chat.completions.stream(model="smol", messages=HELLO, tools=TOOLS) as stream:
        streamed = stream.get_final_completion()
    for answer in (streamed, chat(server, tools=TOOLS)):
        choice = answer.choices[0]
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Hm.", "Let me see.")
        arguments = [call.function.arguments for call in message.tool_calls]
        assert arguments == ['{"city": "Tromsø"}', "{}"] and choice.finish_reason == "tool_calls"
        assert len({call.id for call in message.tool_calls}) == 2
    one = chat(server, tools=TOOLS, parallel_tool_calls=False).choices[0].message
    assert len(one.tool_calls) == 1
    assert chat(server, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None


def test_a_template_that_ignores_tools_still_shows_them_with_calls_and_results(server, say, model):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"a":1}'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": text} for text in "ab"]},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "tool_call_id": "1", "content": "Rain."},
    ]
    chat(server, messages, tools=TOOLS)
    prompt = model.tokenizer.decode(server.engine.seen[-1].request.prompt, True)
    assert prompt.startswith('<|im_start|>system\nYou can call these functions:\n{"name": "weather')
    assert "\n\na\nb<|im_end|>" in prompt and '"arguments": {"a": 1}}\n</tool_call>' in prompt
    assert "user\n<tool_response>\nRain.\n</tool_response>" in prompt


def test_logprobs_spell_the_text_also_where_tokens_cut_a_character(server, say):
    say("A 🦊 ran")
    count = len(server.engine.script)
    choice = chat(server, logprobs=True, top_logprobs=2, max_tokens=count).choices[0]
    entries = choice.logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "A 🦊 ran"
    assert {len(entry.top_logprobs) for entry in entries} == {2}
    done = server.client.completions.create(model="smol", prompt="a", logprobs=0, max_tokens=count)
    columns = done.choices[0].logprobs
    assert columns.tokens[-2].startswith("bytes:\\x") and columns.text_offset[-1] == len("A 🦊")


def test_usage_comes_last_or_with_every_chunk(server, say):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(chat(server, stream=True, n=2, stream_options=options))
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and counts[-1] == 6 and chunks[-1].choices == []
    assert chunks[-1].usage.prompt_tokens == len(server.engine.seen[-1].request.prompt)
    assert all(chunk.usage is None and chunk.choices for chunk in chat(server, stream=True))


def test_a_request_that_fails_gets_a_status_or_a_last_event(server, say):
    say("", InputError("it can never fit"))
    with pytest.raises(openai.BadRequestError, match="never fit"):
        chat(server, stream=True)
    say("So")
    stream = chat(server, stream=True)
    say("So", GraphfenceError("not finite"))
    with pytest.raises(openai.APIError, match="not finite"):
        list(stream)


def test_a_server_is_not_ready_before_its_engine_and_fails_its_requests_with_it(model):
    server = Server(model, listen(Access(), 0), Access(), 8)
    server.client, engine, raised = client_of(server.url), ScriptedEngine(), []

    def health():
        (connection := connect(server)).request("GET", "/health")
        return connection.getresponse().status

    def run():
        with pytest.raises(RankError) as lost:
            server.run(engine)
        raised.append(lost)

    assert health() == 503
    with pytest.raises(openai.InternalServerError, match="still loading"):
        chat(server)
    engine.script = [100]
    (running := threading.Thread(target=run)).start()
    wait_for(lambda: health() == 200)
    stream = chat(server, stream=True)
    (whole := connect(server)).request("POST", "/v1/completions", '{"prompt": "a"}')
    wait_for(lambda: len(engine.open) == 2)
    engine.lost = RankError("rank 1 was killed")
    with pytest.raises(openai.APIError, match="rank 1 was killed"):
        list(stream)
    assert whole.getresponse().status == 503
    running.join()
    assert raised
