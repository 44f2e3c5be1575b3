"""What OpenAI's chat completions and completions share: most fields, the chunks and the usage."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from graphfence.inference.engine.settings import MAX_STOP_CHARACTERS, MAX_STOP_STRINGS
from graphfence.inference.scheduling.request import MAX_LOGPROBS
from graphfence.inference.server.choices import Choice
from graphfence.inference.server.errors import ApiError, refusal
from graphfence.inference.server.protocols.base import (
    JsonObject,
    Many,
    Translation,
    server_sent_event,
    to_json,
)
from graphfence.inference.server.served import ServedModel
from graphfence.inference.text.chat import ResponseSchema
from graphfence.inference.text.events import OutputEvent

MAX_N = 128

# These are for OpenAI's bookkeeping, or are hints that cannot make an answer wrong.
_IGNORED = {
    "metadata",
    "prediction",
    "prompt_cache_options",
    "prompt_cache_retention",
    "service_tier",
    "store",
    "verbosity",
}
# These are not supported, but are taken at the value that does nothing.
_NEUTRAL = {"best_of": 1, "echo": False, "functions": [], "modalities": ["text"], "suffix": ""}
# The fields that are settings of `LLM` under the same name.
_SETTINGS = (
    "frequency_penalty",
    "ignore_eos",
    "logit_bias",
    "min_p",
    "presence_penalty",
    "repetition_penalty",
    "stop",
    "temperature",
    "top_k",
    "top_p",
)
_DONE = server_sent_event("[DONE]")

Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class NamedSchema(JsonObject):
    value: dict[str, Any] = Field(alias="schema")
    name: str = "response"
    description: str | None = None
    strict: bool = False


class ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self


class StreamOptions(JsonObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False


def _as_stops(stop: Any) -> Any:
    stops = [stop] if isinstance(stop, str) else stop
    return [each for each in stops if each != ""] if isinstance(stops, list) else stops


class SharedBody(JsonObject):
    """A field that is not here is refused, since it might change the answer."""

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

    def settings(self, logprobs: int | None) -> dict[str, Any]:
        """The request's settings, as `LLM` names them."""
        seed = None if self.seed is None else self.seed % 2**63
        given = {name: getattr(self, name) for name in _SETTINGS}
        return {**given, "seed": seed, "logprobs": logprobs}

    def response_schema(self) -> ResponseSchema | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        if (named := wanted.json_schema) is None:
            return ResponseSchema({"type": "object"})
        return ResponseSchema(
            named.value, strict=named.strict, name=named.name, description=named.description
        )


class OpenAiTranslation(Translation):
    """An answer is an object with `choices`, and a stream is a run of such objects."""

    field_names: ClassVar = {
        "response_schema": "response_format",
        "variables": "chat_template_kwargs",
    }

    def __init__(self, model: ServedModel, body: SharedBody, id_prefix: str, kind: str) -> None:
        self.model_name, self.streams = body.model, body.stream
        self._model, self._n, self._stream_options = model, body.n, body.stream_options
        self._head = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "model": model.name,
            "created": int(time.time()),
        }
        # Every chunk starts with this, so it is encoded once.
        self._chunk_start = to_json(self._head).removesuffix("}")
        self._choices: Sequence[Choice] = ()

    @abstractmethod
    def _choice(self, index: int, events: list[OutputEvent]) -> dict[str, Any] | None:
        """An item of `choices`, or None if a chunk would have nothing to say."""

    def whole(self, answers: Sequence[list[OutputEvent]]) -> dict[str, Any]:
        choices = [self._choice(index, events) for index, events in enumerate(answers)]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def stream(self, index: int, events: list[OutputEvent]) -> str:
        if (choice := self._choice(index, events)) is None:
            return ""
        return self._chunk(to_json(choice), self._stream_options.continuous_usage_stats)

    def stream_end(self) -> str:
        return self._chunk("", True) + _DONE if self._stream_options.include_usage else _DONE

    def stream_error(self, error: ApiError) -> str:
        return server_sent_event(to_json(error.body())) + _DONE

    def _chunk(self, choice: str, has_usage: bool) -> str:
        usage = to_json(self._usage()) if has_usage else "null"
        return server_sent_event(f'{self._chunk_start},"choices":[{choice}],"usage":{usage}}}')

    def _usage(self) -> dict[str, Any]:
        usages = [choice.usage for choice in self._choices]
        # The n choices of a prompt share it, so it counts once.
        prompts = usages[:: self._n]
        prompt_tokens = sum(each.prompt_tokens for each in prompts)
        output_tokens = sum(each.output_tokens for each in usages)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(each.reasoning_tokens for each in usages)
            },
        }
