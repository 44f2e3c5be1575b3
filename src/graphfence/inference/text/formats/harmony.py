"""gpt-oss's harmony format, in which an answer is a run of messages, each on a channel.

    <|start|>assistant<|channel|>analysis<|message|>Reasoning.<|end|>
    <|start|>assistant<|channel|>final<|message|>The answer.<|return|>
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{}<|call|>

The prompt ends with the first `<|start|>assistant`. A recipient may also stand before the channel.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from graphfence.inference.scheduling.request import Request
from graphfence.inference.text.chat import ChatError, ChatRequest, Message, Tool, faults_of
from graphfence.inference.text.control_tokens import Shield
from graphfence.inference.text.events import (
    AnswerParser,
    ArgumentsDelta,
    CallEnd,
    CallStart,
    ContentDelta,
    ParsedEvent,
    ReasoningDelta,
)
from graphfence.inference.text.formats.base import ChatFormat, enforced_parameters
from graphfence.inference.text.grammar import ANY_TEXT, GrammarBuilder, either
from graphfence.inference.text.rewrites import Messages
from graphfence.inference.text.template import ChatTemplate
from graphfence.inference.text.tokenizer import Tokenizer

_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END, _RETURN, _CALL = _MARKERS = tuple(
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "return", "call")
)
_ROLE, _FUNCTIONS = "assistant", "functions."
_CHANNEL_NAME, _RECIPIENT = re.compile(r"<\|channel\|>\s*(\w+)"), re.compile(r"to=([^\s<]+)")


def speaks_harmony(tokenizer: Tokenizer, template: ChatTemplate) -> bool:
    """Whether the tokenizer has the format's markers, and the template writes turns with them."""
    has_markers = all(marker in tokenizer.added_tokens for marker in _MARKERS)
    return has_markers and f"{_START}user{_MESSAGE}" in template.plain_turns


class HarmonyFormat(ChatFormat):
    reasons = True
    effort_levels = ("low", "medium", "high")

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        # These markers make turns, so no message may write them.
        super().__init__(tokenizer, template, markers=(), turn_markers=_MARKERS)
        self._tokens = {marker: tokenizer.added_tokens[marker] for marker in _MARKERS}

    def constrain(self, request: Request, chat: ChatRequest, *, ignore_eos: bool) -> Request:
        tokens, ends = self._tokens, set(request.end_tokens)
        if not ignore_eos:
            # Some generation configs lack <|call|>, and the model would make up the call's result.
            ends |= {tokens[_RETURN], tokens[_CALL]}
        grammar = request.grammar
        if grammar is not None or chat.constrains_calls:
            opened = _HarmonyParser(self.tokenizer, tokens, request.prompt, functions=())
            if opened.header == _ROLE:
                with faults_of("tools"):
                    grammar = self._grammar(grammar, chat)
                # An end token is masked until the grammar is complete, and it needs these.
                ends -= {tokens[marker] for marker in _MARKERS if marker not in (_RETURN, _CALL)}
            elif chat.constrains_calls or opened.channel != "final":
                raise ChatError(
                    "the prompt ends inside a message, where this cannot be enforced",
                    "tools" if chat.constrains_calls else "response_schema",
                )
        return replace(request, end_tokens=tuple(sorted(ends)), grammar=grammar)

    def _grammar(self, content: str | None, chat: ChatRequest) -> str:
        """The model may reason first, in one message."""
        builder = GrammarBuilder(self._tokens)
        markup = builder.markup
        aside = builder.rule(f"{markup(_MESSAGE)} {ANY_TEXT} {markup(_END + _START + _ROLE)}")
        json_type = either('" json"', f'" "? {markup(_CONSTRAIN + "json")}')
        body = builder.rule(f"{json_type}? {markup(_MESSAGE)}")
        commentary, final = markup(f"{_CHANNEL}commentary"), markup(f"{_CHANNEL}final")
        answers = []
        for tool, schema in enforced_parameters(chat):
            recipient = builder.text(f" to={_FUNCTIONS}{tool.name}")
            header = either(f"{commentary} {recipient}", f"{recipient} {commentary}")
            answers.append(f"{header} {body} {builder.json(schema, strict=tool.strict)}")
        if content is not None and not chat.forces_call:
            answers.append(f"{final} {body} {builder.part(content)}")
        elif not chat.forces_call:
            answers = [f"({commentary} {aside})? {either(*answers)}", f"{final} {body} {ANY_TEXT}"]
        return builder.build(f"({markup(_CHANNEL + 'analysis')} {aside})? {either(*answers)}")

    def _parser(
        self, request: Request, chat: ChatRequest | None, tools: Mapping[str, Tool] | None
    ) -> AnswerParser:
        return _HarmonyParser(
            self.tokenizer,
            self._tokens,
            request.prompt,
            functions=tools,
            keeps_special_tokens=request.keeps_special_tokens,
        )

    def _shown_tools(self, chat: ChatRequest) -> Sequence[Tool]:
        if chat.callable_tools and not self.template.shows_tools:
            raise ChatError(
                "this model's chat template does not show them: leave them out", "tools"
            )
        return super()._shown_tools(chat)

    def _prepared(self, messages: Messages) -> Messages:
        """Keeps the text beside a call, which the template takes for reasoning.

        It refuses such text together with reasoning, and drops both once an answer has followed.
        """
        answers = [n for n, each in enumerate(messages) if each.role == _ROLE and not each.calls]
        answered = answers[-1] if answers else -1
        turns: list[Message] = []
        open_calls: list[str] = []
        for number, message in enumerate(messages):
            if message.role != "tool":
                open_calls = [call.id for call in message.calls]
            elif not open_calls:
                raise ChatError("a tool's result does not follow its call")
            elif len(set(open_calls)) > 1 and message.call_id not in ("", *open_calls):
                raise ChatError("a tool_call_id is not that of a call just before it")
            if not (message.calls and message.content):
                turns.append(message)
            elif number < answered:
                turns += [Message(_ROLE, message.content), replace(message, content="")]
            elif message.reasoning:
                said = f"{message.reasoning}\n{message.content}"
                turns.append(replace(message, content="", reasoning=said))
            else:
                turns.append(message)
        return turns

    def _with_response_schema(self, rendered: str, chat: ChatRequest, shield: Shield) -> str:
        """Harmony's place for the schema is the end of the developer message."""
        if (wanted := chat.response_schema) is None:
            return rendered
        description = f"// {wanted.description}\n" if wanted.description else ""
        schema = json.dumps(wanted.schema, ensure_ascii=False, separators=(",", ":"))
        section = shield.hide(f"# Response Formats\n\n## {wanted.name}\n\n{description}{schema}")
        header = f"{_START}developer{_MESSAGE}"
        before, found, after = rendered.partition(header)
        if found:
            text, _, after = after.partition(_END)
            return f"{before}{header}{text.rstrip()}\n\n{section}{_END}{after}"
        is_after_system = rendered.startswith(f"{_START}system")
        at = rendered.index(_END) + len(_END) if is_after_system else 0
        return f"{rendered[:at]}{header}{section}{_END}{rendered[at:]}"


class _HarmonyParser:
    """A message to no function is read by its channel. `functions` of None allows any name."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        tokens: Mapping[str, int],
        prompt: Sequence[int],
        functions: Collection[str] | None,
        keeps_special_tokens: bool = False,
    ) -> None:
        # What has come of a header, or else the channel of the message that is open.
        self.header: str | None = ""
        self.channel: str | None = None
        self._stream = tokenizer.stream(keeps_special_tokens)
        self._markers = {token: marker for marker, token in tokens.items()}
        self._functions: Collection[str] | None = ()
        self._events: list[ParsedEvent] = []
        self._in_call = self._message_has_text = False
        # The kinds of text that earlier messages have had. A new line goes between messages.
        self._written: set[type] = set()
        starts = (at for at in reversed(range(len(prompt))) if prompt[at] == tokens[_START])
        for token in prompt[next(starts, len(prompt)) :]:
            self.add(token)
        self._functions, self._written = functions, set()

    @property
    def in_content(self) -> bool:
        return self.header is None and not self._in_call and self.channel != "analysis"

    def add(self, token: int) -> list[ParsedEvent]:
        self._events = []
        if (marker := self._markers.get(token)) is None:
            self._route(self._stream.add(token))
            return self._events
        self._route(self._stream.rest())
        if marker == _MESSAGE and self.header is not None:
            self._open(self.header)
        elif marker == _CHANNEL or (marker == _CONSTRAIN and self.header is not None):
            self._close(header=f"{self.header or ''}{marker}")
        elif marker not in (_MESSAGE, _CONSTRAIN):
            self._close(header="")
        return self._events

    def finish(self, cut: bool) -> list[ParsedEvent]:
        self._events = []
        self._route(self._stream.rest())
        self._close(header="", complete=not cut)
        return self._events

    def _open(self, header: str) -> None:
        channel, recipient = _CHANNEL_NAME.search(header), _RECIPIENT.search(header)
        self.header, self.channel = None, channel[1] if channel else "final"
        self._message_has_text, self._arguments = False, list[str]()
        to, functions = recipient[1] if recipient else "", self._functions
        takes_calls = functions is None or bool(functions)
        self._in_call = to in (functions or ()) or (takes_calls and to.startswith(_FUNCTIONS))
        if self._in_call:
            self._events.append(CallStart(to.removeprefix(_FUNCTIONS)))

    def _close(self, header: str, complete: bool = True) -> None:
        if self._in_call:
            self._events.append(CallEnd(complete and not _is_cut_json("".join(self._arguments))))
        self.header, self.channel, self._in_call = header, None, False

    def _route(self, text: str) -> None:
        if self.header is not None:
            self.header += text
            if _may_be_header(self.header):
                return
            # The model has left the format, and what it writes must not be lost.
            text = self.header.removeprefix(_ROLE)
            self._open("")
        if not text:
            return
        if self._in_call:
            self._arguments.append(text)
            self._events.append(ArgumentsDelta(text))
            return
        kind = ReasoningDelta if self.channel == "analysis" else ContentDelta
        gap = "\n" if kind in self._written and not self._message_has_text else ""
        self._written.add(kind)
        self._message_has_text = True
        self._events.append(kind(gap + text))


def _may_be_header(text: str) -> bool:
    rest = text.removeprefix(_ROLE).lstrip()
    starts = ("to=", _CHANNEL, _CONSTRAIN)
    return _ROLE.startswith(text) or "to=".startswith(rest) or rest.startswith(starts)


def _is_cut_json(text: str) -> bool:
    """Whether the text opens a JSON object and does not close it."""
    outside_strings = re.sub(r'"(?:[^"\\]|\\.)*+"?', "", text, flags=re.DOTALL)
    return text.lstrip().startswith("{") and outside_strings.count("{") > outside_strings.count("}")
