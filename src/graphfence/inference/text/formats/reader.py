"""Lets a parser read an answer from start to end, although the answer arrives in pieces.

A parser is a generator, and the methods here yield whenever they need more text. So its result
cannot depend on where the text was cut.

In the text, a marker token is a single lone surrogate. No tokenizer decodes to one, so ordinary
tokens that spell a marker are never taken for it. A marker that is no token is its spelling.
"""

import functools
import re
from collections.abc import Callable, Generator, Mapping
from typing import TypeVar

from graphfence.inference.text.control_tokens import any_of
from graphfence.inference.text.events import (
    ArgumentsDelta,
    CallEnd,
    CallStart,
    ParsedEvent,
)
from graphfence.inference.text.tokenizer import Tokenizer

Result = TypeVar("Result")
Parsing = Generator[None, None, Result]
Sink = Callable[[str], object]

_FIRST_SYMBOL = 0xD800
_SYMBOL = re.compile("[\ud800-\udfff]")
_NOT_SPACE = re.compile(r"\S")


class Symbols:
    """The characters that stand for a format's marker tokens."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        marker_tokens: Mapping[str, int],
        keeps_special_tokens: bool = False,
    ) -> None:
        by_text = {text: chr(_FIRST_SYMBOL + n) for n, text in enumerate(marker_tokens)}
        self.of_token = {marker_tokens[text]: symbol for text, symbol in by_text.items()}
        # Out of its place a marker shows as the tokenizer decodes it: a special one not at all,
        # unless those are kept.
        self._shown = {
            symbol: "" if text in tokenizer.special_tokens and not keeps_special_tokens else text
            for text, symbol in by_text.items()
        }
        spelling = any_of(by_text)
        self.encode: Callable[[str], str] = functools.cache(
            lambda markup: spelling.sub(lambda found: by_text[found[0]], markup)
        )

    def decode(self, text: str) -> str:
        return text if text.isascii() else _SYMBOL.sub(lambda found: self._shown[found[0]], text)


class Reader:
    """Markup is passed to its methods as it is spelt, and they look for its symbols."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self.text, self.position = "", 0
        self.ended = False
        # The whitespace that `until` has last trimmed before a closer.
        self.trimmed = ""
        self.events: list[ParsedEvent] = []

    def forget_read_text(self) -> None:
        """Drops what lies before `position`. No earlier position may be returned to after this."""
        self.text, self.position = self.text[self.position :], 0

    def peek(self) -> Parsing[str]:
        """The next character, or "" at the end."""
        while self.position == len(self.text) and not self.ended:
            yield
        return self.text[self.position : self.position + 1]

    def skip_space(self) -> Parsing[None]:
        while not (found := _NOT_SPACE.search(self.text, self.position)) and not self.ended:
            self.position = len(self.text)
            yield
        self.position = found.start() if found else len(self.text)

    def take(self, *choices: str, after_space: bool = True) -> Parsing[str | None]:
        """Reads the first of the choices that comes next. If none does, it reads nothing."""
        start = self.position
        if after_space:
            yield from self.skip_space()
        for choice in choices:
            wanted = self.symbols.encode(choice)
            while (
                len(seen := self.text[self.position : self.position + len(wanted)]) < len(wanted)
                and wanted.startswith(seen)
                and not self.ended
            ):
                yield
            if seen == wanted:
                self.position += len(wanted)
                return choice
        self.position = start
        return None

    def take_all(self, markup: str) -> Parsing[bool]:
        """Reads the markup with any whitespace between its words, or reads nothing."""
        start = self.position
        for word in markup.replace("><", "> <").split():
            if (yield from self.take(word)) is None:
                self.position = start
                return False
        return True

    def match(self, run: re.Pattern[str]) -> Parsing[str]:
        """Reads a run of characters, such as a name. The pattern must match "" too."""
        while True:
            found = run.match(self.text, self.position)
            assert found is not None
            if found.end() < len(self.text) or self.ended:
                self.position = found.end()
                return found[0]
            yield

    def until(
        self, closers: tuple[str, ...], sink: Sink, *, trims: bool = False
    ) -> Parsing[str | None]:
        """Passes text to the sink up to the first closer, which it returns and does not read.

        It returns None at the end of the answer. With `trims`, the whitespace before the closer is
        read and not passed on.
        """
        by_symbols = {self.symbols.encode(closer): closer for closer in closers}
        whole, partial, longest = _closer_patterns(tuple(by_symbols))
        searched = self.position
        while True:
            text = self.text
            found = whole.search(text, searched)
            end = len(text)
            if found:
                end = found.start()
            elif not self.ended and (part := partial.search(text, max(searched, end - longest))):
                end = part.start()
            piece = text[self.position : end]
            if trims and closers and (found or not self.ended):
                piece = piece.rstrip()
            self.trimmed = text[self.position + len(piece) : end]
            self.position = end if found else self.position + len(piece)
            unread = end - self.position
            if piece := self.symbols.decode(piece):
                sink(piece)
            if found or self.ended:
                return by_symbols[found[0]] if found else None
            # The sink may have dropped the text that is read, which moves the position.
            searched = self.position + unread
            yield

    def start_call(self, name: str) -> None:
        self.events.append(CallStart(name))

    def add_arguments(self, text: str) -> None:
        self.events.append(ArgumentsDelta(text))

    def end_call(self, *, complete: bool) -> None:
        self.events.append(CallEnd(complete))


@functools.cache
def _closer_patterns(closers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """Patterns for a whole closer and for the start of one at the text's end, and their reach."""
    starts = any_of({closer[:length] for closer in closers for length in range(1, len(closer))})
    return (
        any_of(closers),
        re.compile(rf"(?:{starts.pattern})\Z"),
        max(map(len, closers), default=0),
    )
