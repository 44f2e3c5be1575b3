"""Turns tokens into text one at a time, and never cuts a character in two."""

import codecs
from collections.abc import Callable, Mapping
from typing import Any, Protocol

_BYTES = [bytes([value]) for value in range(256)]


class TextStream(Protocol):
    def add(self, token: int) -> str:
        """The characters that this token completes."""

    def rest(self) -> str:
        """What is left at the end: a character that was never completed."""


class ByteStream:
    """For a `random:` model, whose tokens are bytes."""

    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def add(self, token: int) -> str:
        return self._decode(_BYTES[token % 256])

    def rest(self) -> str:
        return self._decode(b"", True)


class TokenStream:
    """For a transformers tokenizer. `backend` is the tokenizers library's object, if it has one.

    `byte_tokens` are SentencePiece's tokens for the bytes that are not ASCII. They are decoded
    here, because the tokenizer turns a whole run of them into U+FFFD if one byte is wrong.

    SentencePiece also drops the space before a text's first word. `anchor` is an ordinary token,
    which is decoded and not shown when the text is not at its start.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        backend: Any,
        *,
        skipped: frozenset[int],
        byte_tokens: Mapping[int, int],
        anchor: list[int],
        continues: bool,
    ) -> None:
        self._decode, self._backend, self._skipped = decode, backend, skipped
        self._byte_tokens, self._bytes, self._anchor = byte_tokens, ByteStream(), anchor
        self._follows_byte = False
        self._restart(anchor if continues else [])

    def add(self, token: int) -> str:
        if token in self._skipped:
            return ""
        if token in self._byte_tokens:
            earlier = "" if self._follows_byte else self.rest()
            self._follows_byte = True
            return earlier + self._bytes.add(self._byte_tokens[token])
        return (self.rest() if self._follows_byte else "") + self._step(token)

    def rest(self) -> str:
        """More tokens may follow, and continue the text."""
        text = self._bytes.rest() + self._held_text()
        if self._follows_byte or self._held:
            self._follows_byte = False
            self._restart(self._anchor)
        return text

    def _restart(self, shown: list[int]) -> None:
        from tokenizers.decoders import DecodeStream

        self._stream = DecodeStream()
        # The tokens of the last piece of text, and those that have come since.
        self._shown: list[int] = []
        self._held: list[int] = []
        for token in shown:
            self._step(token)

    def _step(self, token: int) -> str:
        self._held.append(token)
        if self._backend is None:
            piece = self._held_text()
            piece = "" if piece.endswith("\N{REPLACEMENT CHARACTER}") else piece
        else:
            try:
                piece = self._stream.step(self._backend, token) or ""
            except Exception:  # the tokenizers library raises plain Exception
                # The decoder has changed text that is already shown, which cannot be taken back.
                return self.rest()
        if piece:
            self._shown, self._held = self._held, []
        return piece

    def _held_text(self) -> str:
        if not self._held:
            return ""
        return self._decode(self._shown + self._held)[len(self._decode(self._shown)) :]
