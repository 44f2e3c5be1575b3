"""What holds on every route, and the routes that generate nothing."""

import openai
import pytest
from agent_model import NAME, TIDE, call
from serving import metrics_of, post, wait_for

from graphfence.inference.server.app import ENDPOINTS

HELLO = [{"role": "user", "content": "Hello."}]
TOOL = {"type": "function", "function": TIDE}
BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "a"},
    "/v1/responses": {"input": "a"},
    "/v1/responses/input_tokens": {"input": "a"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 9},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [1]},
}


@pytest.mark.parametrize("path", [endpoint.path for endpoint in ENDPOINTS])
def test_every_route_checks_the_key_the_model_and_its_fields_and_is_counted(stage, path):
    def not_found():
        return metrics_of(stage.url).get("graphfence_requests_total404", 0)

    url, body, before = stage.url + path, BODIES[path], not_found()
    assert post(url, body)[0] == 200
    assert post(url, body, headers={})[0] == 401
    assert post(url, {**body, "unheard_of": 1})[0] == 400
    assert post(url, {**body, "model": "another"})[0] == 404
    wait_for(lambda: not_found() == before + 1)


@pytest.mark.parametrize(
    ("path", "fields", "scope"),
    [
        ("/v1/responses", {}, ""),
        ("/v1/responses", {"user": "a", "safety_identifier": "b"}, "b"),
        ("/v1/responses", {"user": "a", "prompt_cache_key": "c"}, "c"),
        ("/v1/messages", {"metadata": {"user_id": None}}, ""),
        ("/v1/messages", {"metadata": {"user_id": "a"}}, "a"),
        ("/v1/messages", {"metadata": {"user_id": "a"}, "cache_salt": "d"}, "d"),
    ],
)
def test_the_scope_and_the_settings_reach_the_engine(stage, path, fields, scope):
    settings = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "seed": 3}
    post(stage.url + path, {**BODIES[path], **fields, **settings})
    assert stage.request.cache_scope == scope
    assert {name: getattr(stage.request.sampling, name) for name in settings} == settings


def test_each_refusal_is_one_line_in_the_log_without_the_users_text(stage, caplog):
    secret = "my secret\nplan"
    post(f"{stage.url}/v1/messages", {**BODIES["/v1/messages"], "temperature": secret})
    post(f"{stage.url}/v1/responses", {"input": secret, "previous_response_id": secret})
    post(f"{stage.url}/v1/responses", {"input": "a", secret: 1})
    post(f"{stage.url}/v1/completions?q=secret", {"prompt": secret}, {"x-api-key": "secret"})
    post(f"{stage.url}/my%20secret%0Aplan", {})
    post(f"{stage.url}/v1/completions", {"prompt": secret})
    assert caplog.messages == [
        "refused POST /v1/messages with 400: bad request in temperature",
        "refused POST /v1/responses with 400: unsupported_parameter in previous_response_id",
        "refused POST /v1/responses with 400: unsupported_parameter in (not shown)",
        "refused POST /v1/completions with 401: invalid_api_key",
        "refused POST (not shown) with 404: not found",
    ]


def test_a_model_is_retrieved_by_a_name_with_a_slash(stage):
    assert stage.openai.models.retrieve(NAME).id == NAME
    assert stage.openai.get(f"/models/{NAME}", cast_to=object)["max_model_len"] == 2048
    with pytest.raises(openai.NotFoundError):
        stage.openai.models.retrieve("lab")


def test_text_is_tokenized_as_a_completion_does_it_and_comes_back(stage):
    text = "<|turn|>Aø"
    post(f"{stage.url}/v1/completions", {"prompt": text})
    _, answer = post(f"{stage.url}/tokenize", {"prompt": text, "return_token_strs": True})
    assert answer == {
        "count": 4,
        "max_model_len": 2048,
        "tokens": list(stage.request.prompt),
        "token_strs": ["<|turn|>", "A", "bytes:\\xc3", "bytes:\\xb8"],
    }
    assert post(f"{stage.url}/detokenize", {"tokens": answer["tokens"]}) == (200, {"prompt": text})
    assert post(f"{stage.url}/detokenize", {"tokens": []}) == (200, {"prompt": ""})
    for token in (-1, 1000, 2**70, "a"):
        status, body = post(f"{stage.url}/detokenize", {"tokens": [token]})
        assert status == 400 and body["error"]["param"].startswith("tokens")


def test_a_conversation_is_tokenized_as_a_chat_completion_does_it(stage):
    def text_of(**fields):
        _, answer = post(f"{stage.url}/tokenize", fields)
        return post(f"{stage.url}/detokenize", {"tokens": answer["tokens"]})[1]["prompt"]

    body = {"messages": [{"role": "user", "content": "<|end|>"}], "tools": [TOOL]}
    post(f"{stage.url}/v1/chat/completions", body)
    assert post(f"{stage.url}/tokenize", body)[1]["tokens"] == list(stage.request.prompt)
    closed = text_of(messages=HELLO, add_generation_prompt=False)
    assert closed == stage.rendered(HELLO, add_generation_prompt=False)
    begun = [*HELLO, {"role": "assistant", "content": "It"}]
    assert text_of(messages=begun, continue_final_message=True) == stage.rendered(HELLO) + "It"


def test_chat_completions_take_hints_and_an_effort_and_give_reasoning_under_both_names(stage):
    hints = {"verbosity": "low", "prompt_cache_options": {"ttl": "30m"}, "store": True}
    create = stage.openai.chat.completions.create
    create(model=NAME, messages=HELLO, reasoning_effort="none", **hints)
    assert stage.prompt == stage.rendered(HELLO, enable_thinking=False)
    stage.say("<think>Hm.</think>Yes.")
    message = create(model=NAME, messages=HELLO).choices[0].message
    assert message.reasoning == message.reasoning_content == "Hm."
    earlier = {"role": "assistant", "content": "Yes.", "reasoning": "Hm."}
    create(model=NAME, messages=[*HELLO, earlier, *HELLO])
    assert "<think>Hm.</think>Yes." in stage.prompt


def test_chat_completions_have_custom_tools_and_allowed_tools(stage):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[a-z]+"}}
    shell = {"type": "custom", "custom": {"name": "shell", "format": grammar}}
    allowed = {"mode": "auto", "tools": [{"type": "custom", "custom": {"name": "shell"}}]}
    fields = {
        "model": NAME,
        "tools": [TOOL, shell],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
    }
    create = stage.openai.chat.completions.create
    stage.say('<tool_call>\n{"name": "shell", "arguments": {"input": "ls"}}\n</tool_call>')
    message = create(messages=HELLO, **fields).choices[0].message
    assert message.tool_calls[0].custom.input == "ls" and "[a-z]+" in stage.prompt
    create(messages=[*HELLO, message, *HELLO], **fields)
    assert call("shell", '{"input": "ls"}') in stage.prompt
    # The script ignores the mask, so a token that the grammar forbids fails the request.
    stage.say('<tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>')
    with pytest.raises(openai.APIStatusError, match="grammar"):
        create(messages=HELLO, **fields)
