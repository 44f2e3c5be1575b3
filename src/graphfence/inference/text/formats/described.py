"""For a checkpoint whose calls we do not know, but which describes its own answers.

The description is the tokenizer's `response_template`, and transformers parses by it. That parser
reads text and not tokens, and gives a call only once it is whole.
"""

from collections.abc import Mapping
from typing import Any

from graphfence.inference.scheduling.request import Request
from graphfence.inference.text.chat import ChatRequest, Tool
from graphfence.inference.text.events import (
    AnswerParser,
    ArgumentsDelta,
    CallEnd,
    CallStart,
    ContentDelta,
    ParsedEvent,
    ReasoningDelta,
    merged,
)
from graphfence.inference.text.formats.markup import MarkupFormat
from graphfence.inference.text.formats.parameters import to_json
from graphfence.inference.text.tokenizer import Tokenizer

# The parser finds its state in the end of the prompt.
_PROMPT_END_TOKENS = 64


class DescribedFormat(MarkupFormat):
    def __init__(self, *arguments: Any, **fields: Any) -> None:
        super().__init__(*arguments, **fields)
        self.shortcoming = None

    def _parser(
        self, request: Request, chat: ChatRequest | None, tools: Mapping[str, Tool] | None
    ) -> AnswerParser:
        if request.grammar is not None:
            return super()._parser(request, chat, tools)
        ending = self.tokenizer.decode(request.prompt[-_PROMPT_END_TOKENS:], True)
        definitions = [tool.definition() for tool in (tools or {}).values()]
        parser = self.tokenizer.pretrained.get_response_parser(
            prefix=ending, tools=definitions or None
        )
        return _DescribedParser(parser, self.tokenizer, request.keeps_special_tokens)


class _DescribedParser:
    def __init__(self, parser: Any, tokenizer: Tokenizer, keeps_special_tokens: bool) -> None:
        self._parser, self._stream = parser, tokenizer.stream(keeps_special_tokens=True)
        skipped = {} if keeps_special_tokens else tokenizer.special_tokens
        self._special = {token: text for text, token in skipped.items()}
        self.in_content = True
        # The text of the open call, or None once the parser has given up.
        self._open_call: str | None = ""
        # The special tokens that the parser has been given and has not yet passed on or used.
        self._hidden: list[str] = []

    def add(self, token: int) -> list[ParsedEvent]:
        if token in self._special:
            self._hidden.append(self._special[token])
        return self._feed([*self._stream.add(token)])

    def finish(self, cut: bool) -> list[ParsedEvent]:
        return self._feed([*self._stream.rest(), None])

    def _feed(self, characters: list[Any]) -> list[ParsedEvent]:
        events: list[ParsedEvent] = []
        # One character at a time, so that a failure takes no other text with it.
        for character in characters:
            if self._open_call is None:
                events.append(ContentDelta(character or ""))
                continue
            try:
                found = self._parser.feed(character) if character else self._parser.finalize()[1]
                for event in found:
                    events += self._translated(event)
            except (ValueError, LookupError, TypeError):
                events.append(ContentDelta(self._open_call))
                self._open_call, self.in_content = None, True
        events = [self._without_special_tokens(event) for event in merged(events)]
        if self._open_call is None or any(getattr(event, "text", "") for event in events):
            self._hidden.clear()
        return [event for event in events if getattr(event, "text", True)]

    def _without_special_tokens(self, event: ParsedEvent) -> ParsedEvent:
        """Only a token that was generated is taken out, and not text that spells one."""
        if not isinstance(event, ContentDelta | ReasoningDelta):
            return event
        text = event.text
        for spelling in self._hidden:
            text = text.replace(spelling, "", 1)
        return type(event)(text)

    def _translated(self, event: dict[str, Any]) -> list[ParsedEvent]:
        text, closes = event.get("text", ""), event["type"] == "region_close"
        self.in_content = event["field"] == "content" or closes
        if event["field"] == "content":
            return [ContentDelta(text)]
        if event["field"] != "tool_calls":
            return [ReasoningDelta(text)]
        if not closes:
            self._open_call += text
            return []
        events: list[ParsedEvent] = []
        for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
            values = call["function"].get("arguments", {})
            arguments = values if isinstance(values, str) else to_json(values)
            events += [
                CallStart(call["function"]["name"]),
                ArgumentsDelta(arguments),
                CallEnd(True),
            ]
        self._open_call = ""
        return events
