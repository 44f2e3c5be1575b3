"""Turns the prompts of `LLM`, of the commands and of files into token ids."""

import inspect
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from reprlib import repr as brief
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import Checkpoint
from graphfence.inference.scheduling.request import Request
from graphfence.inference.text.chat import (
    ChatRequest,
    Message,
    ResponseSchema,
    Tool,
    ToolCall,
)
from graphfence.inference.text.formats.detect import chat_format
from graphfence.inference.text.tokenizer import PromptTooLongError, Tokenizer, check_prompt_text

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

_KINDS = "a prompt is text or a list of token ids or of messages"
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_MESSAGE_FIELDS = {"role", "content", "tool_calls", "tool_call_id", *_REASONING_FIELDS}


def encode_prompt(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer | None,
    prompt: Prompt,
    *,
    chat: bool = False,
    room: int = 0,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> tuple[int, ...]:
    """Token ids that are in the vocabulary, and leave `room` tokens of the context free."""
    return with_prompt(
        Request(prompt=(), limit=0),
        checkpoint,
        tokenizer,
        prompt,
        chat=chat,
        room=room,
        chat_template_kwargs=chat_template_kwargs,
    ).prompt


def with_prompt(
    request: Request,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer | None,
    prompt: Prompt,
    *,
    chat: bool = False,
    room: int = 0,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    json_schema: Mapping[str, Any] | None = None,
    ignore_eos: bool = False,
) -> Request:
    """Gives the request its prompt. For a conversation, the chat format also constrains it."""
    context = checkpoint.spec.context
    if chat and isinstance(prompt, str) and prompt:
        prompt = [{"role": "user", "content": prompt}]
    if not (isinstance(prompt, str) or is_conversation(prompt)):
        if chat or chat_template_kwargs:
            raise InputError("a chat template applies to text, not to token ids")
        request = replace(request, prompt=_token_ids(prompt))
    elif tokenizer is None:
        raise InputError("this checkpoint has no tokenizer: add its files, or give token ids")
    elif isinstance(prompt, str):
        if prompt and chat_template_kwargs:
            raise InputError("chat_template_kwargs does nothing to plain text: add --chat")
        check_prompt_text(prompt, context)
        request = replace(request, prompt=tuple(tokenizer.encode(prompt)) if prompt else ())
    else:
        conversation = _chat_request(prompt, chat_template_kwargs or {}, json_schema)
        format = chat_format(tokenizer)
        encoded = format.encode(conversation, context)
        request = replace(request, prompt=encoded.tokens, answer_start=encoded.answer_start)
        if request.grammar is not None:
            # These callers get no parsed calls, so the schema is all that the answer may be.
            conversation = replace(conversation, tools=())
        request = format.constrain(request, conversation, ignore_eos=ignore_eos)
    check_prompt_tokens(checkpoint, request.prompt, room)
    return request


def check_prompt_tokens(checkpoint: Checkpoint, tokens: Sequence[int], room: int = 0) -> None:
    spec = checkpoint.spec
    if not tokens:
        raise InputError("a prompt is empty: give at least one token")
    if len(tokens) + room > spec.context:
        raise PromptTooLongError(
            f"a prompt has {len(tokens)} tokens, but this model's context is {spec.context}: "
            f"shorten it to {spec.context - room} or fewer"
        )
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < spec.vocabulary:
            raise InputError(f"token {brief(token)} is outside the vocabulary of {spec.vocabulary}")


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def with_system(system: str, prompt: Any) -> Any:
    """A conversation that starts with a system message: its own, if it has one."""
    if isinstance(prompt, str) and prompt:
        prompt = [{"role": "user", "content": prompt}]
    if not is_conversation(prompt) or prompt[0].get("role") == "system":
        return prompt
    return [{"role": "system", "content": system}, *prompt]


def _token_ids(prompt: Any) -> tuple[int, ...]:
    if isinstance(prompt, Mapping):
        raise InputError(f"{_KINDS}: put a single message in a list")
    try:
        return tuple(map(operator.index, prompt))
    except TypeError as error:
        raise InputError(f"{_KINDS}: {error}") from error


def _chat_request(
    messages: Sequence[Any], variables: Mapping[str, Any], schema: Mapping[str, Any] | None
) -> ChatRequest:
    """Reads a conversation in the shape that transformers takes."""
    tools = variables.get("tools") or ()
    if not isinstance(tools, list | tuple):
        raise InputError(f"the tools are {brief(tools)}, but must be a list")
    return ChatRequest(
        messages=tuple(_message(number, each) for number, each in enumerate(messages, start=1)),
        tools=tuple(_tool(number, each) for number, each in enumerate(tools, start=1)),
        response_schema=None if schema is None else ResponseSchema(schema),
        variables={name: value for name, value in variables.items() if name != "tools"},
    )


def _message(number: int, message: Any) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f'message {number} has no role: write {{"role": ..., "content": ...}}')
    reasoning = next((message[name] for name in _REASONING_FIELDS if message.get(name)), "")
    calls, content = message.get("tool_calls") or (), message.get("content")
    for part in content if isinstance(content, list | tuple) else ():
        if isinstance(part, Mapping) and part.get("type", "text") != "text":
            raise InputError(
                f"message {number} has a part of type {brief(part['type'])}, but content must be "
                "text: only the text model of a multimodal checkpoint is run"
            )
    if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if content is None and (calls or reasoning):
        content = ""
    # A template would print anything else in Python's notation, or drop it.
    for name, text in (("content", content), ("reasoning", reasoning)):
        if not isinstance(text, str):
            raise InputError(f"the {name} of message {number} is {brief(text)}, but must be text")
    if not isinstance(calls, list | tuple):
        raise InputError(f"the tool_calls of message {number} must be a list")
    return Message(
        role=message["role"],
        content=str(content),
        reasoning=reasoning,
        calls=tuple(_call(number, call) for call in calls),
        call_id=str(message.get("tool_call_id") or ""),
        extra={name: value for name, value in message.items() if name not in _MESSAGE_FIELDS},
    )


def _call(number: int, call: Any) -> ToolCall:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool call in message {number} names no function")
    return ToolCall.from_json(
        function["name"], function.get("arguments"), str(call.get("id") or "")
    )


def _tool(number: int, tool: Any) -> Tool:
    if inspect.isfunction(tool) or inspect.ismethod(tool):
        from transformers.utils import get_json_schema

        try:
            tool = get_json_schema(tool)
        except Exception as error:  # transformers' errors here derive from plain Exception
            raise InputError(f"tool {number} cannot be described: {error}") from error
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping):
        raise InputError(f"tool {number} is {brief(tool)}, but must be a dict or a function")
    return Tool(name=str(function.get("name", number)), verbatim=tool)


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
    )
