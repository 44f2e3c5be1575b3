"""`OutputEvent`: a piece of an answer, in no protocol's terms.

Events come in the order in which the model wrote them. A call is a `CallStart`, any number of
`ArgumentsDelta`s and a `CallEnd`, with no text in between. `Finish` comes last, exactly once.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, Protocol


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True, slots=True)
class ContentDelta:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    name: str


@dataclass(frozen=True, slots=True)
class ArgumentsDelta:
    """More of the open call's arguments: JSON text, or the input of a free-text tool."""

    text: str


@dataclass(frozen=True, slots=True)
class CallEnd:
    # False if the answer ended inside the call. A client must not run such a call.
    complete: bool


@dataclass(frozen=True, slots=True)
class ScoredToken:
    token: int
    logprob: float
    # (token, log-probability), best first.
    alternatives: list[tuple[int, float]]


@dataclass(frozen=True, slots=True)
class Logprobs:
    """The log-probabilities of the tokens since the last such event, markers included."""

    tokens: list[ScoredToken]


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    # The prompt tokens that were found in the prefix cache.
    cached_tokens: int
    output_tokens: int
    # The output tokens up to the end of the reasoning.
    reasoning_tokens: int


@dataclass(frozen=True, slots=True)
class Finish:
    # "tool_calls" only if the model ended its turn, and every call in it is complete.
    reason: Literal["stop", "length", "tool_calls"]
    # The stop string that ended the answer, if one did.
    stop_string: str | None
    usage: Usage


ParsedEvent = ReasoningDelta | ContentDelta | CallStart | ArgumentsDelta | CallEnd
OutputEvent = ParsedEvent | Logprobs | Finish


class AnswerParser(Protocol):
    """Splits one answer's tokens into reasoning, content and calls."""

    @property
    def in_content(self) -> bool:
        """Whether the last token was outside reasoning and calls."""

    def add(self, token: int) -> list[ParsedEvent]: ...

    def finish(self, cut: bool) -> list[ParsedEvent]:
        """Gives what was held back. `cut` says that the token limit ended the answer."""


def merged(events: Iterable[ParsedEvent]) -> list[ParsedEvent]:
    """Joins each run of deltas of the same kind into one."""
    joined: list[ParsedEvent] = []
    run: Any
    for kind, run in groupby(events, type):
        if kind in (ReasoningDelta, ContentDelta, ArgumentsDelta):
            joined.append(kind("".join(event.text for event in run)))
        else:
            joined.extend(run)
    return joined
