"""Renders any conversation with a model's chat template, and drops none of its text.

Templates differ in what they can hold, and many leave out the rest silently. What a template does
with tools and calls is learnt once, by rendering probes. Whether it holds a given order of turns is
checked for each conversation, by rendering a copy in which every text is a numbered probe.
"""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.text import rewrites
from graphfence.inference.text.chat import ChatError, Message, Tool, ToolCall
from graphfence.inference.text.rewrites import CallWriter, Messages
from graphfence.inference.text.tokenizer import Tokenizer

Tools = Sequence[Mapping[str, Any]]
Rewrite = Callable[[Messages], Messages]

_PROBE = re.compile(r"probe\d+text")
_QUESTION, _ANSWER = Message("user", "probe1text"), Message("assistant", "probe2text")
PROBE_CALL = ToolCall("probe3text", {"key": "probe4text"}, id="abcdef123")
_SECOND_CALL = ToolCall("probe5text", {"key": "probe6text"}, id="abcdef456")
_RESULT = Message("tool", "probe7text", call_id=PROBE_CALL.id)
_SYSTEM = Message("system", "probe8text")
_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_TOOLS = [Tool("probe0text", "A probe.", _PARAMETERS).definition()]
_INSTRUCTION_REWRITES: tuple[Rewrite, ...] = (
    list,
    rewrites.instructions_first,
    rewrites.instructions_as_user,
)
_ORDER_REWRITES: tuple[Rewrite, ...] = (list, rewrites.neighbours_joined, rewrites.alternating)
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True, slots=True)
class _MessageShape:
    """How a template wants the fields of a message."""

    content_as_parts: bool = False
    arguments_as_json: bool = False
    # The content of a message that holds only calls is None, and not "".
    null_content: bool = False

    def fields(self, message: Message) -> dict[str, Any]:
        content: Any = message.content
        if message.calls and not content.strip() and self.null_content:
            content = None
        elif self.content_as_parts:
            content = [{"type": "text", "text": content}]
        fields = {"role": message.role, "content": content, **message.extra}
        if message.reasoning:
            names = ("reasoning_content", "reasoning", "thinking")
            fields |= dict.fromkeys(names, message.reasoning)
        if message.calls:
            fields["tool_calls"] = [self._call(call) for call in message.calls]
        if message.call_id:
            fields["tool_call_id"] = message.call_id
        return fields

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments: Any = call.arguments
        if self.arguments_as_json:
            arguments = json.dumps(arguments, ensure_ascii=False)
        fields = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        return {"id": call.id, **fields} if call.id else fields


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.source = tokenizer.template_source
        self._shape = _MessageShape()
        if not self._holds([_QUESTION]) and self._holds([_QUESTION], shape=_MessageShape(True)):
            self._shape = _MessageShape(content_as_parts=True)
        turns = [_QUESTION, _ANSWER, Message("user", "probe9text")]
        # A template that shows no probe, for want of a variable perhaps, cannot be checked.
        self._can_be_checked = self._holds([_QUESTION]) or self._holds([_QUESTION], _TOOLS)
        self._holds_plain_turns = self._holds(turns) and self._holds([_SYSTEM, *turns])
        self.plain_turns = self._sample([_SYSTEM, *turns]) + self._sample(turns)

        self.offer = self._sample([_QUESTION], _TOOLS)
        self.shows_tools = "probe0text" in self.offer
        self.tools_field = None if self.shows_tools else self._find_tools_field()
        self._learn_calls()
        self._closed_turn = self._find_closed_turn()
        self._thinking_switches = [
            name
            for name in ("enable_thinking", "thinking")
            if name in self.source
            and len({self._sample([_QUESTION], variables={name: on}) for on in (True, False)}) > 1
        ]

    def render(
        self,
        messages: Messages,
        tools: Tools,
        variables: Mapping[str, Any],
        *,
        write_calls: CallWriter | None,
        prepare: Rewrite,
    ) -> str:
        """Renders with the mildest rewrites that keep every text.

        `prepare` is the chat format's own rewrite. `write_calls` writes calls as text, for a
        template that cannot show them. It is None if the format has no such way.
        """
        ways = [(tools, False)]
        if tools:
            ways.append(([rewrites.completed_tool(tool) for tool in tools], False))
            ways += [(tools, True)] if write_calls else []
        faults = []
        for shown, as_text in ways:
            steps = self._steps(messages, bool(tools), as_text, variables, write_calls, prepare)
            try:
                text = self._render(steps(messages, shown), self._native(shown, as_text), variables)
                return text + self._missing_opening(text, messages, variables)
            except InputError as error:
                faults.append(error)
        for tool in tools if self._holds([_QUESTION], _TOOLS, variables=variables) else ():
            if not self._sample([_QUESTION], [rewrites.completed_tool(tool)]):
                name = tool.get("function", tool).get("name")
                raise ChatError(f"the tool {name} cannot be shown: {faults[0]}", "tools")
        raise faults[0]

    def reasoning_variables(
        self, effort: str | None, thinking: bool | None, *, levels: Sequence[str], reasons: bool
    ) -> dict[str, Any]:
        """The variables that ask this template for so much reasoning.

        `levels` are the efforts that the model knows, if the template does not check them itself.
        `reasons` says whether the model writes reasoning at all.
        """
        if effort is not None:
            thinking = effort != "none"
        variables: dict[str, Any] = {}
        if thinking is not None:
            variables = dict.fromkeys(self._thinking_switches, thinking)
        if effort is None:
            return variables
        if effort not in _EFFORTS:
            raise ChatError(f"must be one of {', '.join(_EFFORTS)}", "reasoning_effort")
        if "reasoning_effort" in self.source and (thinking or not variables):
            wanted = _EFFORTS.index(effort)
            # The nearest level that the template takes, and the higher of two that are as near.
            for level in sorted(levels or _EFFORTS, key=lambda each: _distance(each, wanted)):
                if self._sample([_QUESTION], variables={**variables, "reasoning_effort": level}):
                    return {**variables, "reasoning_effort": level}
        if not variables and thinking != reasons:
            habit = "always reasons" if reasons else "does not reason"
            raise ChatError(
                f"this model {habit}, and its chat template has no switch: leave it out",
                "reasoning_effort",
            )
        return variables

    def _find_tools_field(self) -> str | None:
        for field in ("tools", "functions"):
            system = replace(_SYSTEM, extra={field: "probe0text"})
            if "probe0text" in self._sample([system, _QUESTION]):
                return field
        return None

    def _learn_calls(self) -> None:
        def turn(*calls: ToolCall, content: str = "") -> Messages:
            return [_QUESTION, Message("assistant", content, calls=calls)]

        tools = self._native(_TOOLS, as_text=False)
        shapes = (
            replace(self._shape, null_content=null, arguments_as_json=as_json)
            for null, as_json in itertools.product((False, True), repeat=2)
        )
        shape = next((s for s in shapes if self._holds(turn(PROBE_CALL), tools, shape=s)), None)
        self._shape = shape or self._shape
        self.shows_calls = shape is not None
        # A rendered conversation with one call, from which the chat format is recognised.
        self.call_sample = self._sample(turn(PROBE_CALL), tools) if self.shows_calls else ""
        long_id = replace(PROBE_CALL, id="call_0123456789abcdef")
        self._takes_any_id = self._holds(turn(long_id), tools)
        self._shows_several_calls = self._holds(turn(PROBE_CALL, _SECOND_CALL), tools)
        self._shows_text_beside_calls = self._holds(turn(PROBE_CALL, content="probe9text"), tools)
        # A template that knows nothing of tools may print any role, but its model knows no such.
        before = turn(PROBE_CALL) if self.shows_calls else [_QUESTION, _ANSWER]
        knows_tools = bool(self.shows_tools or self.shows_calls or self.tools_field)
        self._shows_results = knows_tools and self._holds([*before, _RESULT], tools)

    def _find_closed_turn(self) -> str | None:
        """How a prompt ends if the template closes the assistant's turn and opens no other.

        Gemma 4's does that after a result, when there was text beside the call.
        """
        call = Message("assistant", "probe9text", calls=(PROBE_CALL,))
        turns, tools = [_QUESTION, call, _RESULT], self._native(_TOOLS, as_text=False)
        _, found, ending = self._sample(turns, tools).rpartition("probe9text")
        closed = self._sample([_QUESTION, _ANSWER], variables={"add_generation_prompt": False})
        is_closed = found and ending.strip() and ending == closed.rpartition("probe2text")[2]
        return ending if is_closed else None

    def _missing_opening(self, text: str, messages: Messages, variables: Mapping[str, Any]) -> str:
        """The start of the assistant's turn, if the template has left it out."""
        ending = self._closed_turn
        if ending is None or messages[-1].role != "tool" or not text.endswith(ending):
            return ""
        unopened = {**variables, "add_generation_prompt": False}
        opened = self._sample([_QUESTION], variables=variables)
        return opened.removeprefix(self._sample([_QUESTION], variables=unopened))

    def _native(self, tools: Tools, as_text: bool) -> Tools:
        """The tools for the template's own `tools` variable."""
        return tools if self.shows_tools and not as_text else ()

    def _steps(
        self,
        messages: Messages,
        has_tools: bool,
        tools_as_text: bool,
        variables: Mapping[str, Any],
        write_calls: CallWriter | None,
        prepare: Rewrite,
    ) -> Callable[[Messages, Tools], Messages]:
        """Finds the first rewrite under which the template holds a conversation of this shape."""
        candidates = self._candidates(tools_as_text, write_calls, prepare)
        mildest = next(candidates)
        is_plain = self._holds_plain_turns and not has_tools and _is_plain(messages)
        if is_plain or not self._can_be_checked:
            return mildest
        probes, owners = _as_probes(messages)
        tools = _TOOLS if has_tools else ()
        native = self._native(tools, tools_as_text)
        tried: list[Messages] = []
        lost: list[str] = []
        for candidate in itertools.chain([mildest], candidates):
            if (rewritten := candidate(probes, tools)) in tried:
                continue
            tried.append(rewritten)
            with suppress(InputError):
                shown = set(_PROBE.findall(self._render(rewritten, native, variables)))
                lost = [owner for probe, owner in owners.items() if probe not in shown]
                lost += ["the tools"] if has_tools and "probe0text" not in shown else []
                if not lost:
                    return candidate
        if lost:
            raise ChatError(f"this model's chat template would drop {lost[0]}")
        # Every rendering failed, so the real one will fail too, with the template's own message.
        return mildest

    def _candidates(
        self, tools_as_text: bool, write_calls: CallWriter | None, prepare: Rewrite
    ) -> Iterator[Callable[[Messages, Tools], Messages]]:
        """The ways to rewrite a conversation, the mildest first."""

        def rewrite(
            calls_as_text: bool,
            instructions: Rewrite,
            order: Rewrite,
            messages: Messages,
            tools: Tools,
        ) -> Messages:
            if "developer" not in self.source:
                messages = rewrites.developer_as_system(messages)
            messages = self._fit_calls(prepare(instructions(messages)), write_calls, calls_as_text)
            if tools and self.tools_field and not tools_as_text:
                messages = rewrites.tools_in_system_field(messages, tools, self.tools_field)
            elif tools and write_calls and (tools_as_text or not self.shows_tools):
                messages = rewrites.tools_as_text(messages, tools, write_calls)
            return order(messages)

        for calls_as_text in (False, True) if write_calls else (False,):
            for instructions, order in itertools.product(_INSTRUCTION_REWRITES, _ORDER_REWRITES):
                yield functools.partial(rewrite, calls_as_text, instructions, order)

    def _fit_calls(self, messages: Messages, write: CallWriter | None, as_text: bool) -> Messages:
        if not any(each.calls or each.role == "tool" for each in messages):
            return messages
        if as_text or not self.shows_calls or "tool_call_id" not in self.source:
            messages = rewrites.results_in_call_order(messages)
        if write and (as_text or not self.shows_calls):
            messages = rewrites.calls_as_text(messages, write)
        else:
            if not self._takes_any_id:
                messages = rewrites.with_short_ids(messages)
            if not self._shows_several_calls:
                messages = rewrites.one_call_a_turn(messages)
            if not self._shows_text_beside_calls:
                messages = rewrites.text_before_calls(messages)
        if as_text or not self._shows_results:
            messages = rewrites.results_as_user(messages)
        return messages

    def _render(
        self,
        messages: Messages,
        tools: Tools,
        variables: Mapping[str, Any],
        shape: _MessageShape | None = None,
    ) -> str:
        fields = [(shape or self._shape).fields(message) for message in messages]
        variables = {**variables, "tools": list(tools)} if tools else dict(variables)
        try:
            return self._tokenizer.render(fields, variables)
        except InputError:
            # A template that was written for tool use alone loops over `tools`, even if it is None.
            if tools or "tools" not in self.source:
                raise
            with suppress(InputError):
                variables["tools"] = []
                return self._tokenizer.render(fields, variables)
            raise

    def _sample(
        self,
        messages: Messages,
        tools: Tools = (),
        *,
        variables: Mapping[str, Any] | None = None,
        shape: _MessageShape | None = None,
    ) -> str:
        """The rendered text, or "" if the template refuses."""
        try:
            return self._render(messages, tools, variables or {}, shape)
        except InputError:
            return ""

    def _holds(self, messages: Messages, tools: Tools = (), **how: Any) -> bool:
        shown = _PROBE.findall(self._sample(messages, tools, **how))
        return set(shown) >= set(_PROBE.findall(repr(messages)))


def _distance(level: str, wanted: int) -> float:
    return abs(_EFFORTS.index(level) - wanted - 0.25)


def _is_plain(messages: Messages) -> bool:
    """Whether it is user and assistant in turn, from a user to a user, after one system message."""
    turns = messages[messages[0].role == "system" :]
    return len(turns) % 2 == 1 and all(
        message.role == role and message.content and not message.calls
        for message, role in zip(turns, itertools.cycle(("user", "assistant")))
    )


def _as_probes(messages: Messages) -> tuple[Messages, dict[str, str]]:
    """A copy in which each text is a probe, and what each probe stands for.

    Reasoning is not checked, because templates leave out that of earlier turns on purpose.
    """
    owners: dict[str, str] = {}

    def probe(owner: str) -> str:
        owners[text := f"probe{len(owners) + 1}text"] = owner
        return text

    copies = []
    for number, message in enumerate(messages, start=1):
        where = f"message {number}, whose role is {message.role[:40]!r}"
        calls = tuple(
            replace(call, name=probe(f"a call in {where}"), arguments={"key": probe(where)})
            for call in message.calls
        )
        content = probe(where) if message.content.strip() else message.content
        reasoning = "reasoning" if message.reasoning else ""
        copies.append(replace(message, content=content, reasoning=reasoning, calls=calls))
    return copies, owners
