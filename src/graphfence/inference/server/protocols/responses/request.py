"""The body of a request to `/v1/responses`, and its translation into a `ChatRequest`."""

import base64
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from graphfence.inference.server.errors import refusal
from graphfence.inference.server.protocols.bodies import (
    MAX_MESSAGES,
    MAX_TOOLS,
    JsonObject,
    Many,
    ToolName,
    by_type,
    text_as_list,
)
from graphfence.inference.server.protocols.conversation import custom_tool, whole_turns
from graphfence.inference.server.protocols.openai import NamedSchema, OpenAiBody
from graphfence.inference.text.chat import (
    ChatRequest,
    Message,
    ResponseSchema,
    Tool,
    ToolCall,
    ToolChoice,
)

_ENCODED_REASONING = "base64:"
_MAX_TOOL_NAME = 128
_NO_HOSTED_TOOLS = "this server runs no hosted tools"
_NO_LOGPROBS = "ask /v1/chat/completions for log-probabilities"
_STATELESS = "this server stores nothing, so send the whole conversation as input"


def encode_reasoning(text: str) -> str:
    """The value of `encrypted_content`, for the clients that send only that field back.

    It is encoded and not encrypted, since the same item shows the reasoning as text.
    """
    return _ENCODED_REASONING + base64.b64encode(text.encode()).decode()


def _decode_reasoning(value: str) -> str:
    # Another provider's encrypted reasoning means nothing to this model.
    if not value.startswith(_ENCODED_REASONING):
        return ""
    return base64.b64decode(value.removeprefix(_ENCODED_REASONING), validate=True).decode()


def qualified_name(namespace: str, name: str) -> str:
    """The name by which the model knows a tool. Chat templates have no namespaces."""
    return f"{namespace}__{name}" if namespace else name


class FunctionTool(JsonObject):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, strict=self.strict)


class CustomFormat(JsonObject):
    definition: str | None = None


class CustomTool(JsonObject):
    name: ToolName
    description: str = ""
    format: CustomFormat = CustomFormat()

    def tool(self) -> Tool:
        return custom_tool(self.name, self.description, grammar=self.format.definition)


_CALLABLE: dict[str, type[JsonObject]] = {"function": FunctionTool, "custom": CustomTool}


class Namespace(JsonObject):
    """A group of tools. Codex sends one for each MCP server."""

    name: ToolName
    description: str = ""
    tools: Many[Annotated[FunctionTool | CustomTool, by_type(_CALLABLE, why=_NO_HOSTED_TOOLS)]]

    @model_validator(mode="after")
    def _names_are_short(self) -> "Namespace":
        if any(len(qualified_name(self.name, each.name)) > _MAX_TOOL_NAME for each in self.tools):
            raise ValueError(f"its name and a tool's make more than {_MAX_TOOL_NAME} characters")
        return self

    def members(self) -> Iterator[Tool]:
        """The namespace's own description is shown once, with its first tool."""
        for index, each in enumerate(self.tools):
            tool = each.tool()
            if index == 0 and self.description:
                described = f"{self.description}\n{tool.description or ''}".strip()
                tool = replace(tool, description=described)
            yield tool


_read_tool = by_type({**_CALLABLE, "namespace": Namespace}, why=_NO_HOSTED_TOOLS)
Tools = Annotated[
    Many[Annotated[FunctionTool | CustomTool | Namespace, _read_tool]], Field(max_length=MAX_TOOLS)
]


class NamedTool(JsonObject):
    type: Literal["function", "custom"]
    name: ToolName
    namespace: str = ""


class AllowedTools(JsonObject):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[Many[NamedTool], Field(max_length=MAX_TOOLS)]


class ToolMode(JsonObject):
    type: Literal["none", "auto", "required"]


def _as_choice(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


_CHOICES: dict[str, type[JsonObject]] = {
    **dict.fromkeys(("none", "auto", "required"), ToolMode),
    **dict.fromkeys(("function", "custom"), NamedTool),
    "allowed_tools": AllowedTools,
}


class TextPart(JsonObject):
    text: str


class RefusalPart(JsonObject):
    text: str = Field(alias="refusal")


_PARTS: dict[str, type[JsonObject]] = {
    "input_text": TextPart,
    "output_text": TextPart,
    "text": TextPart,
    "refusal": RefusalPart,
}
Parts = Annotated[
    Many[Annotated[TextPart | RefusalPart, by_type(_PARTS, why="this server reads only text")]],
    text_as_list("input_text"),
]


class MessageItem(JsonObject):
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts

    def message(self) -> Message:
        return Message(self.role, "\n".join(part.text for part in self.content))


class ReasoningItem(JsonObject):
    content: Many[TextPart] = []  # noqa: RUF012
    summary: Many[TextPart] = []  # noqa: RUF012
    decoded: Annotated[str, AfterValidator(_decode_reasoning)] = Field(
        "", alias="encrypted_content"
    )

    def message(self) -> Message:
        content = "\n".join(part.text for part in self.content)
        summary = "\n".join(part.text for part in self.summary)
        return Message("assistant", reasoning=content or self.decoded or summary)


class FunctionCallItem(JsonObject):
    call_id: str = ""
    name: str
    namespace: str = ""
    arguments: str | dict[str, Any] = ""

    def message(self) -> Message:
        name = qualified_name(self.namespace, self.name)
        return Message("assistant", calls=(ToolCall.from_json(name, self.arguments, self.call_id),))


class CustomCallItem(JsonObject):
    call_id: str = ""
    name: str
    namespace: str = ""
    input: str = ""

    def message(self) -> Message:
        call = ToolCall.from_free_text(
            qualified_name(self.namespace, self.name), self.input, self.call_id
        )
        return Message("assistant", calls=(call,))


class CallOutputItem(JsonObject):
    call_id: str = ""
    output: Parts

    def message(self) -> Message:
        return Message("tool", "\n".join(part.text for part in self.output), call_id=self.call_id)


class AdditionalToolsItem(JsonObject):
    tools: Tools


InputItem = Annotated[
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | CallOutputItem
    | AdditionalToolsItem,
    by_type(
        {
            "message": MessageItem,
            "reasoning": ReasoningItem,
            "function_call": FunctionCallItem,
            "function_call_output": CallOutputItem,
            "custom_tool_call": CustomCallItem,
            "custom_tool_call_output": CallOutputItem,
            "additional_tools": AdditionalToolsItem,
        },
        default="message",
        why="this server stores no items and runs no hosted tools",
    ),
]


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class Reasoning(JsonObject):
    effort: str | None = None


class PlainFormat(JsonObject):
    type: Literal["text", "json_object"]


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]


_FORMATS: dict[str, type[JsonObject]] = {
    "text": PlainFormat,
    "json_object": PlainFormat,
    "json_schema": SchemaFormat,
}


class TextOptions(JsonObject):
    format: Annotated[PlainFormat | SchemaFormat, by_type(_FORMATS)] = PlainFormat(type="text")

    def response_schema(self) -> ResponseSchema | None:
        if isinstance(self.format, SchemaFormat):
            return self.format.response_schema()
        return ResponseSchema({"type": "object"}) if self.format.type == "json_object" else None


def _without_logprobs(name: str) -> str:
    if name == "message.output_text.logprobs":
        raise refusal("include", f"{name} is not supported: {_NO_LOGPROBS}", "unsupported_value")
    return name


class ResponsesBody(OpenAiBody):
    hints: ClassVar = {
        *OpenAiBody.hints,
        "client_metadata",
        "storage_routing",
        "stream_options",
        # This limits the calls of hosted tools only.
        "max_tool_calls",
        # These let the server shorten a long conversation. This one refuses it instead.
        "context_management",
        "truncation",
    }
    neutral_values: ClassVar = {"background": False, "top_logprobs": 0}
    remedies: ClassVar = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), _STATELESS),
        "background": "this server stores nothing, so wait for the answer or stream it",
        "top_logprobs": _NO_LOGPROBS,
    }

    input: Annotated[
        Many[InputItem], Field(max_length=MAX_MESSAGES), BeforeValidator(_as_items)
    ] = []  # noqa: RUF012
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Tools = []  # noqa: RUF012
    tool_choice: Annotated[
        ToolMode | NamedTool | AllowedTools, by_type(_CHOICES), BeforeValidator(_as_choice)
    ] = ToolMode(type="auto")
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    include: Many[Annotated[str, AfterValidator(_without_logprobs)]] = []  # noqa: RUF012
    metadata: dict[str, Any] = {}  # noqa: RUF012
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012

    @cached_property
    def namespaced_tools(self) -> list[tuple[str, Tool]]:
        """Each tool under its own name, with the name of its namespace or ""."""
        added = [item.tools for item in self.input if isinstance(item, AdditionalToolsItem)]
        found: list[tuple[str, Tool]] = []
        for each in (tool for tools in (self.tools, *added) for tool in tools):
            if isinstance(each, Namespace):
                found += [(each.name, member) for member in each.members()]
            else:
                found.append(("", each.tool()))
        if len(found) > MAX_TOOLS:
            raise refusal("tools", f"there are {len(found)} in all, but the limit is {MAX_TOOLS}")
        return found

    def chat_request(self) -> ChatRequest:
        system = [Message("system", self.instructions)] if self.instructions else []
        items = [item.message() for item in self.input if not isinstance(item, AdditionalToolsItem)]
        return ChatRequest(
            messages=(*system, *whole_turns(items)),
            tools=tuple(
                replace(tool, name=qualified_name(namespace, tool.name))
                for namespace, tool in self.namespaced_tools
            ),
            tool_choice=self._tool_choice(),
            response_schema=self.text.response_schema(),
            reasoning_effort=self.reasoning.effort,
            variables=self.chat_template_kwargs,
        )

    def _tool_choice(self) -> ToolChoice:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, NamedTool):
            return ToolChoice.named(qualified_name(choice.namespace, choice.name))
        if isinstance(choice, AllowedTools):
            names = tuple(qualified_name(tool.namespace, tool.name) for tool in choice.tools)
            return ToolChoice(choice.mode, allowed=names, parallel=parallel)
        return ToolChoice(choice.type, parallel=parallel)
