"""Log-probabilities in the two forms that OpenAI has for them."""

import codecs
from collections.abc import Sequence
from typing import Any

from graphfence.inference.engine.generation import Alternatives, Generation
from graphfence.inference.server.served import ServedModel
from graphfence.inference.text.events import ScoredToken

# JSON has no infinity. This is what OpenAI sends for it.
_LEAST = -9999.0


def chat_logprobs(model: ServedModel, tokens: Sequence[ScoredToken]) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = model.token_bytes(token)
        return {"token": _label(data), "logprob": max(logprob, _LEAST), "bytes": list(data)}

    content = [
        {
            **entry(scored.token, scored.logprob),
            "top_logprobs": [entry(*each) for each in scored.alternatives],
        }
        for scored in tokens
    ]
    return {"content": content, "refusal": None}


class TextLogprobs:
    """The columns of a completion. It keeps count of where in the text the next token starts."""

    def __init__(self, model: ServedModel, generation: Generation) -> None:
        self._model, self._generation = model, generation
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def columns(self, tokens: Sequence[ScoredToken], echoed: str | None) -> dict[str, Any]:
        """With the prompt's tokens first, if its text is `echoed`."""
        model, generation = self._model, self._generation
        rows = []
        if echoed is not None:
            prompt = generation.request.prompt
            logprobs = [None, *generation.prompt_logprobs]
            alternatives: list[Alternatives] = [[], *generation.prompt_top_logprobs]
            for token, logprob, best in zip(prompt, logprobs, alternatives, strict=True):
                rows.append(self._row(token, logprob, best))
                piece = self._decoder.decode(model.token_bytes(token))
                # A tokenizer may add a start token, or a space, that the text does not have.
                shown = (piece, piece.removeprefix(" "), "")
                self._offset += len(next(s for s in shown if echoed.startswith(s, self._offset)))
            self._decoder.reset()
            self._offset = len(echoed)
        for scored in tokens:
            rows.append(self._row(scored.token, scored.logprob, scored.alternatives))
            if scored.token not in model.special_tokens:
                self._offset += len(self._decoder.decode(model.token_bytes(scored.token)))
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _row(self, token: int, logprob: float | None, best: Alternatives) -> tuple[Any, ...]:
        label = _label(self._model.token_bytes(token))
        if logprob is None:
            return label, None, None, self._offset
        # The chosen token is always among them. Of two that read the same, the likelier stays.
        top: dict[str, float] = {}
        for each, value in [*best, (token, logprob)]:
            top.setdefault(_label(self._model.token_bytes(each)), max(value, _LEAST))
        return label, max(logprob, _LEAST), top, self._offset


def _label(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
