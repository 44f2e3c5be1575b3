"""Tool calls whose arguments are a JSON object.

<tool_call>{"name": NAME, "arguments": {...}}</tool_call>    Hermes, Qwen 2.5 and 3, Granite 4
<|tool_call|>[{"name": NAME, "arguments": {...}}]            Granite 3, Phi-4-mini
[TOOL_CALLS][{"name": NAME, "arguments": {...}}]             Mistral 7B and Nemo
[TOOL_CALLS]NAME[ARGS]{...}                                  later Mistral models
{"name": NAME, "parameters": {...}}                          Llama 3
<tool call begin>NAME<tool sep>{...}<tool call end>          DeepSeek, in its own tokens
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from graphfence.inference.text.chat import Tool, ToolCall
from graphfence.inference.text.formats.markup import TOOL_NAME, CallSyntax
from graphfence.inference.text.formats.reader import Parsing, Reader, Sink
from graphfence.inference.text.grammar import GrammarBuilder, either
from graphfence.inference.text.schemas import Schema

# Outside a string, a tag or a marker token ends an object that the model has left open.
_STRUCTURE = re.compile('\\\\.?|["{}<\ud800-\udfff]', re.DOTALL)
_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '


@dataclass(frozen=True)
class JsonCalls(CallSyntax):
    """Calls are `start`, then for each `before` NAME `between` ARGUMENTS `after`, then `end`."""

    opener: str
    markers: tuple[str, ...]
    before: str = _NAME
    between: str = _ARGUMENTS
    after: str = "}"
    separator: str = ", "
    start: str = ""
    end: str = ""
    other_openers: tuple[str, ...] = ()
    is_bare: bool = False

    def write(self, calls: Sequence[ToolCall]) -> str:
        written = (
            f"{self.before}{call.name}{self.between}"
            f"{json.dumps(call.arguments, ensure_ascii=False)}{self.after}"
            for call in calls
        )
        return self.start + self.separator.join(written) + self.end

    def grammar(
        self, builder: GrammarBuilder, tools: Sequence[tuple[Tool, Schema]], *, several: bool
    ) -> str:
        named = (
            f"{builder.text(tool.name)} {builder.markup(self.between)} "
            + builder.json(schema, strict=tool.strict)
            for tool, schema in tools
        )
        call = builder.rule(f"{either(*named)} {builder.markup(self.after)}")
        first = builder.markup((self.start + self.before).removeprefix(self.opener))
        # Llama 3 is trained on one call a turn.
        more = f"({builder.markup(self.separator + self.before)} {call})*"
        return f"{first} {call} {more * (several and not self.is_bare)} {builder.markup(self.end)}"

    def read(self, reader: Reader, tools: Mapping[str, Tool] | None) -> Parsing[bool]:
        yield from reader.take_all(self.start.removeprefix(self.opener))
        called = False
        while True:
            position = reader.position
            if called:
                yield from reader.take(",", ";")
            if not (yield from self._read_call(reader, tools, is_first=not called)):
                reader.position = position
                break
            called = True
        if called:
            for closer in _closers(self.after.removeprefix("}") + self.end, self.markers):
                yield from reader.take(closer)
        return called

    def _read_call(
        self, reader: Reader, tools: Mapping[str, Tool] | None, is_first: bool
    ) -> Parsing[bool]:
        if _NAME not in self.before:
            return (yield from self._read_named(reader, is_first))
        yield from reader.skip_space()
        start = reader.position

        def is_tool(name: object) -> bool:
            # With no marker, only the name tells a call from an answer in JSON.
            return (
                bool(name) and isinstance(name, str) and (not self.is_bare or name in (tools or ()))
            )

        if (yield from reader.take_all('{ "name" : "')):
            name = yield from reader.match(TOOL_NAME)
            if (
                is_tool(name)
                and (yield from reader.take_all('" ,'))
                and (yield from reader.take('"arguments"', '"parameters"'))
                and (yield from reader.take(":"))
                and (yield from _read_arguments(reader, name))
            ):
                # Further fields, such as an id.
                if (yield from reader.take(",")):
                    yield from _read_object(reader, lambda text: None, depth=1)
                else:
                    yield from reader.take("}")
                return True
        # The fields may be in another order, or there may be no arguments.
        reader.position, pieces = start, list[str]()
        if (yield from reader.peek()) != "{" or not (
            yield from _read_object(reader, pieces.append)
        ):
            return False
        try:
            call = json.loads("".join(pieces))
        except (ValueError, RecursionError):
            return False
        if not is_tool(call.get("name")):
            return False
        values = call.get("arguments", call.get("parameters", {}))
        reader.start_call(call["name"])
        reader.add_arguments(
            values if isinstance(values, str) else json.dumps(values, ensure_ascii=False)
        )
        reader.end_call(complete=True)
        return True

    def _read_named(self, reader: Reader, is_first: bool) -> Parsing[bool]:
        """Reads a call whose name stands outside the JSON."""
        before = self.before.removeprefix(self.opener) if is_first else self.before
        if not (yield from reader.take_all(before)):
            return False
        yield from reader.skip_space()
        name = yield from reader.match(TOOL_NAME)
        if (yield from reader.take("[CALL_ID]")):
            yield from reader.match(TOOL_NAME)
        if not (name and (yield from reader.take_all(self.between))):
            return False
        if not (yield from _read_arguments(reader, name)):
            return False
        yield from reader.take_all(self.after)
        return True


def _closers(markup: str, markers: Sequence[str]) -> list[str]:
    """Splits closing markup into its parts, any of which a model may leave out."""
    return re.findall("|".join([*map(re.escape, markers), r"\]"]), markup)


def _read_arguments(reader: Reader, name: str) -> Parsing[bool]:
    """Passes on the arguments as the model writes them, if an object comes next."""
    yield from reader.skip_space()
    if (yield from reader.peek()) != "{":
        return False
    reader.start_call(name)
    reader.end_call(complete=(yield from _read_object(reader, reader.add_arguments)))
    return True


def _read_object(reader: Reader, sink: Sink, depth: int = 0) -> Parsing[bool]:
    """Reads to the brace that closes a JSON object, and returns whether that came."""
    in_string = False
    while (yield from reader.peek()):
        end, outcome = len(reader.text), None
        for found in _STRUCTURE.finditer(reader.text, reader.position):
            mark = found[0]
            if mark == "\\" and not reader.ended:
                end = found.start()
            elif mark == '"':
                in_string = not in_string
            elif not in_string and mark[0] != "\\":
                depth += {"{": 1, "}": -1}.get(mark, 0)
                if mark not in "{}" or depth == 0:
                    outcome = mark == "}"
                    end = found.end() if outcome else found.start()
                    break
        text, reader.position = reader.text[reader.position : end], end
        if text := reader.symbols.decode(text):
            sink(text)
        if outcome is not None:
            return outcome
        if not reader.ended:
            yield
    return False


HERMES = JsonCalls(
    opener="<tool_call>",
    markers=("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
    before=f"<tool_call>\n{_NAME}",
    after="}\n</tool_call>",
    separator="\n",
)
GRANITE_3 = JsonCalls("<|tool_call|>", ("<|tool_call|>",), start="<|tool_call|>[", end="]")
PHI_4_MINI = replace(
    GRANITE_3,
    markers=("<|tool_call|>", "<|/tool_call|>", "<|tool_response|>"),
    end="]<|/tool_call|>",
    other_openers=("functools",),
)
MISTRAL_LIST = JsonCalls("[TOOL_CALLS]", ("[TOOL_CALLS]",), start="[TOOL_CALLS][", end="]")
MISTRAL = JsonCalls(
    opener="[TOOL_CALLS]",
    markers=("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    before="[TOOL_CALLS]",
    between="[ARGS]",
    after="",
    separator="",
)
LLAMA_3 = JsonCalls(
    opener="<|python_tag|>",
    markers=("<|python_tag|>",),
    between='", "parameters": ',
    separator="; ",
    is_bare=True,
)


def _deepseek(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_BEGIN_ALL, _BEGIN, _SEPARATOR, _END, _END_ALL = _DEEPSEEK_MARKERS = tuple(
    _deepseek(f"tool {words}")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)
DEEPSEEK_V3_1 = JsonCalls(
    opener=_BEGIN_ALL,
    markers=_DEEPSEEK_MARKERS,
    before=_BEGIN,
    between=_SEPARATOR,
    after=_END,
    separator="",
    start=_BEGIN_ALL,
    end=_END_ALL,
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V3_1,
    before=f"{_BEGIN}function{_SEPARATOR}",
    between="\n```json\n",
    after=f"\n```{_END}",
    separator="\n",
)
