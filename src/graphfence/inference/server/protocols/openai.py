"""What OpenAI's protocols share: fields of the request, and the chunks of both completions."""

import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from graphfence.inference.scheduling.request import MAX_LOGPROBS
from graphfence.inference.server.choices import Choice
from graphfence.inference.server.errors import ApiError, refusal
from graphfence.inference.server.protocols.base import (
    Translation,
    new_id,
    server_sent_event,
    to_json,
)
from graphfence.inference.server.protocols.bodies import GenerationBody, JsonObject
from graphfence.inference.server.protocols.logprobs import prompt_logprobs
from graphfence.inference.server.served import ServedModel
from graphfence.inference.text.chat import ResponseSchema
from graphfence.inference.text.events import OutputEvent

MAX_N = 128
_DONE = server_sent_event("[DONE]")

Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class NamedSchema(JsonObject):
    value: dict[str, Any] = Field(alias="schema")
    name: str = "response"
    description: str | None = None
    strict: bool = False

    def response_schema(self) -> ResponseSchema:
        return ResponseSchema(
            self.value, strict=self.strict, name=self.name, description=self.description
        )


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


class OpenAiBody(GenerationBody):
    """The fields that completions, chat completions and responses all have."""

    hints: ClassVar = {
        "metadata",
        "prediction",
        "prompt_cache_options",
        "prompt_cache_retention",
        "service_tier",
        "store",
        "verbosity",
    }

    prompt_cache_key: str | int = ""
    safety_identifier: str | int = ""
    user: str | int = ""

    @property
    def cache_scope(self) -> str:
        """The scope of the prefix cache: the first of these fields that is not empty."""
        fields = (self.cache_salt, self.prompt_cache_key, self.safety_identifier, self.user)
        return next((str(value) for value in fields if value != ""), "")


class ChoicesBody(OpenAiBody):
    """The fields that completions and chat completions both have."""

    neutral_values: ClassVar = {
        "echo": False,
        "functions": [],
        "modalities": ["text"],
        "suffix": "",
    }

    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    best_of: int | None = None
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    # These four are vLLM's, for trainers that work with tokens.
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: Alternatives | None = None
    skip_special_tokens: bool = True

    @model_validator(mode="after")
    def _returns_every_choice(self) -> "ChoicesBody":
        if self.best_of not in (None, self.n):
            raise refusal("best_of", "is not supported: leave it out", "unsupported_parameter")
        return self

    def response_schema(self) -> ResponseSchema | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        if wanted.json_schema is None:
            return ResponseSchema({"type": "object"})
        return wanted.json_schema.response_schema()


class ChoicesTranslation(Translation):
    """An answer is an object with `choices`, and a stream is a run of such objects."""

    field_names: ClassVar = {
        "response_schema": "response_format",
        "variables": "chat_template_kwargs",
    }

    def __init__(self, model: ServedModel, body: ChoicesBody, id_prefix: str, kind: str) -> None:
        self.model_name, self.streams = body.model, body.stream
        self._model, self._n, self._stream_options = model, body.n, body.stream_options
        self._head = {
            "id": new_id(id_prefix),
            "object": kind,
            "model": model.name,
            "created": int(time.time()),
        }
        # Every chunk starts with this, so it is encoded once.
        self._chunk_start = to_json(self._head).removesuffix("}")
        self._choices: Sequence[Choice] = ()
        self._returns_token_ids = body.return_token_ids
        self._token_ids_sent: Counter[int] = Counter()

    @abstractmethod
    def _choice(self, index: int, events: list[OutputEvent]) -> dict[str, Any] | None:
        """An item of `choices`, or None if a chunk would have nothing to say."""

    def whole(self, answers: Sequence[list[OutputEvent]]) -> dict[str, Any]:
        choices = [self._choice(index, events) for index, events in enumerate(answers)]
        return {**self._head, "choices": choices, "usage": self._usage(), **self._shared_fields(0)}

    def stream(self, index: int, events: list[OutputEvent]) -> str:
        if (choice := self._choice(index, events)) is None:
            return ""
        has_usage = self._stream_options.continuous_usage_stats
        return self._chunk(to_json(choice), has_usage, self._shared_fields(index))

    def stream_end(self) -> str:
        return self._chunk("", True) + _DONE if self._stream_options.include_usage else _DONE

    def stream_error(self, error: ApiError) -> str:
        return server_sent_event(to_json(error.openai_body())) + _DONE

    def _prompt_fields(self, index: int) -> dict[str, Any]:
        """What the request has asked to be told about a choice's prompt."""
        generation, fields = self._choices[index].generation, dict[str, Any]()
        if self._returns_token_ids:
            fields["prompt_token_ids"] = generation.request.prompt
        if generation.request.prompt_alternatives is not None:
            fields["prompt_logprobs"] = prompt_logprobs(self._model, generation)
        return fields

    def _token_fields(self, index: int) -> dict[str, Any]:
        """The ids of a choice's tokens since the last call, if the request has asked for them."""
        if not self._returns_token_ids:
            return {}
        choice, sent = self._choices[index], self._token_ids_sent[index]
        self._token_ids_sent[index] = choice.tokens_taken
        return {"token_ids": choice.generation.token_ids[sent : choice.tokens_taken]}

    def _shared_fields(self, index: int) -> dict[str, Any]:
        """Fields beside `choices`, in a whole answer or in a chunk of this choice."""
        return {}

    def _chunk(self, choice: str, has_usage: bool, shared: dict[str, Any] | None = None) -> str:
        start = f"{self._chunk_start},{to_json(shared)[1:-1]}" if shared else self._chunk_start
        usage = to_json(self._usage()) if has_usage else "null"
        return server_sent_event(f'{start},"choices":[{choice}],"usage":{usage}}}')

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
