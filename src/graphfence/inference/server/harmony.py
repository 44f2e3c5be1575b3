"""Between OpenAI's messages and gpt-oss's harmony format."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from graphfence.inference.server.errors import refusal
from graphfence.inference.server.parsing import CallPiece, Parsed
from graphfence.inference.text.formats.harmony import Channels
from graphfence.inference.text.tokenizer import Message

_EFFORTS = ("low", "medium", "high")


class ChannelParser:
    """Gives what is new in channels that the engine's thread has split already."""

    def __init__(self, channels: Channels) -> None:
        self._channels = channels
        self._reasoning_sent = 0
        self._arguments_sent: list[int] = []

    def feed(self, text: str, last: bool) -> Parsed:
        reasoning, sent = self._channels.reasoning, self._arguments_sent
        out = Parsed(reasoning[self._reasoning_sent :], text)
        self._reasoning_sent = len(reasoning)
        for index, call in enumerate(list(self._channels.calls)):
            arguments = call.arguments
            if index == len(sent):
                out.calls.append(CallPiece(index, call.name, arguments))
                sent.append(len(arguments))
            elif new := arguments[sent[index] :]:
                out.calls.append(CallPiece(index, None, new))
                sent[index] = len(arguments)
        return out


def harmony_variables(variables: Mapping[str, Any]) -> dict[str, Any]:
    """The template prints any effort, and fails on a function with no description."""
    if variables.get("reasoning_effort", _EFFORTS[0]) not in _EFFORTS:
        raise refusal("reasoning_effort", f"this model knows only {', '.join(_EFFORTS)}")
    tools = [
        {**tool, "function": {**function, "description": function.get("description") or ""}}
        for tool in variables.get("tools", ())
        for function in [tool["function"]]
    ]
    return {**variables, "tools": tools} if tools else dict(variables)


def harmony_turns(messages: Sequence[Message]) -> list[Message]:
    """So that the template drops nothing.

    It reads one system message and one call a turn, and gives a result the name of the last call.
    """
    instructions = [each for each in messages if each["role"] in ("system", "developer")]
    turns: list[Message] = []
    if instructions:
        text = "\n\n".join(each["content"] for each in instructions)
        turns.append({"role": instructions[0]["role"], "content": text})
    rest = deque(each for each in messages if each["role"] not in ("system", "developer"))
    while rest:
        turn = dict(rest.popleft())
        if thought := turn.pop("reasoning_content", None):
            turn["thinking"] = thought
        if turn["role"] == "tool":
            raise refusal("messages", "a tool's result does not follow its call")
        if "tool_calls" not in turn:
            turns.append(turn)
            continue
        results = []
        while rest and rest[0]["role"] == "tool":
            results.append(rest.popleft())
        turns += _one_call_a_turn(turn, results)
    return turns


def _one_call_a_turn(turn: Message, results: Sequence[Message]) -> list[Message]:
    calls = turn["tool_calls"]
    places = {call["id"]: index for index, call in enumerate(calls)}
    pairs: list[list[Message]] = [
        [{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls
    ]
    # Beside a call, the template takes reasoning or content and not both.
    if said := "\n".join(filter(None, (turn.get("thinking"), turn["content"]))):
        pairs[0][0] = {**pairs[0][0], "thinking": said}
    for number, result in enumerate(results):
        given = result.get("tool_call_id")
        if len(calls) == 1 or given is None or len(places) < len(calls):
            pairs[min(number, len(calls) - 1)].append(result)
        elif given in places:
            pairs[places[given]].append(result)
        else:
            raise refusal("messages", "a tool_call_id is not that of a call just before it")
    return [each for pair in pairs for each in pair]
