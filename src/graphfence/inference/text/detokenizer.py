"""Tokens to text one at a time, with no character cut in two."""

import codecs
from collections.abc import Callable
from typing import Any, Protocol

_BYTES = [bytes([value]) for value in range(256)]


class TextStream(Protocol):
    def add(self, token: int) -> str:
        """The characters that this token completes."""

    def rest(self) -> str:
        """What is left at the end: a character that was never completed."""


class ByteStream:
    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def add(self, token: int) -> str:
        return self._decode(_BYTES[token % 256])

    def rest(self) -> str:
        return self._decode(b"", True)


class TokenStream:
    """`backend` is the tokenizers library's object. SentencePiece and mistral-common have none."""

    def __init__(
        self, decode: Callable[[list[int]], str], backend: Any, skipped: frozenset[int]
    ) -> None:
        from tokenizers.decoders import DecodeStream

        self._decode, self._backend, self._skipped = decode, backend, skipped
        self._stream = DecodeStream()
        # The tokens of the last piece, and those since.
        self._shown: list[int] = []
        self._held: list[int] = []

    def add(self, token: int) -> str:
        if token in self._skipped:
            return ""
        self._held.append(token)
        if self._backend is None:
            piece = self.rest()
            piece = "" if piece.endswith("\N{REPLACEMENT CHARACTER}") else piece
        else:
            try:
                piece = self._stream.step(self._backend, token) or ""
            except Exception:  # the tokenizers library raises plain Exception
                # A stray byte token turns its whole run into U+FFFD, with what is already shown.
                piece, self._stream = self.rest(), type(self._stream)([token])
        if piece:
            self._shown, self._held = self._held, []
        return piece

    def rest(self) -> str:
        if not self._held:
            return ""
        # After what is shown, because a tokenizer may drop the space before the first word.
        return self._decode(self._shown + self._held)[len(self._decode(self._shown)) :]
