"""Answers `/v1/messages` with content blocks, whole or as a stream of events about them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar

from pydantic_core import from_json

from graphfence.inference.server.choices import (
    Choice,
    GenerationOptions,
    chat_choices,
    chat_tokens,
    require_chat_format,
)
from graphfence.inference.server.errors import ApiError
from graphfence.inference.server.protocols.base import (
    Query,
    Translation,
    new_id,
    server_sent_event,
    to_json,
)
from graphfence.inference.server.protocols.bodies import read_body
from graphfence.inference.server.protocols.messages.request import CountTokensBody, MessagesBody
from graphfence.inference.server.served import ServedModel
from graphfence.inference.text.chat import ChatRequest
from graphfence.inference.text.events import (
    ArgumentsDelta,
    CallEnd,
    CallStart,
    ContentDelta,
    Finish,
    OutputEvent,
    ReasoningDelta,
    Usage,
)

_FIELD_NAMES = {
    "response_schema": "output_config.format",
    "reasoning_effort": "output_config.effort",
    "variables": "chat_template_kwargs",
}
# This server checks no signature, but clients send back only the thinking that has one.
_SIGNATURE = "unsigned"


class Messages(Translation):
    """A whole answer is the last state of the message that a stream builds block by block."""

    path = "/v1/messages"
    field_names: ClassVar = _FIELD_NAMES

    def __init__(self, model: ServedModel, data: bytes) -> None:
        self._model = model
        self._body = body = read_body(MessagesBody, data)
        self.model_name, self.streams = body.model, body.stream
        self._blocks: list[dict[str, Any]] = []
        self._message: dict[str, Any] = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model.name,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }
        # The text or the arguments of the last block so far, or None if that block is done.
        self._pieces: list[str] | None = None
        self._unsent: list[str] = []
        self._has_begun = False

    def start(self, context: int) -> Sequence[Choice]:
        body = self._body
        options = GenerationOptions(
            settings=body.settings(stop=body.stop_sequences),
            max_tokens=body.max_tokens,
            # The field is required, so clients send a large value whatever the context is.
            may_stop_at_context=True,
            cache_scope=body.cache_scope,
        )
        choices = chat_choices(self._model, _chat_request(self._model, body), options, context)
        (self._choice,) = choices
        return choices

    def whole(self, answers: Sequence[list[OutputEvent]]) -> dict[str, Any]:
        for event in answers[0]:
            self._add(event)
        return self._message

    def stream(self, index: int, events: list[OutputEvent]) -> str:
        if not self._has_begun:
            self._has_begun = True
            usage = {**_prompt_usage(self._choice.usage), "output_tokens": 0}
            self._emit("message_start", message={**self._message, "usage": usage})
        for event in events:
            self._add(event)
        if not self._unsent:
            # Arguments are held back until their call ends. This keeps the client from timing out.
            self._emit("ping")
        unsent, self._unsent = self._unsent, []
        return "".join(unsent)

    def stream_error(self, error: ApiError) -> str:
        return server_sent_event(to_json(error.anthropic_body()), "error")

    def _add(self, event: OutputEvent) -> None:
        match event:
            case ReasoningDelta():
                self._add_text("thinking", event.text, signature="")
            case ContentDelta():
                self._add_text("text", event.text)
            case CallStart():
                self._open_block("tool_use", id=new_id("toolu_"), name=event.name, input={})
            case ArgumentsDelta():
                assert self._pieces is not None
                self._pieces.append(event.text)
            case CallEnd():
                self._close_block(complete=event.complete)
            case Finish():
                self._finish(event)

    def _add_text(self, kind: str, text: str, **fields: Any) -> None:
        """A block of text or of thinking keeps its text in the field that is named as its type."""
        if self._pieces is None or self._blocks[-1]["type"] != kind:
            self._open_block(kind, **{kind: ""}, **fields)
        assert self._pieces is not None
        self._pieces.append(text)
        self._emit_delta(f"{kind}_delta", **{kind: text})

    def _open_block(self, kind: str, **fields: Any) -> None:
        self._close_block()
        block = {"type": kind, **fields}
        self._emit("content_block_start", index=len(self._blocks), content_block=block)
        self._blocks.append(block)
        self._pieces = []

    def _close_block(self, *, complete: bool = True) -> None:
        if self._pieces is None:
            return
        block, text, self._pieces = self._blocks[-1], "".join(self._pieces), None
        if block["type"] == "tool_use":
            block["input"] = _tool_input(text, complete=complete)
            self._emit_delta("input_json_delta", partial_json=to_json(block["input"]))
        else:
            block[block["type"]] = text
        if block["type"] == "thinking":
            block["signature"] = _SIGNATURE
            self._emit_delta("signature_delta", signature=_SIGNATURE)
        self._emit("content_block_stop", index=len(self._blocks) - 1)

    def _finish(self, finish: Finish) -> None:
        self._close_block()
        reason = self._stop_reason(finish)
        ending = {
            "stop_reason": reason,
            "stop_sequence": finish.stop_string if reason == "stop_sequence" else None,
        }
        usage = {
            **_prompt_usage(finish.usage),
            "output_tokens": finish.usage.output_tokens,
            "output_tokens_details": {"thinking_tokens": finish.usage.reasoning_tokens},
        }
        self._message |= {**ending, "usage": usage}
        self._emit("message_delta", delta=ending, usage=usage)
        self._emit("message_stop")

    def _stop_reason(self, finish: Finish) -> str:
        if finish.reason == "tool_calls":
            return "tool_use"
        if finish.reason == "stop":
            return "end_turn" if finish.stop_string is None else "stop_sequence"
        is_context_full = finish.usage.output_tokens < self._body.max_tokens
        return "model_context_window_exceeded" if is_context_full else "max_tokens"

    def _emit_delta(self, kind: str, **fields: Any) -> None:
        delta = {"type": kind, **fields}
        self._emit("content_block_delta", index=len(self._blocks) - 1, delta=delta)

    def _emit(self, name: str, **fields: Any) -> None:
        """Encodes the event at once, since the blocks that it shows change later."""
        if self.streams:
            self._unsent.append(server_sent_event(to_json({"type": name, **fields}), name))


class CountTokens(Query):
    path = "/v1/messages/count_tokens"
    field_names: ClassVar = _FIELD_NAMES

    def __init__(self, model: ServedModel, data: bytes) -> None:
        self._model, self._body = model, read_body(CountTokensBody, data)
        self.model_name = self._body.model

    def answer(self, context: int) -> dict[str, Any]:
        chat = _chat_request(self._model, self._body)
        return {"input_tokens": len(chat_tokens(self._model, chat))}


def _chat_request(model: ServedModel, body: CountTokensBody) -> ChatRequest:
    return body.chat_request(model_reasons=require_chat_format(model).reasons)


def _tool_input(arguments: str, *, complete: bool) -> dict[str, Any]:
    """The protocol has room only for an object, so any other text becomes `{"arguments": text}`.

    A call that was cut short is never completed, because a client might then run it.
    """
    if complete:
        with suppress(ValueError):
            value = from_json(arguments or "{}", allow_inf_nan=False)
            # This raises for a number such as 1e999, which was read as infinity.
            json.dumps(value, allow_nan=False)
            if isinstance(value, dict):
                return value
    return {"arguments": arguments}


def _prompt_usage(usage: Usage) -> dict[str, Any]:
    """Anthropic's `input_tokens` leaves out the tokens that were found in the cache."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
    }
