"""Splits an answer into reasoning, content and tool calls, as its text comes.

The pieces join to the same result wherever the text is cut. What looks like a call and is none
stays content.
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Protocol

from graphfence.inference.server.dialects import CallFormat

_NAME = r"(?P<name>[\w.:/-]+)"
_HEADS = (
    re.compile(rf'\{{\s*"name"\s*:\s*"{_NAME}"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{{)'),
    re.compile(rf"{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]\s*(?=\{{)"),
)
_AFTER_CALL = re.compile(r'(?:\s*,\s*"id"\s*:\s*"[^"]*")?[\s}\],;]*(?:</tool_call>\s*)?')
_STRUCTURE = re.compile(r'\\.?|["{}<]', re.DOTALL)


@dataclass(slots=True)
class CallPiece:
    """A call's first piece has its name."""

    index: int
    name: str | None
    arguments: str = ""


@dataclass(slots=True)
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class Parser(Protocol):
    def feed(self, text: str, last: bool) -> Parsed: ...


class MarkupParser:
    """For our own `CallFormat`s. transformers' parser gives a call only once it is whole, and
    ends it at a closing tag inside one of its strings.

    Each state reads from `_rest`, and returns the next state, or None to wait for more text.
    """

    def __init__(
        self,
        calls: CallFormat | None,
        names: Collection[str],
        thought: tuple[str, str] | None,
        prompt_end: str = "",
    ) -> None:
        self._form, self._names, self._markers = calls, names, thought
        self._rest, self._last, self._out = "", False, Parsed()
        self._count = 0
        self._depth, self._in_string = 0, False
        self._follows_call = False
        # Whitespace after a marker is layout.
        self._trims = thought is not None and prompt_end.rstrip().endswith(thought[0])
        self._state: Callable[[], Any] = self._thought if self._trims else self._start

    def feed(self, text: str, last: bool) -> Parsed:
        self._rest += text
        self._last, self._out = last, Parsed()
        while self._rest and (following := self._state()):
            self._state = following
        return self._out

    def _start(self) -> Any:
        if self._markers is not None:
            opener, text = self._markers[0], self._rest.lstrip()
            if text.startswith(opener):
                self._rest, self._trims = text.removeprefix(opener), True
                return self._thought
            if opener.startswith(text) and not self._last:
                return None
        return self._answer

    def _thought(self) -> Any:
        assert self._markers is not None
        closer = self._markers[1]
        text, found = self._take_until(closer)
        self._out.reasoning += text
        if not found:
            return None
        self._rest, self._trims = self._rest.lstrip().removeprefix(closer), True
        return self._answer

    def _answer(self) -> Any:
        if self._form is None or not self._form.bare:
            return self._content
        if self._rest.isspace() and not self._last:
            return None
        return self._call if self._rest.lstrip().startswith("{") else self._content

    def _content(self) -> Any:
        text, found = self._take_until(self._form.marker if self._form else None)
        self._out.content += text
        return self._call if found else None

    def _call(self) -> Any:
        assert self._form is not None
        rest = self._rest
        begins = _end_of(_AFTER_CALL, rest, 0) if self._follows_call else 0
        opening = re.compile(rf"\s*(?:{re.escape(self._form.marker)}\s*\[?\s*)?")
        at = _end_of(opening, rest, begins)
        for pattern in _HEADS:
            if (head := pattern.match(rest, at)) and self._is_tool(head["name"]):
                self._begin_call(head["name"], "", head.end())
                return self._arguments
        if not self._last:
            return None
        # The fields in another order, or no arguments.
        try:
            call, end = json.JSONDecoder().raw_decode(rest, at)
            name, values = call["name"], call.get("arguments", call.get("parameters", {}))
        except (ValueError, LookupError, TypeError, RecursionError):
            name = None
        if isinstance(name, str) and self._is_tool(name):
            self._begin_call(name, _as_text(values), end)
            return self._call
        self._out.content += rest[begins:at].lstrip() if self._trims else rest[begins:at]
        self._rest, self._follows_call, self._trims = rest[at:], False, False
        return self._content

    def _arguments(self) -> Any:
        end, closed = len(self._rest), False
        for found in _STRUCTURE.finditer(self._rest):
            mark = found[0]
            if mark == "\\" and not self._last:
                end = found.start()
            elif mark == '"':
                self._in_string = not self._in_string
            elif not self._in_string and mark in "{}<":
                # A tag outside a string ends arguments that the model left open.
                self._depth = {"{": self._depth + 1, "}": self._depth - 1, "<": 0}[mark]
                if closed := self._depth == 0:
                    end = found.start() if mark == "<" else found.end()
                    break
        calls = self._out.calls
        if end and not calls:
            calls.append(CallPiece(self._count - 1, None))
        if end:
            calls[-1].arguments += self._rest[:end]
        self._rest = self._rest[end:]
        return self._call if closed else None

    def _is_tool(self, name: str) -> bool:
        """Without a marker, only the name tells a call from an answer in JSON."""
        return self._form is not None and (name in self._names or not self._form.bare)

    def _begin_call(self, name: str, arguments: str, end: int) -> None:
        self._out.calls.append(CallPiece(self._count, name, arguments))
        self._count += 1
        self._rest, self._follows_call = self._rest[end:], True

    def _take_until(self, marker: str | None) -> tuple[str, bool]:
        """Leaves the marker, or what may become it, and the whitespace before that."""
        rest = self._rest.lstrip() if self._trims else self._rest
        at = -1 if marker is None else rest.find(marker)
        if at >= 0:
            text = rest[:at].rstrip()
        elif marker is None or self._last:
            text = rest
        else:
            part = rest.rfind(marker[0], -len(marker))
            text = (rest[:part] if part >= 0 and marker.startswith(rest[part:]) else rest).rstrip()
        self._rest = rest[len(text) :]
        self._trims = self._trims and not text
        return text, at >= 0


class TemplateParser:
    """For a checkpoint that describes its answers in a `response_template`."""

    def __init__(self, parser: Any) -> None:
        self._parser = parser
        self._count = 0
        # The text of the call that is open, or None once the parser has given up.
        self._open: str | None = ""

    def feed(self, text: str, last: bool) -> Parsed:
        out = Parsed()
        # One character at a time, so that a failure takes no other text with it.
        for character in [*text, None] if last else text:
            if self._open is None:
                out.content += character or ""
                continue
            try:
                events = self._parser.feed(character) if character else self._parser.finalize()[1]
                for event in events:
                    self._apply(event, out)
            except (ValueError, LookupError, TypeError):
                out.content += self._open
                self._open = None
        return out

    def _apply(self, event: dict[str, Any], out: Parsed) -> None:
        text = event.get("text", "")
        if event["field"] == "content":
            out.content += text
        elif event["field"] != "tool_calls":
            out.reasoning += text
        elif event["type"] != "region_close":
            self._open += text
        else:
            for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                function = call["function"]
                arguments = _as_text(function.get("arguments", {}))
                out.calls.append(CallPiece(self._count, function["name"], arguments))
                self._count += 1
            self._open = ""


def _end_of(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return at if found is None else found.end()


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
