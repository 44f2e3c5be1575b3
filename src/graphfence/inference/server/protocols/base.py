"""The interface between the server and a protocol, and what protocols share on the way out."""

import json
import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from graphfence.inference.server.choices import Choice
from graphfence.inference.server.errors import ApiError
from graphfence.inference.server.served import ServedModel
from graphfence.inference.text.events import OutputEvent

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Endpoint(ABC):
    """One POST request. The constructor reads the body, and runs off the event loop."""

    path: ClassVar[str]
    # This protocol's names for the parts of a request that `ChatError.part` can name.
    field_names: ClassVar[Mapping[str, str]] = {}

    # The model that the client asked for, if it named one.
    model_name: str | None

    @abstractmethod
    def __init__(self, model: ServedModel, data: bytes) -> None: ...


class Query(Endpoint):
    """A request that the tokenizer answers, without the engine."""

    @abstractmethod
    def answer(self, context: int) -> dict[str, Any]:
        """The body of the answer. This runs off the event loop."""


class Translation(Endpoint):
    """A request that generates text.

    `start` runs off the event loop. The other methods usually run on it, so they must be quick.
    """

    streams: bool
    # How many sequences the request runs, and so how many places it holds in the queue.
    sequences: int = 1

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


def server_sent_event(data: str, name: str | None = None) -> str:
    return f"data: {data}\n\n" if name is None else f"event: {name}\ndata: {data}\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def new_call_id() -> str:
    """Nine letters and digits, which every template takes back unchanged."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
