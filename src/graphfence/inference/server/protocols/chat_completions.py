"""OpenAI's `/v1/chat/completions`."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from graphfence.inference.server.choices import Choice, GenerationOptions, chat_choices
from graphfence.inference.server.errors import refusal
from graphfence.inference.server.protocols.base import new_call_id
from graphfence.inference.server.protocols.bodies import (
    MAX_MESSAGES,
    MAX_TOOLS,
    JsonObject,
    Many,
    ToolName,
    read_body,
    text_as_list,
)
from graphfence.inference.server.protocols.conversation import custom_tool
from graphfence.inference.server.protocols.logprobs import chat_logprobs
from graphfence.inference.server.protocols.openai import (
    Alternatives,
    ChoicesBody,
    ChoicesTranslation,
)
from graphfence.inference.server.served import ServedModel
from graphfence.inference.text.chat import ChatRequest, Message, Tool, ToolCall, ToolChoice
from graphfence.inference.text.events import (
    ArgumentsDelta,
    CallStart,
    ContentDelta,
    Finish,
    Logprobs,
    OutputEvent,
    ReasoningDelta,
)


class TextPart(JsonObject):
    type: Literal["text"]
    text: str


class Grammar(JsonObject):
    definition: str | None = None


class CustomFormat(JsonObject):
    grammar: Grammar = Grammar()


class Function(JsonObject):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False
    # Only a custom tool has this.
    format: CustomFormat = CustomFormat()


class ToolBody(JsonObject):
    """A tool, or a tool choice that names one. Its fields are under the name of its `type`."""

    type: Literal["function", "custom"]
    function: Function | None = None
    custom: Function | None = None

    @model_validator(mode="after")
    def _has_its_fields(self) -> "ToolBody":
        if getattr(self, self.type) is None:
            raise ValueError(f"{self.type} is missing")
        return self

    @property
    def fields(self) -> Function:
        return getattr(self, self.type)


class AllowedTools(JsonObject):
    mode: Literal["auto", "required"]
    tools: Annotated[Many[ToolBody], Field(max_length=MAX_TOOLS)]


class ToolChoiceBody(ToolBody):
    type: Literal["function", "custom", "allowed_tools"]  # type: ignore[assignment]
    allowed_tools: AllowedTools | None = None


class CalledFunction(JsonObject):
    name: str
    arguments: str | dict[str, Any] = ""


class CalledCustomTool(JsonObject):
    name: str
    input: str = ""


class CallBody(JsonObject):
    id: str = ""
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None

    @model_validator(mode="after")
    def _names_a_tool(self) -> "CallBody":
        if self.function is None and self.custom is None:
            raise ValueError("function is missing")
        return self

    def call(self) -> ToolCall:
        if self.custom is not None:
            return ToolCall.from_free_text(self.custom.name, self.custom.input, self.id)
        assert self.function is not None
        return ToolCall.from_json(self.function.name, self.function.arguments, self.id)


class MessageBody(JsonObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Many[TextPart] | None, text_as_list("text")] = None
    name: str | None = None
    reasoning: str = ""
    reasoning_content: str = ""
    refusal: str = ""
    tool_calls: Many[CallBody] = []  # noqa: RUF012
    tool_call_id: str = ""
    audio: None = None
    function_call: None = None

    @model_validator(mode="after")
    def _has_content(self) -> "MessageBody":
        if self.content is None and self.role != "assistant":
            raise ValueError("content is missing")
        return self

    def message(self) -> Message:
        return Message(
            role=self.role,
            content="\n".join(part.text for part in self.content or ()) or self.refusal,
            reasoning=self.reasoning or self.reasoning_content,
            calls=tuple(each.call() for each in self.tool_calls),
            call_id=self.tool_call_id,
            extra={} if self.name is None else {"name": self.name},
        )


def _as_tool(fields: dict[str, Any]) -> Any:
    body = ToolBody.model_validate(fields)
    tool = body.fields
    if body.type == "function":
        return Tool(tool.name, tool.description, tool.parameters, tool.strict, verbatim=fields)
    return custom_tool(tool.name, tool.description, grammar=tool.format.grammar.definition)


def _as_choice(choice: Any) -> Any:
    if isinstance(choice, dict):
        return ToolChoiceBody.model_validate(choice)
    if choice not in ("none", "auto", "required"):
        raise ValueError("must be none, auto, required or an object")
    return choice


class ChatBody(ChoicesBody):
    messages: Annotated[Many[MessageBody], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    # Each is validated into a `Tool`, which keeps the JSON as it was sent for the template.
    tools: Annotated[
        Many[Annotated[Any, AfterValidator(_as_tool)]], Field(max_length=MAX_TOOLS)
    ] = []  # noqa: RUF012
    tool_choice: Annotated[Any, AfterValidator(_as_choice)] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012

    def chat_request(self) -> ChatRequest:
        return ChatRequest(
            messages=tuple(each.message() for each in self.messages),
            tools=tuple(self.tools),
            tool_choice=self._tool_choice(),
            response_schema=self.response_schema(),
            reasoning_effort=self.reasoning_effort,
            variables=self.chat_template_kwargs,
        )

    def _tool_choice(self) -> ToolChoice:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if not isinstance(choice, ToolChoiceBody):
            return ToolChoice(choice, parallel=parallel)
        if (allowed := choice.allowed_tools) is None or choice.type != "allowed_tools":
            return ToolChoice.named(choice.fields.name)
        names = tuple(tool.fields.name for tool in allowed.tools)
        return ToolChoice(allowed.mode, allowed=names, parallel=parallel)


class ChatCompletions(ChoicesTranslation):
    path = "/v1/chat/completions"

    def __init__(self, model: ServedModel, data: bytes) -> None:
        self._body = body = read_body(ChatBody, data)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(model, body, id_prefix="chatcmpl-", kind=kind)
        self.sequences = body.n
        self._free_text_tools = {tool.name for tool in body.tools if tool.free_text}
        self._begun: set[int] = set()
        self._has_sent_prompt = False
        # For each choice: how many calls it has begun, and whether the last takes free text.
        self._calls: Counter[int] = Counter()
        self._in_custom_call: dict[int, bool] = {}

    def start(self, context: int) -> Sequence[Choice]:
        body = self._body
        if body.top_logprobs and not body.logprobs:
            raise refusal("top_logprobs", "needs logprobs to be true")
        field = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
        options = GenerationOptions(
            settings=body.settings(logprobs=body.top_logprobs if body.logprobs else None),
            max_tokens=getattr(body, field),
            max_tokens_field=field,
            n=body.n,
            cache_scope=body.cache_scope,
            prompt_logprobs=body.prompt_logprobs,
            keeps_special_tokens=not body.skip_special_tokens,
        )
        self._choices = chat_choices(self._model, body.chat_request(), options, context)
        return self._choices

    def _choice(self, index: int, events: list[OutputEvent]) -> dict[str, Any] | None:
        delta: dict[str, Any] = {} if index in self._begun else {"role": "assistant", "content": ""}
        self._begun.add(index)
        logprobs = reason = None
        for event in events:
            match event:
                case ContentDelta():
                    delta["content"] = delta.get("content", "") + event.text
                case ReasoningDelta():
                    text = delta.get("reasoning", "") + event.text
                    delta["reasoning"] = delta["reasoning_content"] = text
                case CallStart():
                    delta.setdefault("tool_calls", []).append(self._new_call(index, event.name))
                case ArgumentsDelta():
                    self._add_arguments(index, delta.setdefault("tool_calls", []), event.text)
                case Logprobs():
                    logprobs = chat_logprobs(
                        self._model, event.tokens, self._body.return_tokens_as_token_ids
                    )
                case Finish():
                    reason = event.reason
        ids = self._token_fields(index)
        if not (delta or logprobs or reason or ids.get("token_ids")):
            return None
        rest = {"logprobs": logprobs, "finish_reason": reason, **ids}
        if self.streams:
            return {"index": index, "delta": delta, **rest}
        for call in delta.get("tool_calls", ()):
            del call["index"]
            delta["content"] = delta["content"] or None
        return {"index": index, "message": delta, **rest}

    def _shared_fields(self, index: int) -> dict[str, Any]:
        """All choices have one prompt, so a stream tells of it once."""
        has_sent, self._has_sent_prompt = self._has_sent_prompt, True
        return {} if has_sent else self._prompt_fields(index)

    def _new_call(self, index: int, name: str) -> dict[str, Any]:
        head = {"index": self._calls[index], "id": new_call_id()}
        self._calls[index] += 1
        self._in_custom_call[index] = name in self._free_text_tools
        kind, field = self._call_fields(index)
        return {**head, "type": kind, kind: {"name": name, field: ""}}

    def _add_arguments(self, index: int, calls: list[dict[str, Any]], text: str) -> None:
        kind, field = self._call_fields(index)
        if not calls:
            calls.append({"index": self._calls[index] - 1, kind: {field: ""}})
        calls[-1][kind][field] += text

    def _call_fields(self, index: int) -> tuple[str, str]:
        return ("custom", "input") if self._in_custom_call[index] else ("function", "arguments")
