"""No error echoes a long value in full, wherever in a request it stands."""

import json
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from harmony_model import write_harmony_model
from serving import KEY, scripted

from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.server.served import served_model
from graphfence.inference.text.tokenizer import open_tokenizer

LONG = "x" * 20_000
VALUES = [
    LONG,
    10**4000,
    [LONG] * 3,
    {LONG: LONG},
    {f"{n}" * 99: [[LONG[:99]] * 9] * 9 for n in range(9)},
]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/b"}},
    "$defs": {"b": {"pattern": "a"}},
}
SHARED = {
    "model": "tiny",
    "n": 1,
    "max_tokens": 1,
    "seed": 1,
    "stop": ["a"],
    "logit_bias": {"1": 1},
}
BODIES = {
    "/v1/completions": {**SHARED, "prompt": [[1]], "logprobs": 1},
    "/v1/chat/completions": {
        **SHARED,
        "messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "reasoning_effort": "low",
        "chat_template_kwargs": {"a": 1},
    },
    "/v1/responses": {
        "max_output_tokens": 1,
        "input": [{"type": "message", "role": "user", "content": [{"type": "text", "text": "a"}]}],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}],
        "tool_choice": "none",
        "reasoning": {"effort": "low"},
    },
    "/v1/messages": {
        "max_tokens": 1,
        "messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}],
        "tools": [{"name": "f", "input_schema": {}}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled"},
    },
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    write_harmony_model(folder := tmp_path_factory.mktemp("model"))
    checkpoint = open_checkpoint(str(folder))
    with scripted(served_model(checkpoint, open_tokenizer(checkpoint), "tiny")) as server:
        yield server


def error_of(server, path, body=None):
    data = None if body is None else json.dumps(body).encode()
    try:
        urlopen(Request(server.url + path, data, {"Authorization": f"Bearer {KEY}"})).close()
    except HTTPError as refusal:
        error = json.load(refusal)["error"]
        assert refusal.status < 500, error
        assert len(error["message"]) <= 500 and len(error.get("param") or "") <= 200
        return error
    return None


def spoilt(value):
    """With each of its parts and keys in turn made long."""
    yield from VALUES
    if isinstance(value, list):
        yield from ([each] for each in spoilt(value[0]))
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield {**value, LONG: inner}
            yield from ({**value, name: each} for each in spoilt(inner))


@pytest.mark.parametrize("path", BODIES)
def test_in_any_field(server, path):
    server.engine.script = server.engine.script or [258]
    assert error_of(server, path, BODIES[path]) is None
    errors = [error_of(server, path, body) for body in spoilt(BODIES[path])]
    assert sum(error is not None for error in errors) > len(errors) / 2


def test_in_the_address(server):
    for path in (f"/{LONG}", f"/v1/models/{LONG}"):
        assert "xxx" in error_of(server, path)["message"]


def test_in_the_engines_error(server):
    server.engine.script = [InputError(f"{LONG}: shorten it")]
    error = error_of(server, "/v1/completions", {"prompt": "a"})
    assert error["message"].endswith("shorten it")
