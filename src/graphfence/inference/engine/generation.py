"""What the host knows of one request: its tokens and text so far, and why it ended."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from graphfence.errors import GraphfenceError
from graphfence.inference.scheduling.request import Request
from graphfence.inference.text.events import (
    AnswerParser,
    ContentDelta,
    ParsedEvent,
    ReasoningDelta,
)
from graphfence.inference.text.matcher import Matcher
from graphfence.inference.text.stops import StopStrings
from graphfence.inference.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# (token, log-probability), best first.
Alternatives = list[tuple[int, float]]


@dataclass(frozen=True, slots=True)
class Output:
    """The result of one prompt. `text` is None if the checkpoint has no tokenizer."""

    prompt_ids: list[int]
    # The new tokens, with the end token if one came.
    token_ids: list[int]
    text: str | None
    finish_reason: str | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[Alternatives] | None = None
    # What the model reasoned before an answer that has a schema. Otherwise `text` holds it.
    reasoning: str | None = None


class Generation:
    """The engine's thread writes, and any thread may read.

    Everything only grows. A token's log-probabilities are written before the token, the token
    before its text and events, and `done` last, so read them in the opposite order.

    With a `parser`, stop strings apply only to the answer's content. Then `events` has the parts of
    the answer and `text` only its content, unless `keeps_whole_text` asks for the unsplit text.

    A SentencePiece tokenizer decodes a text without the space before its first word. Stop strings
    always see that space after a raw prompt, and `text` has it unless `drops_first_space` is set.
    """

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer | None,
        vocabulary: int,
        parser: AnswerParser | None = None,
        *,
        keeps_whole_text: bool = False,
        drops_first_space: bool = False,
    ) -> None:
        self.request = request
        self.token_ids: list[int] = []
        # It holds only whole characters, and no part of a stop string.
        self.text = ""
        self.is_split = parser is not None and not keeps_whole_text
        self.events: list[ParsedEvent] = []
        # How many tokens had come when the last piece of reasoning did.
        self.reasoning_tokens = 0
        self.logprobs: list[float] = []
        self.top_logprobs: list[Alternatives] = []
        # For each prompt token from the request's `first_scored` on.
        self.prompt_logprobs: list[float] = []
        self.prompt_top_logprobs: list[tuple[tuple[int, float], ...]] = []
        self.prompt_ranks: list[int | None] = []
        # The prompt's logits, chunk by chunk, if the request keeps them.
        self.logits: list[Tensor] = []
        self.cached_tokens = 0
        self.finish_reason: str | None = None
        self.error: BaseException | None = None
        self.done = False
        self._parser, self._stops = parser, StopStrings(request.stop)
        self._tokenizer, self._stream = tokenizer, None
        self._may_drop_space = drops_first_space and request.answer_start is None
        if tokenizer is not None and not self.is_split:
            self._stream = tokenizer.stream(
                request.keeps_special_tokens, continues=request.answer_start != "fresh"
            )
        self.matcher = None
        if request.grammar is not None:
            assert tokenizer is not None
            self.matcher = Matcher(request.grammar, tokenizer, vocabulary, request.end_tokens)
        scores = request.scores_prompt and len(request.prompt) > request.first_scored
        if request.limit == 0 and not (scores or request.keeps_logits):
            self._finish("length")

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the text, if one did."""
        return self._stops.found

    def add(
        self,
        token: int,
        logprob: float | None = None,
        alternatives: Sequence[tuple[int, float]] = (),
    ) -> None:
        if self.done:
            return
        request, matcher = self.request, self.matcher
        ends = complete = token in request.end_tokens or token in request.stop_tokens
        # Unsplit text shows an end token that is not special, as transformers' `decode` does.
        hidden = ends and self.is_split
        if matcher is not None:
            try:
                complete = matcher.add(token) or ends
            except GraphfenceError as error:
                self.fail(error)
                return
            hidden = token in matcher.end_tokens
        if ends and request.keeps_special_tokens and self._tokenizer is not None:
            hidden |= token in self._tokenizer.special_tokens.values()
        if logprob is not None and request.logprobs is not None:
            self.logprobs.append(logprob)
            self.top_logprobs.append(list(alternatives[: request.logprobs]))
        self.token_ids.append(token)
        if not hidden:
            self._read(token, ends)
        if self._stops.found is not None:
            self.finish_reason, self.done = "stop", True
        elif complete:
            self._finish("stop")
        elif len(self.token_ids) >= request.limit:
            self._finish("length")

    def add_score(
        self,
        logprob: float,
        alternatives: Sequence[tuple[int, float]] = (),
        rank: int | None = None,
    ) -> None:
        if self.done:
            return
        request = self.request
        # Most are empty. As many lists would set off a full garbage collection, and tuples do not.
        self.prompt_top_logprobs.append(tuple(alternatives[: request.scored_alternatives]))
        self.prompt_ranks.append(rank)
        self.prompt_logprobs.append(logprob)
        scored = request.first_scored + len(self.prompt_logprobs)
        if request.limit == 0 and scored == len(request.prompt):
            self._finish("length")

    def add_logits(self, position: int, logits: Tensor) -> None:
        """After a preemption they start over."""
        if self.done:
            return
        if position == 0:
            self.logits.clear()
        self.logits.append(logits)
        if self.request.limit == 0 and position + len(logits) == len(self.request.prompt):
            self._finish("length")

    def allowed(self) -> bytes:
        """The next token's mask: token t is bit t % 8 of byte t // 8. All ones once it is done."""
        assert self.matcher is not None
        if not self.done:
            try:
                mask = self.matcher.allowed()
                if not self._must_end_early(mask):
                    return mask
                self._finish("stop")
            except GraphfenceError as error:
                self.fail(error)
        return b"\xff" * self.matcher.mask_bytes

    def takes_unmasked(self, token: int) -> bool:
        """Whether a token that was chosen after a draft, and so with no mask, may come next."""
        if self.matcher is not None and not self.done:
            if token < 0 or not self.request.keeps_drafts:
                return False
            if not self.allowed()[token // 8] >> token % 8 & 1:
                return False
        return not self.done

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.error, self.done = error, True

    def output(self) -> Output:
        asked = self.request.logprobs is not None
        reasoning = "".join(each.text for each in self.events if isinstance(each, ReasoningDelta))
        return Output(
            prompt_ids=list(self.request.prompt),
            token_ids=list(self.token_ids),
            text=self.text if self.is_split or self._stream is not None else None,
            finish_reason=self.finish_reason,
            logprobs=list(self.logprobs) if asked else None,
            top_logprobs=list(self.top_logprobs) if asked else None,
            reasoning=reasoning or None,
        )

    def _must_end_early(self, mask: bytes) -> bool:
        """Whether the grammar allows only tokens that `min_new_tokens` still bans."""
        request = self.request
        if len(self.token_ids) >= request.min_new_tokens:
            return False
        banned = sum(1 << token for token in {*request.end_tokens, *request.stop_tokens})
        return not int.from_bytes(mask, "little") & ~banned

    def _read(self, token: int, ends: bool) -> None:
        parser = self._parser
        events = [] if parser is None else self._parsed(parser.add, token)
        if self._stream is None:
            self._add_events(events)
        elif parser is None or parser.in_content or ends:
            self._add_text(self._stops.add(self._stream.add(token)))
        else:
            self._add_text(self._stops.flush() + self._stream.add(token))

    def _finish(self, reason: str) -> None:
        if self._stream is not None:
            self._add_text(self._stops.add(self._stream.rest()))
        elif self._parser is not None:
            self._add_events(self._parsed(self._parser.finish, reason == "length"))
        self._add_text(self._stops.flush())
        self.finish_reason = reason if self._stops.found is None else "stop"
        self.done = True

    def _parsed(self, step: Callable[[Any], list[ParsedEvent]], given: object) -> list[ParsedEvent]:
        """A parser reads clients' schemas, and a fault in it must end only this request."""
        try:
            return step(given)
        except Exception as error:
            log.exception("an answer could not be parsed")
            self.fail(GraphfenceError(f"the answer could not be parsed: {type(error).__name__}"))
            return []

    def _add_events(self, events: list[ParsedEvent]) -> None:
        for event in events:
            if self._stops.found is not None:
                return
            if isinstance(event, ContentDelta):
                self._add_text(self._stops.add(event.text))
                continue
            self._add_text(self._stops.flush())
            if isinstance(event, ReasoningDelta):
                self.reasoning_tokens = len(self.token_ids)
            self.events.append(event)

    def _add_text(self, text: str) -> None:
        if text and self._may_drop_space and self._tokenizer is not None:
            self._may_drop_space = False
            decoded = self._tokenizer.decode(self.token_ids)
            whole = self._tokenizer.stream(continues=True)
            if _indent("".join(map(whole.add, self.token_ids))) > _indent(decoded):
                text = text.removeprefix(" ")
        self.text += text
        if text and self.is_split:
            self.events.append(ContentDelta(text))


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip(" "))
