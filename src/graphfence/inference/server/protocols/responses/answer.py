"""Answers `/v1/responses` with output items, whole or as a stream of events about them."""

import json
import time
from collections.abc import Sequence
from typing import Any, ClassVar

from graphfence.inference.server.choices import (
    Choice,
    GenerationOptions,
    chat_choices,
    chat_tokens,
)
from graphfence.inference.server.errors import ApiError
from graphfence.inference.server.protocols.base import (
    Query,
    Translation,
    new_call_id,
    new_id,
    server_sent_event,
    to_json,
)
from graphfence.inference.server.protocols.bodies import parse_json, read_body, validate_body
from graphfence.inference.server.protocols.responses.request import (
    ResponsesBody,
    encode_reasoning,
    qualified_name,
)
from graphfence.inference.server.served import ServedModel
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
    "messages": "input",
    "response_schema": "text.format",
    "reasoning_effort": "reasoning.effort",
    "variables": "chat_template_kwargs",
}
# For each type of item: the prefix of its id, the name of the events that carry its text, and
# the field that holds the whole text.
_ITEMS = {
    "reasoning": ("rs_", "reasoning_text", "text"),
    "message": ("msg_", "output_text", "text"),
    "function_call": ("fc_", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input", "input"),
}


class Responses(Translation):
    """A whole answer is the last state of the response that a stream builds item by item."""

    path = "/v1/responses"
    field_names: ClassVar = _FIELD_NAMES

    def __init__(self, model: ServedModel, data: bytes) -> None:
        self._model = model
        sent = parse_json(data)
        self._body = body = validate_body(ResponsesBody, sent)
        self.model_name, self.streams = body.model, body.stream
        self._tools = {
            qualified_name(namespace, tool.name): (namespace, tool)
            for namespace, tool in body.namespaced_tools
        }
        self._items: list[dict[str, Any]] = []
        self._response = {**_new_response(model, body, sent), "output": self._items}
        try:
            json.dumps(self._response, allow_nan=False)
        except ValueError:
            # The response repeats the tools, and a number such as 1e999 was read as infinity.
            raise ApiError(400, "the body has a number that is too large for a float") from None
        # The text of the last item so far, or None if that item is done.
        self._pieces: list[str] | None = None
        self._unsent: list[str] = []
        self._sequence_number = 0

    def start(self, context: int) -> Sequence[Choice]:
        body = self._body
        options = GenerationOptions(
            settings=body.settings(),
            max_tokens=body.max_output_tokens,
            cache_scope=body.cache_scope,
            max_tokens_field="max_output_tokens",
            messages_field="input",
        )
        return chat_choices(self._model, body.chat_request(), options, context)

    def whole(self, answers: Sequence[list[OutputEvent]]) -> dict[str, Any]:
        for event in answers[0]:
            self._add(event)
        return self._response

    def stream(self, index: int, events: list[OutputEvent]) -> str:
        if self._sequence_number == 0:
            self._emit("response.created", response=self._response)
            self._emit("response.in_progress", response=self._response)
        for event in events:
            self._add(event)
        return self._take_unsent()

    def stream_error(self, error: ApiError) -> str:
        self._close_item(complete=False)
        # OpenAI's libraries raise an exception for the first event, and Codex reads the second.
        fields = error.openai_body()["error"]
        self._emit("error", code=error.code, message=str(error), param=error.param, error=fields)
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self._response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        self._emit("response.failed", response=self._response)
        return self._take_unsent()

    def _add(self, event: OutputEvent) -> None:
        match event:
            case ReasoningDelta():
                self._continue_item("reasoning", summary=[])
                self._add_text(event.text)
            case ContentDelta():
                self._continue_item("message", role="assistant")
                self._add_text(event.text)
            case CallStart():
                self._open_call(event.name)
            case ArgumentsDelta():
                self._add_text(event.text)
            case CallEnd():
                self._close_item(complete=event.complete)
            case Finish():
                self._finish(event)

    def _continue_item(self, kind: str, **fields: Any) -> None:
        """Opens an item of text or of reasoning, unless one of this kind is open."""
        if self._pieces is None or self._items[-1]["type"] != kind:
            self._open_item(kind, content=[], **fields)
            self._emit("response.content_part.added", **self._place(), part=self._part(""))

    def _open_call(self, name: str) -> None:
        # A model may call a tool that it was not offered. The client then tells it so.
        namespace, tool = self._tools.get(name, ("", None))
        fields = {"call_id": new_call_id(), "name": tool.name if tool else name}
        if namespace:
            fields["namespace"] = namespace
        if tool is not None and tool.free_text:
            self._open_item("custom_tool_call", input="", **fields)
        else:
            self._open_item("function_call", arguments="", **fields)

    def _open_item(self, kind: str, **fields: Any) -> None:
        self._close_item(complete=True)
        item = {"id": new_id(_ITEMS[kind][0]), "type": kind, "status": "in_progress", **fields}
        self._emit("response.output_item.added", output_index=len(self._items), item=item)
        self._items.append(item)
        self._pieces = []

    def _add_text(self, text: str) -> None:
        assert self._pieces is not None
        self._pieces.append(text)
        self._emit_text("delta", delta=text)

    def _close_item(self, *, complete: bool) -> None:
        if self._pieces is None:
            return
        item, text, self._pieces = self._items[-1], "".join(self._pieces), None
        field = _ITEMS[item["type"]][2]
        self._emit_text("done", **{field: text})
        if "content" in item:
            item["content"] = [part := self._part(text)]
            self._emit("response.content_part.done", **self._place(), part=part)
        else:
            item[field] = text
        if item["type"] == "reasoning" and "reasoning.encrypted_content" in self._body.include:
            item["encrypted_content"] = encode_reasoning(text)
        item["status"] = "completed" if complete else "incomplete"
        self._emit("response.output_item.done", output_index=len(self._items) - 1, item=item)

    def _finish(self, finish: Finish) -> None:
        is_cut = finish.reason == "length"
        if not is_cut and all(item["type"] == "reasoning" for item in self._items):
            # An agent that gets neither a message nor a call asks again and again.
            self._continue_item("message", role="assistant")
        self._close_item(complete=not is_cut)
        status = "incomplete" if is_cut else "completed"
        self._response |= {
            "status": status,
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": _usage(finish.usage),
        }
        self._emit(f"response.{status}", response=self._response)

    def _part(self, text: str) -> dict[str, Any]:
        if self._items[-1]["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _place(self) -> dict[str, Any]:
        """The fields by which an event refers to the text of the last item."""
        item = self._items[-1]
        place = {"item_id": item["id"], "output_index": len(self._items) - 1}
        return {**place, "content_index": 0} if "content" in item else place

    def _emit_text(self, stage: str, **fields: Any) -> None:
        kind = self._items[-1]["type"]
        if kind == "message":
            fields["logprobs"] = []
        self._emit(f"response.{_ITEMS[kind][1]}.{stage}", **self._place(), **fields)

    def _emit(self, name: str, **fields: Any) -> None:
        """Encodes the event at once, since the items that it shows change later."""
        if self.streams:
            event = {"type": name, "sequence_number": self._sequence_number, **fields}
            self._unsent.append(server_sent_event(to_json(event), name))
            self._sequence_number += 1

    def _take_unsent(self) -> str:
        unsent, self._unsent = self._unsent, []
        return "".join(unsent)


class ResponsesInputTokens(Query):
    path = "/v1/responses/input_tokens"
    field_names: ClassVar = _FIELD_NAMES

    def __init__(self, model: ServedModel, data: bytes) -> None:
        self._model, self._body = model, read_body(ResponsesBody, data)
        self.model_name = self._body.model

    def answer(self, context: int) -> dict[str, Any]:
        count = len(chat_tokens(self._model, self._body.chat_request()))
        return {"object": "response.input_tokens", "input_tokens": count}


def _new_response(model: ServedModel, body: ResponsesBody, sent: dict[str, Any]) -> dict[str, Any]:
    """A response repeats the options of its request, some of them as they were `sent`."""
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model.name,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "background": False,
        "previous_response_id": None,
        "store": False,
        "truncation": "disabled",
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "temperature": body.temperature,
        "top_p": body.top_p,
        "text": {"format": (sent.get("text") or {}).get("format") or {"type": "text"}},
        "tool_choice": sent.get("tool_choice") or "auto",
        "tools": sent.get("tools") or [],
    }


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
    }
