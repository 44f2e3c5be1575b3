"""The body of a request to `/v1/messages`, and its translation into a `ChatRequest`."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from graphfence.inference.server.errors import refusal
from graphfence.inference.server.protocols.bodies import (
    MAX_MESSAGES,
    MAX_TOOLS,
    GenerationBody,
    JsonObject,
    Many,
    Stops,
    ToolName,
    by_type,
    text_as_list,
)
from graphfence.inference.server.protocols.conversation import whole_turns
from graphfence.inference.text.chat import (
    ChatRequest,
    Message,
    ResponseSchema,
    Tool,
    ToolCall,
    ToolChoice,
)

# Claude Code starts `system` with a line that is meant for Anthropic's servers. It changes with
# every request, so in the prompt it would make every request miss the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n?")
_ONLY_TEXT = "this server reads only text"


class TextBlock(JsonObject):
    text: str


class PlainTextSource(JsonObject):
    data: str


class DocumentBlock(JsonObject):
    source: Annotated[PlainTextSource, by_type({"text": PlainTextSource}, why=_ONLY_TEXT)]
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.title, self.context, self.source.data)))


_TEXT_BLOCKS: dict[str, type[JsonObject]] = {"text": TextBlock, "document": DocumentBlock}
Texts = Annotated[
    Many[Annotated[TextBlock | DocumentBlock, by_type(_TEXT_BLOCKS, why=_ONLY_TEXT)]],
    text_as_list("text"),
]


class ThinkingBlock(JsonObject):
    thinking: str


class RedactedThinkingBlock(JsonObject):
    """Another provider's encrypted reasoning, which means nothing to this model."""


class ToolUseBlock(JsonObject):
    id: str = ""
    name: str
    input: dict[str, Any] = {}  # noqa: RUF012


class ToolResultBlock(JsonObject):
    tool_use_id: str
    content: Texts = []  # noqa: RUF012
    is_error: bool = False

    def message(self) -> Message:
        text = "\n".join(block.text for block in self.content)
        # Chat templates have no flag for a call that failed.
        return Message(
            "tool", f"Error: {text}" if self.is_error else text, call_id=self.tool_use_id
        )


_ASSISTANT_BLOCKS = ThinkingBlock | RedactedThinkingBlock | ToolUseBlock
Block = Annotated[
    TextBlock | DocumentBlock | ToolResultBlock | _ASSISTANT_BLOCKS,
    by_type(
        {
            **_TEXT_BLOCKS,
            "thinking": ThinkingBlock,
            "redacted_thinking": RedactedThinkingBlock,
            "tool_use": ToolUseBlock,
            "tool_result": ToolResultBlock,
        },
        why=f"{_ONLY_TEXT} and runs no hosted tools",
    ),
]


class Turn(JsonObject):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[Block], text_as_list("text")]

    @model_validator(mode="after")
    def _blocks_fit_the_role(self) -> "Turn":
        for block in self.content:
            if isinstance(block, ToolResultBlock) and self.role != "user":
                raise ValueError("only a user's message can have a tool_result block")
            if isinstance(block, _ASSISTANT_BLOCKS) and self.role != "assistant":
                raise ValueError(
                    "only an assistant's message can have thinking and tool_use blocks"
                )
        return self

    def messages(self) -> Iterator[Message]:
        """Tool results come first, since a template wants them right after their calls."""
        blocks = self.content
        results = [block.message() for block in blocks if isinstance(block, ToolResultBlock)]
        texts = [block.text for block in blocks if isinstance(block, TextBlock | DocumentBlock)]
        thoughts = [block.thinking for block in blocks if isinstance(block, ThinkingBlock)]
        calls = tuple(
            ToolCall(block.name, block.input, block.id)
            for block in blocks
            if isinstance(block, ToolUseBlock)
        )
        yield from results
        if any(texts) or not results:
            yield Message(self.role, "\n".join(texts), reasoning="\n".join(thoughts), calls=calls)


class ClientTool(JsonObject):
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Many[dict[str, Any]] = []  # noqa: RUF012
    strict: bool = False

    def tool(self) -> Tool:
        description = self.description
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description = f"{description or ''}\nExamples of its input: {examples}".strip()
        return Tool(self.name, description, self.input_schema, strict=self.strict)


_read_tool = by_type(
    {"custom": ClientTool}, default="custom", why="this server has no hosted or built-in tools"
)


class ToolChoiceBody(JsonObject):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _names_its_tool(self) -> "ToolChoiceBody":
        if self.type == "tool" and self.name is None:
            raise ValueError("name is missing")
        return self

    def choice(self) -> ToolChoice:
        parallel = not self.disable_parallel_tool_use
        if self.type == "tool":
            assert self.name is not None
            return ToolChoice.named(self.name)
        return ToolChoice("required" if self.type == "any" else self.type, parallel=parallel)


class Thinking(JsonObject):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(JsonObject):
    type: Literal["json_schema"]
    value: dict[str, Any] = Field(alias="schema")


class OutputConfig(JsonObject):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class Metadata(JsonObject):
    user_id: str | int = ""


class CountTokensBody(GenerationBody):
    """All fields of `/v1/messages`, so that a client can count the request that it will send."""

    hints: ClassVar = {
        "cache_control",
        "diagnostics",
        "inference_geo",
        "service_tier",
        "speed",
        # This lets the server shorten a long conversation. This one refuses it instead.
        "context_management",
    }
    neutral_values: ClassVar = {"mcp_servers": []}
    remedies: ClassVar = {"output_format": "send it as output_config.format"}

    messages: Annotated[Many[Turn], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: Texts = []  # noqa: RUF012
    max_tokens: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    stop_sequences: Stops = None
    tools: Annotated[Many[Annotated[ClientTool, _read_tool]], Field(max_length=MAX_TOOLS)] = []  # noqa: RUF012
    tool_choice: ToolChoiceBody = ToolChoiceBody(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    metadata: Metadata = Metadata()
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    thread: None = None

    @field_validator("thread", mode="before")
    @classmethod
    def _refuse_thread(cls, thread: Any) -> Any:
        # Anthropic's tool runner asks for a thread by default. On this code it goes on without one.
        reason = "is not supported: this server stores nothing, so send the whole conversation"
        raise refusal("thread", reason, "thread_unsupported_request")

    @field_validator("stop", mode="before")
    @classmethod
    def _refuse_stop(cls, stop: Any) -> Any:
        raise refusal("stop", "is not supported: send stop_sequences", "unsupported_parameter")

    @property
    def cache_scope(self) -> str:
        return str(self.metadata.user_id if self.cache_salt == "" else self.cache_salt)

    def chat_request(self, *, model_reasons: bool) -> ChatRequest:
        thinking = None if self.thinking is None else self.thinking.type != "disabled"
        # In this protocol the effort is a hint for any model, and does not turn thinking on.
        takes_effort = model_reasons and thinking is not False
        format = self.output_config.format
        messages = self._conversation()
        return ChatRequest(
            messages=messages,
            tools=tuple(each.tool() for each in self.tools),
            tool_choice=self.tool_choice.choice(),
            response_schema=None if format is None else ResponseSchema(format.value),
            reasoning_effort=self.output_config.effort if takes_effort else None,
            thinking=thinking,
            continues=messages[-1].role == "assistant" and not messages[-1].calls,
            variables=self.chat_template_kwargs,
        )

    def _conversation(self) -> tuple[Message, ...]:
        messages = whole_turns(each for turn in self.messages for each in turn.messages())
        if len(messages) > 1 and messages[-1] == Message("assistant"):
            # An empty prefill is the same as none.
            messages = messages[:-1]
        texts = (_BILLING_HEADER.sub("", block.text) for block in self.system)
        system = "\n".join(filter(None, texts))
        return (Message("system", system), *messages) if system else messages


class MessagesBody(CountTokensBody):
    max_tokens: Annotated[int, Field(ge=1, lt=2**63)]
