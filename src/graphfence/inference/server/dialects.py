"""How a model writes tool calls and reasoning, which is learnt by trying its chat template."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.text.formats.harmony import Harmony, find_harmony
from graphfence.inference.text.tokenizer import Message, Tokenizer


@dataclass(frozen=True, slots=True)
class CallFormat:
    """Calls are `start`, then for each `before` name `between` arguments `after`, then `end`."""

    marker: str
    before: str
    between: str
    after: str
    # None: one call a turn.
    separator: str | None
    start: str = ""
    end: str = ""

    @property
    def bare(self) -> bool:
        """Whether a call can come without its marker."""
        return self.marker not in self.start + self.before

    def write(self, calls: Iterable[tuple[str, Any]]) -> str:
        each = (
            self.before + name + self.between + json.dumps(values, ensure_ascii=False) + self.after
            for name, values in calls
        )
        separator = "; " if self.separator is None else self.separator
        return self.start + separator.join(each) + self.end


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
HERMES = CallFormat("<tool_call>", f"<tool_call>\n{_NAME}", _ARGUMENTS, "}\n</tool_call>", "\n")
GRANITE_3 = CallFormat("<|tool_call|>", _NAME, _ARGUMENTS, "}", ", ", "<|tool_call|>[", "]")
MISTRAL_LIST = CallFormat("[TOOL_CALLS]", _NAME, _ARGUMENTS, "}", ", ", "[TOOL_CALLS][", "]")
MISTRAL = CallFormat("[TOOL_CALLS]", "[TOOL_CALLS]", "[ARGS]", "", "")
LLAMA_3 = CallFormat("<|python_tag|>", _NAME, '", "parameters": ', "}", None)
_FORMATS = (HERMES, GRANITE_3, MISTRAL_LIST, MISTRAL, LLAMA_3)
_THOUGHTS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


@dataclass(frozen=True, slots=True)
class Dialect:
    template: str
    # None: the template teaches the model a format that is not one of ours.
    calls: CallFormat | None
    shows_tools: bool
    shows_calls: bool
    # What opens and closes reasoning.
    thought: tuple[str, str] | None
    # The checkpoint's own description of its answers, where `calls` is None.
    response_template: dict[str, Any] | None
    # A format that is more than marks in a text. With it, `calls` and `thought` are None.
    harmony: Harmony | None = None


def find_dialect(tokenizer: Tokenizer) -> Dialect | None:
    """None without a chat template."""
    pretrained = tokenizer.pretrained
    if pretrained is None or not (template := str(pretrained.chat_template or "")):
        return None
    function = {
        "name": "offered_probe",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {}, "required": []},
    }
    called = {"name": "called_probe", "arguments": {"key": "value"}}
    call = {"id": "abcdef123", "type": "function", "function": called}
    turns: list[Message] = [
        {"role": "user", "content": "Hello."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    tools = [{"type": "function", "function": function}]
    offer = _tried(tokenizer, turns[:1], tools)
    answer = _tried(tokenizer, turns, tools).replace("[CALL_ID]abcdef123", "")
    shows_tools, shows_calls = "offered_probe" in offer, "called_probe" in answer
    if harmony := find_harmony(tokenizer):
        return Dialect(template, None, shows_tools, shows_calls, None, None, harmony)

    def fits(form: CallFormat) -> bool:
        if shows_calls:
            return _squeezed(f"{form.start}{form.before}called_probe{form.between}{{") in answer
        return form.marker in offer

    calls = next(filter(fits, _FORMATS), None if shows_tools else HERMES)
    known = template + "".join(pretrained.get_added_vocab())
    thought = next((pair for pair in _THOUGHTS if pair[1] in known), None)
    own = getattr(pretrained, "response_template", None) if calls is None else None
    return Dialect(template, calls, shows_tools, shows_calls, thought, own)


def spell_out(
    dialect: Dialect, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]
) -> list[Message]:
    """Writes into the messages' text what the template would drop: tools, calls and results."""
    form = dialect.calls or HERMES
    spelt: list[Message] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool" and not (dialect.shows_tools or dialect.shows_calls)
        if is_result:
            # Templates may require that turns alternate, so a run of results is one turn.
            earlier = spelt.pop()["content"] + "\n" if follows_result else ""
            text = f"{earlier}<tool_response>\n{message['content']}\n</tool_response>"
            message = {"role": "user", "content": text}
        elif "tool_calls" in message and not dialect.shows_calls:
            functions = [call["function"] for call in message["tool_calls"]]
            text = form.write((function["name"], function["arguments"]) for function in functions)
            message = {"role": message["role"], "content": f"{message['content']}\n{text}".lstrip()}
        spelt.append(message)
        follows_result = is_result
    if tools and not dialect.shows_tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = form.write([("NAME", {"PARAMETER": "VALUE"})])
        text = f"You can call these functions:\n{listed}\nTo call one, write:\n{example}\n\n"
        # Not a system message, which some templates refuse.
        spelt[0] = {**spelt[0], "content": text + spelt[0]["content"]}
    return spelt


def _tried(tokenizer: Tokenizer, messages: Sequence[Message], tools: list[Any]) -> str:
    try:
        return _squeezed(tokenizer.render(messages, {"tools": tools}))
    except InputError:
        return ""


def _squeezed(text: str) -> str:
    return "".join(text.split())
