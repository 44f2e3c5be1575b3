"""Translates a line of an OpenAI batch file, with `custom_id` and `body`, into our own fields."""

from collections.abc import Mapping
from reprlib import repr as brief
from typing import Any

from graphfence.errors import InputError

_ENVELOPE = {"custom_id", "id", "method", "url", "body"}
_URLS = ("/v1/chat/completions", "/v1/completions", "/chat/completions", "/completions")
# These do not change the answer. The command's MODEL is used, whatever `model` says.
_IGNORED = {
    "metadata",
    "model",
    "prompt_cache_key",
    "safety_identifier",
    "service_tier",
    "store",
    "stream",
    "stream_options",
    "user",
}
# A row holds one plain answer, so these are accepted only with the value that asks for that.
_ONLY = {"n": 1, "best_of": 1, "echo": False, "suffix": "", "tools": [], "tool_choice": "none"}


def is_batch_line(fields: Mapping[str, Any]) -> bool:
    return "body" in fields


def from_batch_line(envelope: Mapping[str, Any], body: Mapping[str, Any]) -> dict[str, Any]:
    """The prompt and the settings of a request. Fields that we do not know are passed on."""
    if unknown := sorted(envelope.keys() - _ENVELOPE):
        raise InputError(f'{brief(unknown[0])} is beside "body": put it inside')
    if envelope.get("url", _URLS[0]) not in _URLS:
        raise InputError(f"the url is {brief(envelope['url'])}: use {_URLS[0]} or {_URLS[1]}")
    fields = {name: value for name, value in body.items() if name not in _IGNORED}
    for name, plain in _ONLY.items():
        if fields.pop(name, plain) != plain:
            raise InputError(f"{name} is not supported in a file: leave it out, or use serve")
    for name in ("max_tokens", "max_completion_tokens"):
        if name in fields:
            fields["max_new_tokens"] = fields.pop(name)
    if "min_tokens" in fields:
        fields["min_new_tokens"] = fields.pop("min_tokens")
    # A chat request has a flag and a count. A completion request has only a count, as we do.
    alternatives = fields.pop("top_logprobs", 0)
    if isinstance(fields.get("logprobs"), bool):
        fields["logprobs"] = alternatives if fields["logprobs"] else None
    if type(fields.get("seed")) is int:
        fields["seed"] %= 2**63
    if "response_format" in fields:
        fields["json_schema"] = _schema(fields.pop("response_format"))
    if isinstance(fields.get("messages"), list):
        fields["messages"] = [_with_system_role(message) for message in fields["messages"]]
    return fields


def _schema(response_format: Any) -> Any:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict() as schema}}:
            return schema
    raise InputError(
        f"response_format is {brief(response_format)}, but its type must be text, json_object, "
        "or json_schema with a schema"
    )


def _with_system_role(message: Any) -> Any:
    """OpenAI's newer name for the system role is "developer", which few chat templates know."""
    renamed = isinstance(message, dict) and message.get("role") == "developer"
    return {**message, "role": "system"} if renamed else message
