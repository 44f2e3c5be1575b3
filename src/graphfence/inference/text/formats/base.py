"""`ChatFormat`: how a model writes turns, reasoning and tool calls, in both directions."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.scheduling.request import AnswerStart, Request
from graphfence.inference.text.chat import (
    FREE_TEXT_PARAMETER,
    ChatError,
    ChatRequest,
    Message,
    Tool,
    ToolCall,
    faults_of,
)
from graphfence.inference.text.control_tokens import ControlTokens, Shield
from graphfence.inference.text.events import (
    AnswerParser,
    ArgumentsDelta,
    CallEnd,
    CallStart,
    ParsedEvent,
)
from graphfence.inference.text.rewrites import CallWriter, Messages
from graphfence.inference.text.schemas import MAX_SCHEMA_CHARACTERS, Schema
from graphfence.inference.text.template import ChatTemplate
from graphfence.inference.text.tokenizer import Tokenizer, check_prompt_text

_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    tokens: tuple[int, ...]
    answer_start: AnswerStart


class ChatFormat(ABC):
    """One model's way to write a conversation. Any thread may use it.

    A request takes three steps: `encode` makes the prompt, `constrain` adds the grammar and the end
    tokens, and `parser` reads each of its answers.
    """

    # Whether the model may write reasoning before its answer.
    reasons = False
    # What a user should know of the support for this model's tools, if it is incomplete.
    shortcoming: str | None = None
    # The efforts that the model knows, if its template would print any.
    effort_levels: Sequence[str] = ()
    # Writes calls as text, for a template that cannot show them.
    write_calls: CallWriter | None = None

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        markers: Collection[str],
        turn_markers: Collection[str] = (),
    ) -> None:
        """`markers` mark reasoning and calls. Each may be a token or ordinary text."""
        self.tokenizer, self.template = tokenizer, template
        self._control = ControlTokens(
            tokenizer,
            template=template.source,
            plain_turns=template.plain_turns + "".join(turn_markers),
            markup=markers,
        )

    def encode(self, chat: ChatRequest, context: int) -> ChatPrompt:
        """The tokens up to where the answer begins. `context` bounds the length of the text."""
        variables = self.template.reasoning_variables(
            chat.reasoning_effort, chat.thinking, levels=self.effort_levels, reasons=self.reasons
        )
        if "tools" in chat.variables:
            raise ChatError(
                "tools are not a variable of the template: send them as tools", "variables"
            )
        with faults_of("variables"):
            self.tokenizer.check_variables(chat.variables)
        variables |= chat.variables
        if chat.continues and not variables.get("continue_final_message"):
            variables["continue_final_message"] = True
        try:
            with faults_of("messages"):
                return self._encode(chat, variables, context)
        except RecursionError:
            raise ChatError("a call, a tool or a variable is nested too deep") from None

    @abstractmethod
    def constrain(self, request: Request, chat: ChatRequest, *, ignore_eos: bool) -> Request:
        """Adds the format's end tokens, and makes the grammar that of the whole answer.

        The request comes with its prompt, and with the grammar of the content if it has one.
        """

    def parser(
        self, request: Request, chat: ChatRequest | None = None, *, reads_calls: bool = False
    ) -> AnswerParser:
        """A parser for one answer.

        It reads calls if `chat` has tools to call. Without `chat`, `reads_calls` says whether it
        reads calls of any name, or leaves them in the content.
        """
        if chat is None:
            return self._parser(request, None, None if reads_calls else {})
        tools = {tool.name: tool for tool in chat.callable_tools}
        parser = self._parser(request, chat, tools)
        return _CallRules(parser, chat) if tools else parser

    @abstractmethod
    def _parser(
        self, request: Request, chat: ChatRequest | None, tools: Mapping[str, Tool] | None
    ) -> AnswerParser:
        """`tools` are those that may be called. None stands for any."""

    def _answer_start(self, rendered: str, prefill: Message | None) -> AnswerStart:
        return "fresh"

    def _prepared(self, messages: Messages) -> Messages:
        """The format's own rewrite of the conversation, before the template's."""
        return messages

    def _shown_tools(self, chat: ChatRequest) -> Sequence[Tool]:
        # A model that sees tools calls them. The tools that are not allowed are still shown, so
        # that the prompt's prefix stays the same from turn to turn.
        return chat.tools if chat.callable_tools else ()

    def _with_response_schema(self, rendered: str, chat: ChatRequest, shield: Shield) -> str:
        """Shows the model the schema, if the format has a place for it."""
        return rendered

    def _prefill_markers(self) -> Collection[str]:
        """The markers that a prefill may write even if they are special tokens."""
        return ()

    def _encode(self, chat: ChatRequest, variables: Mapping[str, Any], context: int) -> ChatPrompt:
        shield = Shield(self._control, repr(chat))
        markers = self._control.markers
        messages = [_hidden(message, shield, markers) for message in chat.messages]
        prefill = None
        if variables.get("continue_final_message"):
            markers = {*markers, *self._prefill_markers()}
            prefill = messages[-1] = _hidden(chat.messages[-1], shield, markers)
        tools = [shield.hide(tool.definition(), in_tool=True) for tool in self._shown_tools(chat)]
        rendered = self.template.render(
            messages,
            tools,
            shield.hide(variables),
            write_calls=self.write_calls,
            prepare=self._prepared,
        )
        rendered = self._with_response_schema(rendered, chat, shield)
        check_prompt_text(rendered, context)
        tokens = self._control.encode(rendered, shield)
        return ChatPrompt(tuple(tokens), self._answer_start(rendered, prefill))


def enforced_parameters(chat: ChatRequest) -> list[tuple[Tool, Schema]]:
    """Each tool that may be called, with the schema that its arguments are held to."""
    pairs = [
        (tool, _closed(tool.schema) if chat.forces_call or tool.strict else {})
        for tool in chat.callable_tools
    ]
    if len(json.dumps([schema for _, schema in pairs])) > MAX_SCHEMA_CHARACTERS:
        raise InputError(f"the parameters have more than {MAX_SCHEMA_CHARACTERS:,} characters")
    return [(tool, {"type": "object", **schema}) for tool, schema in pairs]


def _closed(schema: Schema | None) -> Schema:
    """JSON Schema allows properties that it does not list, but a function takes none."""
    schema = schema or {"properties": {}}
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = (
        schema.keys() <= _PLAIN_KEYWORDS
        and isinstance(listed, dict)
        and isinstance(required, list)
        and all(str(name) in listed for name in required)
    )
    return {**schema, "additionalProperties": False} if is_plain else schema


def _hidden(message: Message, shield: Shield, markers: Collection[str]) -> Message:
    may_mark = message.role in ("system", "developer", "assistant")
    return Message(
        role=shield.hide(message.role),
        content=shield.hide_except(message.content, markers if may_mark else ()),
        reasoning=shield.hide(message.reasoning),
        calls=tuple(
            ToolCall(shield.hide(call.name), shield.hide(call.arguments), shield.hide(call.id))
            for call in message.calls
        ),
        call_id=shield.hide(message.call_id),
        extra=shield.hide(message.extra),
    )


class _CallRules:
    """Applies what a request says of calls in any format: how many, and which take free text."""

    def __init__(self, parser: AnswerParser, chat: ChatRequest) -> None:
        self._parser, self._parallel = parser, chat.tool_choice.parallel
        self._free_text_tools = {tool.name for tool in chat.tools if tool.free_text}
        self._calls = 0
        # The arguments so far, while the open call is that of a free-text tool.
        self._wrapped: list[str] | None = None

    @property
    def in_content(self) -> bool:
        return self._parser.in_content

    def add(self, token: int) -> list[ParsedEvent]:
        return self._apply(self._parser.add(token))

    def finish(self, cut: bool) -> list[ParsedEvent]:
        return self._apply(self._parser.finish(cut))

    def _apply(self, events: list[ParsedEvent]) -> list[ParsedEvent]:
        kept: list[ParsedEvent] = []
        for event in events:
            if isinstance(event, CallStart):
                self._calls += 1
                self._wrapped = [] if event.name in self._free_text_tools else None
            is_of_call = isinstance(event, CallStart | ArgumentsDelta | CallEnd)
            if is_of_call and self._calls > 1 and not self._parallel:
                continue
            if self._wrapped is not None and isinstance(event, ArgumentsDelta):
                self._wrapped.append(event.text)
                continue
            if self._wrapped is not None and isinstance(event, CallEnd):
                kept.append(ArgumentsDelta(_free_text("".join(self._wrapped))))
            kept.append(event)
        return kept


def _free_text(arguments: str) -> str:
    """The text in `{"input": text}`. A model that wrote anything else meant that as the text."""
    # Only the server has free-text tools, and only the server needs pydantic.
    from pydantic_core import from_json

    try:
        value = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return arguments
    if isinstance(value, dict) and value.keys() == {FREE_TEXT_PARAMETER}:
        value = value[FREE_TEXT_PARAMETER]
    return value if isinstance(value, str) else arguments
