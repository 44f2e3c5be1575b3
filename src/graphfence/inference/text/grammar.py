"""Builds the grammar of a whole answer from markers, free text and JSON schemas."""

import json
import re
from collections.abc import Mapping

from graphfence.errors import InputError
from graphfence.inference.text.control_tokens import any_of
from graphfence.inference.text.schemas import MAX_SCHEMA_CHARACTERS, Schema, schema_grammar

ANY_TEXT = "/(?s:.*)/"
# A schema's definitions are copied into each parameter that uses them.
_MAX_PART_CHARACTERS = 10 * MAX_SCHEMA_CHARACTERS


class GrammarBuilder:
    """Collects rules in llguidance's Lark syntax. Each method returns an expression in it."""

    def __init__(self, marker_tokens: Mapping[str, int]) -> None:
        self.marker_tokens = marker_tokens
        self._options: dict[str, bool] = {}
        self._markers = re.compile(f"({any_of(marker_tokens).pattern})")
        self._rules: dict[str, str] = {}
        self._parts: dict[str, str] = {}
        self._part_characters = 0

    def pieces(self, markup: str) -> list[str]:
        """Splits markup into the markers that are tokens, and the text between them."""
        return [piece for piece in self._markers.split(markup) if piece]

    def markup(self, markup: str) -> str:
        """The format's own text, in which a marker that is a token stands for that token."""
        return " ".join(
            f"<[{self.marker_tokens[piece]}]>" if piece in self.marker_tokens else self.text(piece)
            for piece in self.pieces(markup)
        )

    def text(self, text: str) -> str:
        """Fixed text in ordinary tokens, whatever it spells."""
        return json.dumps(text, ensure_ascii=False) if text else ""

    def text_until(self, closer: str, *conditions: str) -> str:
        """Free text and then the closer. The text also matches each regex of `conditions`."""
        first, *others = self.pieces(closer)
        if first in self.marker_tokens:
            if len(conditions) > 1:
                # llguidance 1.9 fails an assertion when it looks for forced text, if a token must
                # follow an intersection of regexes. This can go once it no longer does.
                self._options["no_forcing"] = True
            return f"{self.terminal(' & '.join(conditions) or ANY_TEXT)} {self.markup(closer)}"
        # The lexer does not backtrack, so the text and a closer that is text are one lexeme.
        body = " & ".join([*conditions, self.text_without(first.strip() or first)])
        lexeme = self.terminal(f"({body}) {self.text(first)}")
        # Unless it is lazy, llguidance does not see that the lexeme has ended, and fails if a
        # marker token must follow.
        name = f"rule{len(self._rules)}"
        self._rules[f"{name}[lazy]"] = lexeme
        return f"{name} {self.markup(''.join(others))}"

    def text_without(self, text: str) -> str:
        """A regex for any text that does not hold this one."""
        # A complement alone would also match every run of bytes that is not UTF-8.
        return f"({ANY_TEXT} & ~({ANY_TEXT} {self.text(text)} {ANY_TEXT}))"

    def rule(self, expression: str = "") -> str:
        """Names an expression. A recursive rule is named first, and given to `define` later."""
        self._rules[name := f"rule{len(self._rules)}"] = expression
        return name

    def define(self, name: str, expression: str) -> None:
        self._rules[name] = expression

    def terminal(self, regex: str) -> str:
        self._rules[name := f"TERMINAL{len(self._rules)}"] = regex
        return name

    def json(self, schema: Schema, *, strict: bool) -> str:
        return self.part(schema_grammar(schema, strict=strict))

    def part(self, grammar: str) -> str:
        """Includes a grammar that `schema_grammar` has made."""
        if grammar not in self._parts:
            self._parts[grammar] = f"part{len(self._parts)}"
            self._part_characters += len(grammar)
            if self._part_characters > _MAX_PART_CHARACTERS:
                raise InputError("the tools' parameters are too large to enforce: shorten them")
        return f"@{self._parts[grammar]}"

    def build(self, start: str) -> str:
        rules = {"start": start, **self._rules}
        lark = "\n".join(f"{name}: {expression}" for name, expression in rules.items())
        lark = f"%llguidance {json.dumps(self._options)}\n{lark}"
        parts = [{**json.loads(p)["grammars"][0], "name": name} for p, name in self._parts.items()]
        return json.dumps({"grammars": [{"lark_grammar": lark}, *parts]})


def either(*expressions: str) -> str:
    return f"({' | '.join(expressions)})"
