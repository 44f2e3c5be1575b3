"""`ChatRequest`: a conversation and what is asked of its answer, in no protocol's terms."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from graphfence.errors import InputError

# A model sees a free-text tool as a function with this one string parameter.
FREE_TEXT_PARAMETER = "input"


class ChatError(InputError):
    """A request that cannot be served. `part` names the field of `ChatRequest` at fault."""

    def __init__(self, message: str, part: str = "messages") -> None:
        super().__init__(message)
        self.part = part


@contextmanager
def faults_of(part: str) -> Iterator[None]:
    """Turns an `InputError` into a `ChatError` about this field of `ChatRequest`."""
    try:
        yield
    except ChatError:
        raise
    except InputError as error:
        raise ChatError(str(error), part) from error


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the assistant made earlier in the conversation."""

    name: str
    arguments: Mapping[str, Any]
    id: str = ""

    @classmethod
    def from_json(cls, name: str, arguments: Any, id: str = "") -> "ToolCall":
        """Takes the arguments as an object or as JSON text.

        Templates can only show an object. Anything else, such as the text of a call that was cut
        short, becomes the value of the key `arguments`.
        """
        if isinstance(arguments, str):
            try:
                parsed = json.loads(arguments or "{}")
            except (ValueError, RecursionError):
                parsed = None
            arguments = parsed if isinstance(parsed, dict) else arguments
        if not isinstance(arguments, Mapping):
            arguments = {} if arguments is None else {"arguments": arguments}
        return cls(name, arguments, id)

    @classmethod
    def from_free_text(cls, name: str, text: str, id: str = "") -> "ToolCall":
        return cls(name, {FREE_TEXT_PARAMETER: text}, id)


@dataclass(frozen=True, slots=True)
class Message:
    # "system", "developer", "user", "assistant", "tool", or a role that the template knows.
    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    # For the role "tool": the call that this message answers.
    call_id: str = ""
    # Further fields, such as `name`, which the template gets unchanged.
    extra: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str | None = None
    # A JSON schema of an object.
    parameters: Mapping[str, Any] | None = None
    # Whether the arguments must fit `parameters` in full, whatever the tool choice is.
    strict: bool = False
    # Whether the tool takes one free text, in which case it has no `parameters`.
    free_text: bool = False
    # The tool as the caller wrote it for a template. Templates print it, key order included.
    verbatim: Mapping[str, Any] | None = None

    @property
    def schema(self) -> Mapping[str, Any] | None:
        """The schema of the arguments as the model writes them."""
        if not self.free_text:
            return self.parameters
        properties = {FREE_TEXT_PARAMETER: {"type": "string"}}
        return {"type": "object", "properties": properties, "required": [FREE_TEXT_PARAMETER]}

    def definition(self) -> Mapping[str, Any]:
        """The tool in the shape that chat templates take."""
        if self.verbatim is not None:
            return self.verbatim
        fields = {"name": self.name, "description": self.description, "parameters": self.schema}
        function = {name: value for name, value in fields.items() if value is not None}
        return {"type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class ToolChoice:
    # "none" hides the tools from the model, and "required" forces at least one call.
    mode: Literal["none", "auto", "required"] = "auto"
    # The names of the tools that may be called. None allows all of them.
    allowed: tuple[str, ...] | None = None
    # Whether the answer may hold more than one call.
    parallel: bool = True

    @classmethod
    def named(cls, name: str) -> "ToolChoice":
        """Forces exactly one call of this tool."""
        return cls("required", allowed=(name,), parallel=False)


@dataclass(frozen=True, slots=True)
class ResponseSchema:
    """The JSON schema that the answer's content must fit."""

    schema: Mapping[str, Any]
    # A strict schema is enforced in full or refused. Any other is enforced as far as it can be.
    strict: bool = True
    name: str = "response"
    description: str | None = None


@dataclass(frozen=True, slots=True)
class ChatRequest:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    response_schema: ResponseSchema | None = None
    # "none", "minimal", "low", "medium", "high", "xhigh" or "max". It is refused if the model
    # cannot follow it at all.
    reasoning_effort: str | None = None
    # A hint that sets the template's thinking switch, if the template has one.
    thinking: bool | None = None
    # Whether the model goes on with the last message (a prefill) and starts no new one.
    continues: bool = False
    # Further variables of the template. They override `reasoning_effort` and `thinking`.
    variables: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        names, choice = {tool.name for tool in self.tools}, self.tool_choice
        if not self.messages:
            raise ChatError("the conversation is empty: give at least one message")
        if len(names) < len(self.tools):
            raise ChatError("two tools have the same name", "tools")
        for name in choice.allowed or ():
            if name not in names:
                raise ChatError(f"{name} is not among the tools", "tool_choice")
        if choice.mode == "required" and not self.callable_tools:
            raise ChatError("a call is required, but there are no tools", "tool_choice")

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        """The tools that the answer may call."""
        choice = self.tool_choice
        if choice.mode == "none":
            return ()
        allowed = choice.allowed
        return tuple(tool for tool in self.tools if allowed is None or tool.name in allowed)

    @property
    def forces_call(self) -> bool:
        return self.tool_choice.mode == "required"

    @property
    def constrains_calls(self) -> bool:
        """Whether the calls must be written under a grammar."""
        tools = self.callable_tools
        return bool(tools) and (
            self.forces_call
            or self.response_schema is not None
            or len(tools) < len(self.tools)
            or any(tool.strict for tool in tools)
        )
