"""Log-probabilities in the two forms that OpenAI has for them, and in vLLM's for a prompt.

With `as_ids`, a token is named `token_id:N` in place of its text.
"""

import codecs
from collections.abc import Sequence
from typing import Any

from graphfence.inference.engine.generation import Alternatives, Generation
from graphfence.inference.server.served import ServedModel
from graphfence.inference.text.events import ScoredToken

# JSON has no infinity, so OpenAI sends this value in place of minus infinity.
_MIN_LOGPROB = -9999.0


def chat_logprobs(
    model: ServedModel, tokens: Sequence[ScoredToken], as_ids: bool
) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": _label(model, token, as_ids),
            "logprob": max(logprob, _MIN_LOGPROB),
            "bytes": list(model.token_bytes(token)),
        }

    content = [
        {
            **entry(scored.token, scored.logprob),
            "top_logprobs": [entry(*each) for each in scored.alternatives],
        }
        for scored in tokens
    ]
    return {"content": content, "refusal": None}


def prompt_logprobs(model: ServedModel, generation: Generation) -> list[dict[str, Any] | None]:
    """For each prompt token after the first: that token and its alternatives, by their ids."""

    def entry(token: int, logprob: float, rank: int | None) -> tuple[str, dict[str, Any]]:
        text = token_label(model.token_bytes(token))
        fields = {"logprob": max(logprob, _MIN_LOGPROB), "rank": rank, "decoded_token": text}
        return str(token), fields

    request, rows = generation.request, []
    scores = generation.prompt_logprobs, generation.prompt_ranks, generation.prompt_top_logprobs
    for token, logprob, rank, best in zip(request.prompt[1:], *scores, strict=True):
        places = enumerate(best[: request.prompt_alternatives], start=1)
        others = (entry(other, value, place) for place, (other, value) in places)
        rows.append(dict([entry(token, logprob, rank), *others]))
    return [None, *rows]


class TextLogprobs:
    """The `logprobs` of a text completion. It tracks each token's offset in the text."""

    def __init__(self, model: ServedModel, generation: Generation, as_ids: bool) -> None:
        self._model, self._generation, self._as_ids = model, generation, as_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def columns(self, tokens: Sequence[ScoredToken], echoed: str | None) -> dict[str, Any]:
        """The four parallel lists. If the prompt's text is `echoed`, its tokens come first."""
        model, generation = self._model, self._generation
        rows = []
        if echoed is not None:
            prompt = generation.request.prompt
            logprobs = [None, *generation.prompt_logprobs]
            alternatives: list[Alternatives] = [[], *map(list, generation.prompt_top_logprobs)]
            for token, logprob, best in zip(prompt, logprobs, alternatives, strict=True):
                rows.append(self._row(token, logprob, best[: generation.request.logprobs]))
                piece = self._decoder.decode(model.token_bytes(token))
                # A tokenizer may add a start token, or a space, that the text does not have.
                shown = (piece, piece.removeprefix(" "), "")
                self._offset += len(next(s for s in shown if echoed.startswith(s, self._offset)))
            self._decoder.reset()
            self._offset = len(echoed)
        for scored in tokens:
            rows.append(self._row(scored.token, scored.logprob, scored.alternatives))
            if generation.request.keeps_special_tokens or scored.token not in model.special_tokens:
                self._offset += len(self._decoder.decode(model.token_bytes(scored.token)))
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _row(self, token: int, logprob: float | None, best: Alternatives) -> tuple[Any, ...]:
        label = _label(self._model, token, self._as_ids)
        if logprob is None:
            return label, None, None, self._offset
        # The chosen token is always listed. If two tokens have one label, the likelier is kept.
        top: dict[str, float] = {}
        for each, value in [*best, (token, logprob)]:
            top.setdefault(_label(self._model, each, self._as_ids), max(value, _MIN_LOGPROB))
        return label, max(logprob, _MIN_LOGPROB), top, self._offset


def _label(model: ServedModel, token: int, as_id: bool) -> str:
    return f"token_id:{token}" if as_id else token_label(model.token_bytes(token))


def token_label(data: bytes) -> str:
    """A token's text, or OpenAI's notation for its bytes if they are only part of a character."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
