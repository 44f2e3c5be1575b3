"""What every protocol shares: reading a body, and the interface of a translation."""

import json
import secrets
import string
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections.abc import Mapping, Sequence
from reprlib import repr as brief
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from graphfence.inference.server.choices import Choice
from graphfence.inference.server.errors import ApiError, refusal
from graphfence.inference.server.served import ServedModel
from graphfence.inference.text.events import OutputEvent

MAX_BODY_BYTES = 8 * 2**20
MAX_MESSAGES = 8192
MAX_TOOLS = 512

Item = TypeVar("Item")
# A list whose validation ends at the first fault, since it may hold millions of them.
Many = Annotated[list[Item], Field(fail_fast=True)]
ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Translation(ABC):
    """One HTTP request in one protocol.

    The constructor reads the body. It and `start` run off the event loop. The other methods
    usually run on it, so they must be quick.
    """

    path: ClassVar[str]
    # This protocol's names for the parts of a request that `ChatError.part` can name.
    field_names: ClassVar[Mapping[str, str]] = {}

    # The model that the client asked for, if it named one.
    model_name: str | None
    streams: bool
    # How many sequences the request runs, and so how many places it holds in the queue.
    sequences: int = 1

    @abstractmethod
    def __init__(self, model: ServedModel, data: bytes) -> None: ...

    @abstractmethod
    def start(self, context: int) -> Sequence[Choice]:
        """Translates the request, and hands it to `chat_choices` or `text_choices`."""

    @abstractmethod
    def whole(self, answers: Sequence[list[OutputEvent]]) -> dict[str, Any]:
        """The body of an answer that is not streamed, from all events of each choice."""

    @abstractmethod
    def stream(self, index: int, events: list[OutputEvent]) -> str:
        """The server-sent events for what is new in a choice.

        The first call comes with the choice's first token, and may have no events.
        """

    def stream_end(self) -> str:
        """What follows the `Finish` of the last choice."""
        return ""

    @abstractmethod
    def stream_error(self, error: ApiError) -> str:
        """What ends a stream that fails after it has begun."""


class JsonObject(BaseModel):
    """Ignores unknown fields, since clients send parts of answers back with fields of their own."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        return {name: value for name, value in fields.items() if value is not None}


Body = TypeVar("Body", bound=BaseModel)


def read_body(kind: type[Body], data: bytes) -> Body:
    try:
        fields = from_json(data.removeprefix(BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON in UTF-8: {error}") from error
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        # Among the alternatives of a union, report the one that got furthest.
        fault = max(error.errors(include_url=False), key=lambda each: len(each["loc"]))
        reason = fault["msg"].removeprefix("Value error, ")
        if fault["type"] != "missing" and not isinstance(fault["input"], dict | list):
            reason += f", not {brief(fault['input'])}"
        if not fault["loc"]:
            raise ApiError(400, f"the body {reason}") from error
        raise refusal(_path(fault["loc"]), reason) from error


def server_sent_event(data: str, name: str | None = None) -> str:
    return f"data: {data}\n\n" if name is None else f"event: {name}\ndata: {data}\n\n"


def new_call_id() -> str:
    """Nine letters and digits, which every template takes back unchanged."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def _path(location: tuple[int | str, ...]) -> str:
    """Such as `messages[0].role`. pydantic's location also names the alternative of a union."""
    return "".join(
        f"[{part}]" if isinstance(part, int) else f".{part[:100]}"
        for part in location
        if part != "str" and "[" not in str(part)
    ).removeprefix(".")
