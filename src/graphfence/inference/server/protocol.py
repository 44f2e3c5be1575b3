"""The bodies of requests. A field that is not here is refused, since it might change the answer."""

from codecs import BOM_UTF8
from reprlib import repr as brief
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from graphfence.inference.engine.settings import MAX_STOP_CHARACTERS, MAX_STOP_STRINGS
from graphfence.inference.scheduling.request import MAX_LOGPROBS
from graphfence.inference.server.errors import ApiError, refusal

MAX_BODY_BYTES = 8 * 2**20
MAX_N = 128
MAX_PROMPTS = 2048
MAX_MESSAGES = 8192
MAX_TOOLS = 512

# For OpenAI's bookkeeping, or hints about speed.
_IGNORED = {"metadata", "prediction", "prompt_cache_retention", "service_tier", "store"}
# Not supported, but at the value that does nothing.
_NEUTRAL = {"best_of": 1, "echo": False, "functions": [], "modalities": ["text"], "suffix": ""}

Item = TypeVar("Item")
# One fault is reported, and a list may hold millions.
Many = Annotated[list[Item], Field(fail_fast=True)]
Name = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class _Object(BaseModel):
    """Clients send parts of answers back with fields of their own, which are passed over."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        return {name: value for name, value in fields.items() if value is not None}


class TextPart(_Object):
    type: Literal["text"]
    text: str


class CalledFunction(_Object):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(_Object):
    id: str = ""
    function: CalledFunction


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Many[TextPart] | None, BeforeValidator(_as_parts)] = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if self.content is None and self.role != "assistant":
            raise ValueError("content is missing")
        return self


class Function(_Object):
    name: Name
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(_Object):
    type: Literal["function"]
    function: Function


def _checked_tool(fields: dict[str, Any]) -> dict[str, Any]:
    # The template prints a tool, so it stays as the client wrote it.
    Tool.model_validate(fields)
    return fields


class Schema(_Object):
    value: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self


class StreamOptions(_Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


def _as_stops(stop: Any) -> Any:
    stops = [stop] if isinstance(stop, str) else stop
    return [each for each in stops if each != ""] if isinstance(stops, list) else stops


def _as_prompts(prompt: Any) -> Any:
    several = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int))
    return prompt if several else [prompt]


class Body(_Object):
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[
        Many[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]] | None,
        Field(max_length=MAX_STOP_STRINGS),
        BeforeValidator(_as_stops),
    ] = None
    ignore_eos: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, le=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.001, le=1000)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: (
        Annotated[dict[str, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)] | None
    ) = None
    cache_salt: str | int = ""
    prompt_cache_key: str | int = ""
    safety_identifier: str | int = ""
    user: str | int = ""

    @property
    def cache_scope(self) -> str:
        """The scope of the prefix cache: the first of these fields that is not empty."""
        fields = (self.cache_salt, self.prompt_cache_key, self.safety_identifier, self.user)
        return next((str(value) for value in fields if value != ""), "")

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        neutral = {**_NEUTRAL, "best_of": fields.get("n") or 1}
        known = cls.model_fields
        for name, value in fields.items():
            if not (name in known or name in _IGNORED or value in (None, neutral.get(name))):
                raise refusal(name[:100], "is not supported: leave it out", "unsupported_parameter")
        return {name: value for name, value in fields.items() if name in known}


class CompletionBody(Body):
    prompt: Annotated[
        Many[str | Many[int]],
        Field(min_length=1, max_length=MAX_PROMPTS),
        BeforeValidator(_as_prompts),
    ]
    max_tokens: Annotated[int, Field(ge=0)] = 16
    echo: bool = False
    logprobs: Alternatives | None = None


class ChatBody(Body):
    messages: Annotated[Many[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[
        Many[Annotated[dict[str, Any], AfterValidator(_checked_tool)]], Field(max_length=MAX_TOOLS)
    ] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}


Kind = TypeVar("Kind", bound=Body)


def read_body(kind: type[Kind], data: bytes) -> Kind:
    try:
        fields = from_json(data.removeprefix(BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON in UTF-8: {error}") from error
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        # Of the alternatives of a union, the one that got furthest.
        fault = max(error.errors(include_url=False), key=lambda each: len(each["loc"]))
        reason = fault["msg"].removeprefix("Value error, ")
        if fault["type"] != "missing" and not isinstance(fault["input"], dict | list):
            reason += f", not {brief(fault['input'])}"
        if not fault["loc"]:
            raise ApiError(400, f"the body {reason}") from error
        raise refusal(_path(fault["loc"]), reason) from error


def _path(location: tuple[int | str, ...]) -> str:
    """Such as `messages[0].role`. pydantic's location also names the alternative of a union."""
    return "".join(
        f"[{part}]" if isinstance(part, int) else f".{part[:100]}"
        for part in location
        if part not in ("str", "Tool") and "[" not in str(part)
    ).removeprefix(".")
