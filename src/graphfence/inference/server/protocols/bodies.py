"""Reads the JSON body of a request, and declares the fields that every protocol has."""

import reprlib
from codecs import BOM_UTF8
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from graphfence.inference.engine.settings import MAX_STOP_CHARACTERS, MAX_STOP_STRINGS
from graphfence.inference.server.errors import ApiError, refusal

MAX_BODY_BYTES = 8 * 2**20
MAX_MESSAGES = 8192
MAX_TOOLS = 512

Item = TypeVar("Item")
# A list whose validation ends at the first fault, since it may hold millions of them.
Many = Annotated[list[Item], Field(fail_fast=True)]
ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
Penalty = Annotated[float, Field(ge=-2, le=2)]

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 60


class JsonObject(BaseModel):
    """Ignores unknown fields, since clients send parts of answers back with fields of their own."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        return {name: value for name, value in fields.items() if value is not None}


class RequestBody(JsonObject):
    """A whole body. A field that is not declared is refused, since it might change the answer."""

    # Fields that are taken and not used: bookkeeping, and hints that cannot make an answer wrong.
    hints: ClassVar[Collection[str]] = ()
    # Fields that are not supported, but are taken at the value that does nothing.
    neutral_values: ClassVar[Mapping[str, Any]] = {}
    # What to tell a client that sends one of these unsupported fields.
    remedies: ClassVar[Mapping[str, str]] = {}

    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        known = cls.model_fields
        for name, value in fields.items():
            if name in known or name in cls.hints or value in (None, cls.neutral_values.get(name)):
                continue
            reason = f"is not supported: {cls.remedies.get(name, 'leave it out')}"
            raise refusal(name[:100], reason, "unsupported_parameter")
        return {name: value for name, value in fields.items() if name in known}


def _as_stops(stop: Any) -> Any:
    stops = [stop] if isinstance(stop, str) else stop
    return [each for each in stops if each != ""] if isinstance(stops, list) else stops


Stops = Annotated[
    Many[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]] | None,
    Field(max_length=MAX_STOP_STRINGS),
    BeforeValidator(_as_stops),
]
# The fields that are settings of `LLM` under the same name.
_SETTINGS = (
    "frequency_penalty",
    "ignore_eos",
    "logit_bias",
    "logprobs_mode",
    "min_p",
    "presence_penalty",
    "repetition_penalty",
    "stop",
    "stop_token_ids",
    "temperature",
    "top_k",
    "top_p",
)


class GenerationBody(RequestBody):
    """The fields of every request that generates text."""

    stream: bool = False
    cache_salt: str | int = ""
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stops = None
    stop_token_ids: Many[int] | None = None
    min_tokens: Annotated[int, Field(ge=0, le=2**31)] | None = None
    ignore_eos: bool = False
    logprobs_mode: Literal["raw", "processed"] | None = None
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

    def settings(self, **others: Any) -> dict[str, Any]:
        """The request's settings, as `LLM` names them."""
        seed = None if self.seed is None else self.seed % 2**63
        same = {name: getattr(self, name) for name in _SETTINGS}
        return {**same, "seed": seed, "min_new_tokens": self.min_tokens, **others}


def by_type(
    kinds: Mapping[str, type[JsonObject]], *, default: str | None = None, why: str = ""
) -> PlainValidator:
    """Validates an object as the kind that its field `type` names.

    `why` explains to the client why there are no other kinds.
    """
    *others, last = kinds
    wanted = f"must be {', '.join(others)} or {last}" if others else f"must be {last}"

    def validate(fields: Any) -> JsonObject:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        kind = fields.get("type") or default
        if isinstance(kind, str) and kind in kinds:
            return kinds[kind].model_validate(fields)
        error = ValueError(f"{why}, so it {wanted}" if why else wanted)
        raise ValidationError.from_exception_data(
            "type",
            [{"type": "value_error", "loc": ("type",), "input": kind, "ctx": {"error": error}}],
        )

    return PlainValidator(validate)


def text_as_list(kind: str) -> BeforeValidator:
    """Lets a plain string stand for a list with one part of this type."""
    return BeforeValidator(
        lambda value: [{"type": kind, "text": value}] if isinstance(value, str) else value
    )


Body = TypeVar("Body", bound=BaseModel)


def read_body(kind: type[Body], data: bytes) -> Body:
    return validate_body(kind, parse_json(data))


def parse_json(data: bytes) -> Any:
    try:
        return from_json(data.removeprefix(BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON in UTF-8: {error}") from error


def validate_body(kind: type[Body], fields: Any) -> Body:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        # Among the alternatives of a union, report the one that got furthest.
        fault = max(error.errors(include_url=False), key=lambda each: len(each["loc"]))
        reason = fault["msg"].removeprefix("Value error, ")
        if fault["type"] != "missing" and not isinstance(fault["input"], dict | list):
            reason += f", not {_BRIEF.repr(fault['input'])}"
        if not fault["loc"]:
            raise ApiError(400, f"the body {reason}") from error
        raise refusal(_path(fault["loc"]), reason) from error


def _path(location: tuple[int | str, ...]) -> str:
    """Such as `messages[0].role`. pydantic's location also names the alternative of a union."""
    return "".join(
        f"[{part}]" if isinstance(part, int) else f".{part[:100]}"
        for part in location
        if part != "str" and "[" not in str(part)
    ).removeprefix(".")
