"""Rewrites of a conversation, for chat templates that would refuse it or drop a part of it.

Each takes messages and returns messages that hold the same text.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphfence.inference.text.chat import Message, ToolCall

Messages = Sequence[Message]
CallWriter = Callable[[Sequence[ToolCall]], str]

INSTRUCTION_ROLES = ("system", "developer")
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def developer_as_system(messages: Messages) -> Messages:
    return [replace(each, role="system") if each.role == "developer" else each for each in messages]


def instructions_first(messages: Messages) -> Messages:
    """Joins all system and developer messages into one at the start."""
    instructions = [each for each in messages if each.role in INSTRUCTION_ROLES]
    others = [each for each in messages if each.role not in INSTRUCTION_ROLES]
    return [_joined(instructions), *others] if instructions else others


def instructions_as_user(messages: Messages) -> Messages:
    """Puts all system and developer messages at the start of the first user message."""
    first, *others = instructions_first(messages)
    if first.role not in INSTRUCTION_ROLES:
        return messages
    first = replace(first, role="user")
    if others and others[0].role == "user":
        return [_joined([first, others[0]]), *others[1:]]
    return [first, *others]


def neighbours_joined(messages: Messages) -> Messages:
    """Leaves out empty assistant messages, and joins neighbours that have the same role."""
    runs: list[list[Message]] = []
    for number, message in enumerate(messages, start=1):
        is_empty = not (message.content.strip() or message.calls)
        if message.role == "assistant" and is_empty and number < len(messages):
            continue
        last = runs[-1][-1] if runs else None
        if last and last.role == message.role != "tool" and not (last.calls or message.calls):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_joined(run) for run in runs]


def alternating(messages: Messages) -> Messages:
    """Adds empty turns until user and assistant alternate, not counting calls and results."""
    turns: list[Message] = []
    last_speaker = "assistant"
    for message in neighbours_joined(messages):
        if message.role == last_speaker:
            last_speaker = "user" if last_speaker == "assistant" else "assistant"
            turns.append(Message(last_speaker))
        if message.role in ("user", "assistant") and not message.calls:
            last_speaker = message.role
        turns.append(message)
    return turns if any(each.role == "user" for each in turns) else [*turns, Message("user")]


def results_in_call_order(messages: Messages) -> Messages:
    """For templates that show no call ids, where only its place ties a result to its call."""
    return [
        each
        for message, results in _with_results(messages)
        for each in (message, *(result for group in results for result in group))
    ]


def one_call_a_turn(messages: Messages) -> Messages:
    """Gives each call a message of its own, followed by its results."""
    turns: list[Message] = []
    for message, results in _with_results(messages):
        for index, group in enumerate(results):
            base = Message("assistant") if index else message
            turns += [replace(base, calls=message.calls[index : index + 1]), *group]
    return turns


def text_before_calls(messages: Messages) -> Messages:
    """Moves the text beside a call into a message of its own."""
    turns: list[Message] = []
    for message in messages:
        if message.calls and message.content.strip():
            turns += [replace(message, calls=()), Message("assistant", calls=message.calls)]
        else:
            turns.append(message)
    return turns


def with_short_ids(messages: Messages) -> Messages:
    """Gives every call and result an id of nine letters and digits, as Mistral's templates need."""

    def short(id: str, place: object) -> str:
        if _SHORT_ID.fullmatch(id):
            return id
        return hashlib.sha256(ascii((id, place)).encode()).hexdigest()[:9]

    turns: list[Message] = []
    for message, results in _with_results(messages):
        calls = tuple(
            replace(call, id=short(call.id, (len(turns), index)))
            for index, call in enumerate(message.calls)
        )
        call_id = short(message.call_id, len(turns)) if message.role == "tool" else ""
        turns.append(replace(message, calls=calls, call_id=call_id))
        for call, group in zip(calls, results, strict=False):
            turns += [replace(result, call_id=call.id) for result in group]
    return turns


def calls_as_text(messages: Messages, write: CallWriter) -> Messages:
    return [
        replace(each, content=f"{each.content}\n{write(each.calls)}".lstrip(), calls=())
        if each.calls
        else each
        for each in messages
    ]


def results_as_user(messages: Messages) -> Messages:
    """Turns each run of tool results into one user message."""
    turns: list[Message] = []
    follows_result = False
    for message in messages:
        if message.role == "tool":
            earlier = turns.pop().content + "\n" if follows_result else ""
            text = f"{earlier}<tool_response>\n{message.content}\n</tool_response>"
            turns.append(Message("user", text))
        else:
            turns.append(message)
        follows_result = message.role == "tool"
    return turns


def tools_as_text(
    messages: Messages, tools: Sequence[Mapping[str, Any]], write: CallWriter
) -> Messages:
    """Lists the tools at the start of the first message, with an example of a call."""
    example = write([ToolCall("NAME", {"PARAMETER": "VALUE"})])
    listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    text = f"You can call these functions:\n{listed}\nTo call one, write:\n{example}\n\n"
    first, *others = messages
    if first.role not in (*INSTRUCTION_ROLES, "user"):
        return [Message("user", text.rstrip()), *messages]
    return [replace(first, content=text + first.content), *others]


def tools_in_system_field(
    messages: Messages, tools: Sequence[Mapping[str, Any]], field: str
) -> Messages:
    """For templates that read the tools as JSON text from a field of the system message."""
    if messages[0].role != "system":
        messages = [Message("system", "You are a helpful assistant with some tools."), *messages]
    first, *others = messages
    listed = json.dumps([tool.get("function", tool) for tool in tools], ensure_ascii=False)
    return [replace(first, extra={**first.extra, field: listed}), *others]


def completed_tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Adds the optional fields that some templates assume, and writes defaults as text."""
    function = dict(tool.get("function", tool))
    parameters = {"type": "object", "required": [], **(function.get("parameters") or {})}
    properties = parameters.get("properties")
    parameters["properties"] = {
        name: _completed_property(schema)
        for name, schema in (properties.items() if isinstance(properties, Mapping) else ())
    }
    function |= {"description": function.get("description") or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _completed_property(schema: Any) -> Mapping[str, Any]:
    completed = dict(schema) if isinstance(schema, Mapping) else {}
    completed["description"] = str(completed.get("description") or "")
    # gpt-oss's template adds such a default to a string, without converting it.
    if completed.keys() & {"enum", "oneOf"} and not isinstance(completed.get("default", ""), str):
        completed["default"] = json.dumps(completed["default"], ensure_ascii=False)
    return completed


def _joined(run: Messages) -> Message:
    if len(run) == 1:
        return run[0]
    return replace(
        run[0],
        content="\n\n".join(each.content for each in run if each.content),
        reasoning="\n\n".join(each.reasoning for each in run if each.reasoning),
        extra={name: value for each in run for name, value in each.extra.items()},
    )


def _with_results(messages: Messages) -> Iterator[tuple[Message, list[list[Message]]]]:
    """Yields each message with the results of each of its calls, or with one empty group.

    Results are matched by id where the ids allow it, and otherwise by their order.
    """
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        results = []
        while message.calls and index < len(messages) and messages[index].role == "tool":
            results.append(messages[index])
            index += 1
        places = {call.id: place for place, call in enumerate(message.calls)}
        by_id = len(places) == len(message.calls) and all(r.call_id in places for r in results)
        groups: list[list[Message]] = [[] for _ in message.calls] or [[]]
        for number, result in enumerate(results):
            groups[places[result.call_id] if by_id else min(number, len(groups) - 1)].append(result)
        yield message, groups
