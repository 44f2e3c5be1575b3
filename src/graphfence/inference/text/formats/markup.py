"""The chat formats in which an answer is one text, with markers around reasoning and calls.

They share everything but the syntax of a call, which is a `CallSyntax`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from graphfence.inference.scheduling.request import AnswerStart, Request
from graphfence.inference.text.chat import (
    ChatError,
    ChatRequest,
    Message,
    Tool,
    ToolCall,
    faults_of,
)
from graphfence.inference.text.events import (
    AnswerParser,
    ContentDelta,
    ParsedEvent,
    ReasoningDelta,
)
from graphfence.inference.text.formats.base import ChatFormat, enforced_parameters
from graphfence.inference.text.formats.reader import Parsing, Reader, Symbols
from graphfence.inference.text.grammar import ANY_TEXT, GrammarBuilder, either
from graphfence.inference.text.schemas import Schema
from graphfence.inference.text.template import ChatTemplate
from graphfence.inference.text.tokenizer import Tokenizer

TOOL_NAME = re.compile(r"[\w.:/-]{0,128}")
# Templates put no more than this between the opener of reasoning and a prefill.
_LAYOUT_CHARACTERS = 48


class CallSyntax(ABC):
    """How one family of models writes tool calls."""

    # The marker with which calls begin.
    opener: str
    # Other markers that are read as the opener, and never enforced.
    other_openers: tuple[str, ...] = ()
    # Whether an answer may also be a call with no marker at all.
    is_bare = False
    # The parts of the syntax that are single tokens in some tokenizers.
    markers: tuple[str, ...]
    # Markers at which the model waits for the results, and so ends its answer.
    end_markers: tuple[str, ...] = ()

    @abstractmethod
    def write(self, calls: Sequence[ToolCall]) -> str: ...

    @abstractmethod
    def read(self, reader: Reader, tools: Mapping[str, Tool] | None) -> Parsing[bool]:
        """Reads what follows the opener. It returns False, with no event, if that is no call."""

    @abstractmethod
    def grammar(
        self, builder: GrammarBuilder, tools: Sequence[tuple[Tool, Schema]], *, several: bool
    ) -> str:
        """The expression for what follows the opener, to the end of the last call."""


@dataclass(frozen=True, slots=True)
class ReasoningMarkers:
    opener: str
    closer: str
    # The parts of the two that are single tokens in some tokenizers.
    markers: tuple[str, ...]


class MarkupFormat(ChatFormat):
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        *,
        calls: CallSyntax,
        reasoning: ReasoningMarkers | None,
        is_native: bool = True,
    ) -> None:
        """`is_native` is False if the template teaches the model a syntax that is not `calls`.

        Then `calls` is used only where a call is forced.
        """
        markers = {*calls.markers, *(reasoning.markers if reasoning else ())}
        super().__init__(tokenizer, template, markers)
        self.calls, self.reasoning, self._is_native = calls, reasoning, is_native
        self.reasons, self.write_calls = reasoning is not None, calls.write
        added = tokenizer.added_tokens
        self._marker_tokens = {text: added[text] for text in sorted(markers) if text in added}
        self._symbols = Symbols(tokenizer, self._marker_tokens)
        forced = 'A named or "required" tool_choice is enforced'
        if not (template.shows_tools or template.tools_field):
            self.shortcoming = (
                "this model's chat template ignores tools, so they are listed in the first "
                "message, and tool calls that it writes in another format cannot be parsed. "
                f"{forced}"
            )
        elif not is_native:
            self.shortcoming = (
                f"this model's tool calls cannot be parsed, and come back as content. {forced}"
            )

    def constrain(self, request: Request, chat: ChatRequest, *, ignore_eos: bool) -> Request:
        added, ends = self.tokenizer.added_tokens, set(request.end_tokens)
        may_reason = self.reasoning is not None and request.answer_start != "content"
        if chat.callable_tools and not ignore_eos:
            ends |= {added[text] for text in self.calls.end_markers if text in added}
        if not self._constrains_calls(chat) and not (request.grammar and may_reason):
            # Stop strings do not see reasoning, but its closer as one asks for the reasoning alone.
            if self.reasoning and self.reasoning.closer in {*request.stop} & added.keys():
                ends.add(added[self.reasoning.closer])
            return replace(request, end_tokens=tuple(sorted(ends)))
        # An end token is masked until the grammar is complete, and the grammar needs the markers.
        request = replace(request, end_tokens=tuple(sorted(ends - {*self._marker_tokens.values()})))
        builder = GrammarBuilder(self._marker_tokens)
        content = request.grammar and builder.part(request.grammar)
        calls = None
        if self._constrains_calls(chat):
            with faults_of("tools"):
                calls = self._calls_grammar(builder, chat, has_schema=content is not None)
        answer = self._answer_grammar(builder, content, calls, forced=chat.forces_call)
        if may_reason:
            answer = self._with_reasoning(builder, answer, calls, request.answer_start or "fresh")
        return replace(request, grammar=builder.build(answer))

    def _constrains_calls(self, chat: ChatRequest) -> bool:
        if self._is_native or chat.forces_call:
            return chat.constrains_calls
        # Such a model is shown only the tools that it may call, so those need no grammar.
        return replace(chat, tools=chat.callable_tools).constrains_calls

    def _shown_tools(self, chat: ChatRequest) -> Sequence[Tool]:
        return super()._shown_tools(chat) if self._is_native else chat.callable_tools

    def _calls_grammar(self, builder: GrammarBuilder, chat: ChatRequest, has_schema: bool) -> str:
        if not (self._is_native or chat.forces_call):
            raise ChatError(
                "this model's own format of calls cannot be held to strict or response_format: "
                'leave them out, or make tool_choice "required"',
                "tools",
            )
        if self.calls.is_bare and has_schema and not chat.forces_call:
            reason = "this model's calls are plain JSON: send no response_format with them"
            raise ChatError(reason, "tools")
        tools = enforced_parameters(chat)
        return builder.rule(self.calls.grammar(builder, tools, several=chat.tool_choice.parallel))

    def _answer_grammar(
        self, builder: GrammarBuilder, content: str | None, calls: str | None, forced: bool
    ) -> str:
        """What follows the reasoning: the content, calls, or free text and then calls."""
        if calls is None:
            assert content is not None
            return content
        opener = self.calls.opener
        opened = calls if self.calls.is_bare else f"{builder.markup(opener)} {calls}"
        if forced:
            return opened
        if content is not None:
            return either(content, opened)
        if self.calls.is_bare:
            return either(r"/\s*[^{\s](?s:.*)/", opened)
        if opener in self._marker_tokens:
            return f"{ANY_TEXT} ({opened})?"
        prose = builder.terminal(builder.text_without(opener))
        return either(prose, f"{builder.text_until(opener)} {calls}")

    def _with_reasoning(
        self, builder: GrammarBuilder, answer: str, calls: str | None, start: AnswerStart
    ) -> str:
        assert self.reasoning is not None
        answer, closer = builder.rule(answer), self.reasoning.closer
        endings = [rf"{builder.text_until(closer)} /[ \n]{{1,4}}/? {answer}"]
        if calls is not None and {closer, self.calls.opener} <= self._marker_tokens.keys():
            endings += (
                [] if self.calls.is_bare else [f"{builder.text_until(self.calls.opener)} {calls}"]
            )
        if start == "reasoning":
            return either(*endings)
        # GLM writes a new line before it opens its reasoning.
        return either(answer, f'"\\n"? {builder.markup(self.reasoning.opener)} {either(*endings)}')

    def _parser(
        self, request: Request, chat: ChatRequest | None, tools: Mapping[str, Tool] | None
    ) -> AnswerParser:
        reads_calls = tools != {} and (self._is_native or bool(chat and chat.forces_call))
        symbols = self._symbols
        if request.keeps_special_tokens:
            symbols = Symbols(self.tokenizer, self._marker_tokens, keeps_special_tokens=True)
        return _MarkupParser(
            self.tokenizer,
            Reader(symbols),
            keeps_special_tokens=request.keeps_special_tokens,
            calls=self.calls if reads_calls else None,
            tools=tools,
            reasoning=self.reasoning,
            start=request.answer_start or "fresh",
            content_is_json=chat is not None and chat.response_schema is not None,
        )

    def _prefill_markers(self) -> Collection[str]:
        return self.reasoning.markers if self.reasoning else ()

    def _answer_start(self, rendered: str, prefill: Message | None) -> AnswerStart:
        """The users' text is hidden in `rendered`, so only the template or a prefill is found."""
        written = len(prefill.content) + len(prefill.reasoning) if prefill else 0
        has_content = prefill is not None and bool(prefill.content.strip())
        if self.reasoning is None:
            return "content" if has_content else "fresh"
        opener, closer = self.reasoning.opener, self.reasoning.closer
        if prefill is None:
            ending = rendered.rstrip()
            if ending.endswith(opener):
                return "reasoning"
            return "content" if ending.endswith(closer) else "fresh"
        ending = rendered[-written - _LAYOUT_CHARACTERS :]
        if ending.rfind(opener) > ending.rfind(closer):
            return "reasoning"
        return "content" if has_content or closer in ending else "fresh"


class _MarkupParser:
    """What looks like a call and is none stays text. Whitespace around a marker is layout."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        reader: Reader,
        *,
        calls: CallSyntax | None,
        tools: Mapping[str, Tool] | None,
        reasoning: ReasoningMarkers | None,
        start: AnswerStart,
        content_is_json: bool,
        keeps_special_tokens: bool,
    ) -> None:
        self._reader, self._calls, self._tools, self._reasoning = reader, calls, tools, reasoning
        self._openers = (calls.opener, *calls.other_openers) if calls else ()
        self._content_is_json = content_is_json
        self._stream = tokenizer.stream(keeps_special_tokens, continues=start != "fresh")
        self.in_content = start != "reasoning"
        self._has_content = False
        # What goes before the next content, if a call stands between it and earlier content.
        self._gap = ""
        self._parsing = self._parse(start)

    def add(self, token: int) -> list[ParsedEvent]:
        symbol = self._reader.symbols.of_token.get(token)
        if symbol is None:
            return self._feed(self._stream.add(token))
        return self._feed(self._stream.rest() + symbol)

    def finish(self, cut: bool) -> list[ParsedEvent]:
        self._reader.ended = True
        return self._feed(self._stream.rest())

    def _feed(self, text: str) -> list[ParsedEvent]:
        reader = self._reader
        reader.text += text
        reader.events = []
        next(self._parsing, None)
        return reader.events

    def _parse(self, start: AnswerStart) -> Parsing[None]:
        reader, markers = self._reader, self._reasoning
        if markers is not None and start == "fresh" and (yield from reader.take(markers.opener)):
            yield from reader.skip_space()
            start = "reasoning"
        called = start == "reasoning" and (yield from self._read_reasoning())
        calls = self._calls
        if calls is not None and calls.is_bare and not called:
            position = reader.position
            is_object = yield from reader.take("{")
            reader.position = position
            called = bool(is_object) and (yield from self._read_calls())
        if self._content_is_json and not called:
            yield from reader.skip_space()
            position = reader.position
            if not ((yield from reader.take(*self._openers)) and (yield from self._read_calls())):
                # A marker in one of the JSON's strings is no call.
                reader.position, self._openers = position, ()
        self.in_content = True
        yield from self._read_content()

    def _read_reasoning(self) -> Parsing[bool]:
        """Returns whether a call ended it."""
        assert self._reasoning is not None
        reader, closer = self._reader, self._reasoning.closer
        self.in_content = False
        openers, begun = self._openers, False

        def add(text: str) -> None:
            nonlocal begun
            if text := text if begun else text.lstrip("\n"):
                begun = True
                reader.events.append(ReasoningDelta(text))

        def add_and_forget(text: str) -> None:
            add(text)
            reader.forget_read_text()

        while found := (yield from reader.until((closer, *openers), add_and_forget, trims=True)):
            if found == closer:
                yield from reader.take(closer)
                yield from reader.skip_space()
                return False
            # A model may draft a call while it reasons. Only the rest of the answer tells.
            position, space = reader.position, reader.trimmed
            is_closed_later = yield from reader.until((closer,), lambda text: None)
            reader.position = position
            yield from reader.take(found)
            if not is_closed_later and (yield from self._read_calls()):
                return True
            add(space + reader.symbols.decode(reader.symbols.encode(found)))
            openers = () if is_closed_later else openers
        return False

    def _read_content(self) -> Parsing[None]:
        reader = self._reader

        def add(text: str) -> None:
            reader.events.append(ContentDelta(self._gap + text))
            self._has_content, self._gap = True, ""
            reader.forget_read_text()

        while opener := (yield from reader.until(self._openers, add, trims=True)):
            space = reader.trimmed
            yield from reader.take(opener)
            if not (yield from self._read_calls()):
                shown = reader.symbols.decode(reader.symbols.encode(opener))
                if text := ("" if self._gap else space) + shown:
                    add(text)

    def _read_calls(self) -> Parsing[bool]:
        """Reads the calls after an opener. If there are none, it reads nothing."""
        assert self._calls is not None
        reader, position = self._reader, self._reader.position
        was_in_content, self.in_content = self.in_content, False
        if not (yield from self._calls.read(reader, self._tools)):
            reader.position, self.in_content = position, was_in_content
            return False
        self._gap, self.in_content = "\n" if self._has_content else "", True
        yield from reader.skip_space()
        reader.forget_read_text()
        return True
