"""One generation as the protocol shows it. A whole answer is its one and only piece."""

import secrets
import string
from typing import Any

from graphfence.inference.engine.generation import Generation
from graphfence.inference.server.logprobs import TextLogprobs, chat_logprobs
from graphfence.inference.server.parsing import CallPiece, Parser
from graphfence.inference.server.served import ServedModel


class Choice:
    def __init__(self, model: ServedModel, generation: Generation, index: int) -> None:
        self.generation, self.index = generation, index
        self.tokens_sent = 0
        self.finished = False
        self._model = model
        self._characters_sent = 0
        self._begun = False

    def piece(self) -> dict[str, Any] | None:
        """What is new since the last piece, if anything is."""
        generation = self.generation
        # The engine's thread is writing, in the opposite order.
        done, text, count = generation.done, generation.text, len(generation.token_ids)
        if self.finished or generation.error is not None or not (done or count):
            return None
        new, span = text[self._characters_sent :], slice(self.tokens_sent, count)
        self._characters_sent, self.tokens_sent, self.finished = len(text), count, done
        piece = self._render(new, span, generation.finish_reason if done else None)
        self._begun = True
        return piece

    def whole(self) -> dict[str, Any]:
        piece = self.piece()
        assert piece is not None
        return piece

    def _render(self, text: str, span: slice, reason: str | None) -> dict[str, Any] | None:
        raise NotImplementedError


class TextChoice(Choice):
    def __init__(
        self, model: ServedModel, generation: Generation, index: int, echo: str | None
    ) -> None:
        super().__init__(model, generation, index)
        self._echo = echo
        asked = generation.request.logprobs is not None
        self._logprobs = TextLogprobs(model, generation) if asked else None

    def _render(self, text: str, span: slice, reason: str | None) -> dict[str, Any]:
        echo = None if self._begun else self._echo
        if text and len(text) == self._characters_sent:
            text = self._lost_space() + text
        return {
            "index": self.index,
            "text": (echo or "") + text,
            "logprobs": self._logprobs and self._logprobs.columns(span, echo),
            "finish_reason": reason,
        }

    def _lost_space(self) -> str:
        """SentencePiece drops the space before a text's first word, but here the text goes on."""
        model, first = self._model, self.generation.token_ids[0]
        spaced = model.token_bytes(first).removesuffix(model.tokenizer.decode([first]).encode())
        return " " if spaced == b" " else ""


class ChatChoice(Choice):
    def __init__(
        self,
        model: ServedModel,
        generation: Generation,
        index: int,
        parser: Parser | None,
        several: bool,
    ) -> None:
        super().__init__(model, generation, index)
        self._parser, self._several = parser, several
        self._called = False

    def whole(self) -> dict[str, Any]:
        choice = super().whole()
        message = choice["message"] = choice.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
        if self._called and not message["content"]:
            message["content"] = None
        return choice

    def _render(self, text: str, span: slice, reason: str | None) -> dict[str, Any] | None:
        delta: dict[str, Any] = {} if self._begun else {"role": "assistant", "content": ""}
        if self._parser is not None:
            parsed = self._parser.feed(text, last=reason is not None)
            text = self._plain(parsed.content)
            if reasoning := self._plain(parsed.reasoning):
                delta["reasoning_content"] = reasoning
            if calls := [_call(each) for each in parsed.calls if self._several or not each.index]:
                delta["tool_calls"] = calls
                self._called = True
        if text:
            delta["content"] = text
        logprobs = None
        if self.generation.request.logprobs is not None:
            logprobs = chat_logprobs(self._model, self.generation, span)
        if not (delta or logprobs or reason):
            return None
        reason = "tool_calls" if self._called and reason == "stop" else reason
        return {"index": self.index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

    def _plain(self, text: str) -> str:
        """The parser needs the special tokens, and the client does not."""
        keeps = self.generation.request.keeps_special_tokens
        return self._model.special_text.sub("", text) if keeps else text


def _call(piece: CallPiece) -> dict[str, Any]:
    if piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    return {
        "index": piece.index,
        # Mistral's templates take back only ids of nine letters and digits.
        "id": "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9)),
        "type": "function",
        "function": {"name": piece.name, "arguments": piece.arguments},
    }
