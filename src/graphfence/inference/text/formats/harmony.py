"""gpt-oss's harmony format, in which an answer is a run of messages, each on a channel.

    <|start|>assistant<|channel|>analysis<|message|>Reasoning.<|end|>
    <|start|>assistant<|channel|>final<|message|>The answer.<|return|>
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{}<|call|>

The prompt ends with the first `<|start|>assistant`. A recipient may also stand before the channel.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from graphfence.errors import InputError
from graphfence.inference.scheduling.request import Request
from graphfence.inference.text.grammar import joined_grammar
from graphfence.inference.text.tokenizer import Tokenizer

_MARKS = ("start", "channel", "constrain", "message", "end", "return", "call")
_ROLE, _FUNCTIONS = "assistant", "functions."
_CHANNEL, _RECIPIENT = re.compile(r"<\|channel\|>\s*(\w+)"), re.compile(r"to=([^\s<]+)")


@dataclass(frozen=True, slots=True)
class Harmony:
    tokenizer: Tokenizer
    # The token of each mark, such as "end" for <|end|>.
    marks: Mapping[str, int]

    def request(
        self,
        request: Request,
        ignore_eos: bool = False,
        arguments: Mapping[str, str] | None = None,
        forced: bool = False,
    ) -> Request:
        """With the format's end tokens, and with its grammar moved to the final message.

        `arguments` has the grammar of each function, if calls are held to one.
        """
        marks, ends = self.marks, set(request.end_tokens)
        if not ignore_eos:
            # Some generation configs lack <|call|>, and the model would make up the call's result.
            ends |= {marks["return"], marks["call"]}
        grammar = request.grammar
        if grammar is not None or arguments:
            opened = Channels(self, request.prompt)
            if opened.header == _ROLE:
                grammar = self._grammar(grammar, arguments or {}, forced)
                # An end token is masked until the grammar is complete, and it needs these.
                ends -= {marks[name] for name in _MARKS if name not in ("return", "call")}
            elif arguments or opened.channel != "final":
                raise InputError("the prompt ends inside a message, where this cannot be enforced")
        return replace(request, end_tokens=tuple(sorted(ends)), grammar=grammar)

    def _grammar(self, answer: str | None, arguments: Mapping[str, str], forced: bool) -> str:
        """The model may reason first, in one message."""
        start, channel, constrain, message, end = (f"<[{self.marks[n]}]>" for n in _MARKS[:5])
        parts = {f"arguments{index}": each for index, each in enumerate(arguments.values())}
        calls = [
            f'({channel} "commentary" {to} | {to} {channel} "commentary") typed? {message} @{part}'
            for name, part in zip(arguments, parts, strict=True)
            for to in [json.dumps(f" to={_FUNCTIONS}{name}")]
        ]
        if not forced and answer is not None:
            parts["answer"] = answer
            calls.append(f'{channel} "final" typed? {message} @answer')
        elif not forced:
            calls = [f'({channel} "commentary" aside)? ({" | ".join(calls)})']
            calls.append(f'{channel} "final" typed? {message} TEXT')
        rules = {
            "start": f'({channel} "analysis" aside)? ({" | ".join(calls)})',
            "aside": f'{message} TEXT {end} {start} "{_ROLE}"',
            "typed": f'" json" | " "? {constrain} "json"',
            "TEXT": "/(?s:.*)/",
        }
        return joined_grammar(rules, parts)


def find_harmony(tokenizer: Tokenizer | None) -> Harmony | None:
    """If the tokenizer has the format's marks, and its template writes messages with them."""
    if tokenizer is None or tokenizer.pretrained is None:
        return None
    added = tokenizer.pretrained.get_added_vocab()
    if not all(f"<|{name}|>" in added for name in _MARKS):
        return None
    try:
        prompt = tokenizer.render([{"role": "user", "content": "Hello."}], {})
    except InputError:
        return None
    if "<|start|>user<|message|>" not in prompt:
        return None
    return Harmony(tokenizer, {name: added[f"<|{name}|>"] for name in _MARKS})


@dataclass(slots=True)
class ToolCall:
    name: str
    arguments: str = ""


class Channels:
    """A `TextStream` whose text is only what the user is to see, so stop strings see only that.

    `reasoning` and `calls` only grow, and any thread may read them. Marks are told by their tokens,
    so a message that spells one out keeps it. What is sent to no function is read by its channel.
    """

    def __init__(
        self, harmony: Harmony, prompt: Sequence[int], functions: Collection[str] = ()
    ) -> None:
        self.reasoning = ""
        self.calls: list[ToolCall] = []
        # What has come of a header, or else the channel of the message that is open.
        self.header: str | None = ""
        self.channel: str | None = None
        self._tokenizer, self._text = harmony.tokenizer, harmony.tokenizer.stream()
        self._marks = {token: name for name, token in harmony.marks.items()}
        self._functions: Collection[str] = ()
        self._call: ToolCall | None = None
        self._has_content = self._has_text = False
        starts = (at for at in reversed(range(len(prompt))) if prompt[at] == harmony.marks["start"])
        for token in prompt[next(starts, len(prompt)) :]:
            self.add(token)
        self.reasoning, self._functions, self._has_content = "", functions, False

    def add(self, token: int) -> str:
        if (mark := self._marks.get(token)) is None:
            return self._route(self._text.add(token))
        shown, self._text = self.rest(), self._tokenizer.stream()
        if mark == "message" and self.header is not None:
            self._open(self.header)
        elif mark == "channel" or (mark == "constrain" and self.header is not None):
            self.header, self.channel = f"{self.header or ''}<|{mark}|>", None
        elif mark not in ("message", "constrain"):
            self.header, self.channel = "", None
        return shown

    def rest(self) -> str:
        return self._route(self._text.rest())

    def _open(self, header: str) -> None:
        channel, recipient = _CHANNEL.search(header), _RECIPIENT.search(header)
        self.header, self.channel = None, channel[1] if channel else "final"
        self._call, self._has_text = None, False
        to = recipient[1] if recipient else ""
        if to in self._functions or (self._functions and to.startswith(_FUNCTIONS)):
            self._call = ToolCall(to.removeprefix(_FUNCTIONS))
            self.calls.append(self._call)

    def _route(self, text: str) -> str:
        if self.header is not None:
            self.header += text
            if _may_be_header(self.header):
                return ""
            # The model has left the format, and what it writes is not to be lost.
            text = self.header.removeprefix(_ROLE)
            self._open("")
        if not text:
            return ""
        gap, self._has_text = "" if self._has_text else "\n", True
        if self._call is not None:
            self._call.arguments += text
        elif self.channel == "analysis":
            self.reasoning += gap + text if self.reasoning else text
        else:
            text, self._has_content = gap + text if self._has_content else text, True
            return text
        return ""


def _may_be_header(text: str) -> bool:
    rest = text.removeprefix(_ROLE).lstrip()
    starts = ("to=", "<|channel|>", "<|constrain|>")
    return _ROLE.startswith(text) or "to=".startswith(rest) or rest.startswith(starts)
