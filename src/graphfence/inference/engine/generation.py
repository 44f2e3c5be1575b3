"""What the host knows of one request: its tokens and text so far, and why it ended."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from graphfence.errors import GraphfenceError
from graphfence.inference.scheduling.request import Request
from graphfence.inference.text.detokenizer import TextStream
from graphfence.inference.text.grammar import Matcher
from graphfence.inference.text.tokenizer import Tokenizer

# (token, log-probability), best first.
Alternatives = list[tuple[int, float]]


@dataclass(frozen=True, slots=True)
class Output:
    """`token_ids` are the new tokens, with the end token if one came. No tokenizer, no `text`."""

    prompt_ids: list[int]
    token_ids: list[int]
    text: str | None
    finish_reason: str | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[Alternatives] | None = None


class Generation:
    """The engine's thread writes, and any thread may read.

    Everything only grows. A token's log-probabilities are written before the token, the token
    before its text, and `done` last, so read them in the opposite order.
    """

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer | None,
        vocabulary: int,
        stream: TextStream | None = None,
    ) -> None:
        self.request = request
        self.token_ids: list[int] = []
        # Whole characters, and no part of a stop string.
        self.text = ""
        self.logprobs: list[float] = []
        self.top_logprobs: list[Alternatives] = []
        # Of each prompt token after the first.
        self.prompt_logprobs: list[float] = []
        self.prompt_top_logprobs: list[Alternatives] = []
        # The prompt's, chunk by chunk, if the request keeps them.
        self.logits: list[Tensor] = []
        self.cached_tokens = 0
        self.finish_reason: str | None = None
        self.error: BaseException | None = None
        self.done = False
        self._vocabulary = vocabulary
        self._stream = stream or (
            tokenizer.stream(request.keeps_special_tokens) if tokenizer else None
        )
        # The end of the text, while it may be the start of a stop string.
        self._held = ""
        self._matcher = None
        if request.grammar is not None:
            assert tokenizer is not None
            self._matcher = Matcher(request.grammar, tokenizer, vocabulary, request.end_tokens)
        scores = request.scores_prompt and len(request.prompt) > 1
        if request.limit == 0 and not (scores or request.keeps_logits):
            self._finish("length")

    def add(
        self,
        token: int,
        logprob: float | None = None,
        alternatives: Sequence[tuple[int, float]] = (),
    ) -> None:
        if self.done:
            return
        request, matcher = self.request, self._matcher
        ends = complete = token in request.end_tokens
        # A stream shows an end token that is not special, as transformers' `decode` does.
        hidden = ends and request.keeps_special_tokens
        if matcher is not None:
            try:
                complete = matcher.add(token) or ends
            except GraphfenceError as error:
                self.fail(error)
                return
            hidden = token in matcher.end_tokens
        if logprob is not None and request.logprobs is not None:
            self.logprobs.append(logprob)
            self.top_logprobs.append(list(alternatives[: request.logprobs]))
        self.token_ids.append(token)
        if self._stream is not None and not hidden and self._show(self._stream.add(token)):
            self.finish_reason, self.done = "stop", True
        elif complete:
            self._finish("stop")
        elif len(self.token_ids) >= request.limit:
            self._finish("length")

    def add_score(self, logprob: float, alternatives: Sequence[tuple[int, float]] = ()) -> None:
        if self.done:
            return
        self.prompt_top_logprobs.append(list(alternatives[: self.request.logprobs or 0]))
        self.prompt_logprobs.append(logprob)
        if self.request.limit == 0 and len(self.prompt_logprobs) == len(self.request.prompt) - 1:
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
        """The next token's mask: bit t % 32 of little-endian word t // 32. All ones once done."""
        assert self._matcher is not None
        if not self.done:
            try:
                return self._matcher.allowed()
            except GraphfenceError as error:
                self.fail(error)
        return b"\xff" * ((self._vocabulary + 31) // 32 * 4)

    def takes_unmasked(self, token: int) -> bool:
        """Whether a token that was chosen after a draft, and so with no mask, is its next."""
        if self._matcher is not None and not self.done:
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
        return Output(
            list(self.request.prompt),
            list(self.token_ids),
            None if self._stream is None else self.text,
            self.finish_reason,
            list(self.logprobs) if asked else None,
            list(self.top_logprobs) if asked else None,
        )

    def _finish(self, reason: str) -> None:
        if self._stream is not None and self._show(self._stream.rest()):
            reason = "stop"
        else:
            self.text += self._held
        self.finish_reason, self.done = reason, True

    def _show(self, piece: str) -> bool:
        """Adds to the text what is safe to show. True if a stop string came."""
        stops = self.request.stop
        if not stops or not piece:
            self.text += piece
            return False
        tail = self._held + piece
        found = [tail.index(stop) for stop in stops if stop in tail]
        safe = min(found or [_start_of_part(stop, tail) for stop in stops])
        self.text += tail[:safe]
        self._held = tail[safe:]
        return bool(found)


def _start_of_part(stop: str, text: str) -> int:
    """Where the longest end of `text` begins that `stop` starts with."""
    at = text.find(stop[0])
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
