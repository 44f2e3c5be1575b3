"""Tool calls that are written as calls in Python, with keyword arguments.

    <function_calls>NAME(KEY=VALUE, KEY=VALUE)</function_calls>    OLMo 3, one call a line
    <|tool_call_start|>[NAME(KEY=VALUE)]<|tool_call_end|>          LFM2

A value is a literal of JSON or of Python.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphfence.inference.text.chat import Tool, ToolCall
from graphfence.inference.text.formats import parameters
from graphfence.inference.text.formats.markup import TOOL_NAME, CallSyntax
from graphfence.inference.text.formats.parameters import NOT_A_VALUE, ArgumentWriter
from graphfence.inference.text.formats.reader import Parsing, Reader
from graphfence.inference.text.grammar import GrammarBuilder, either
from graphfence.inference.text.schemas import Schema, resolved, schema_grammar, standalone

_KEY = re.compile("[^=(),\n\ud800-\udfff]{0,256}")
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/"""


@dataclass(frozen=True)
class PythonCalls(CallSyntax):
    """Calls are the opener, `start`, the calls with `separator` between them, `end`, `closer`."""

    opener: str
    closer: str
    separator: str
    markers: tuple[str, ...]
    start: str = ""
    end: str = ""

    def write(self, calls: Sequence[ToolCall]) -> str:
        def written(call: ToolCall) -> str:
            pairs = (f"{key}={parameters.to_json(value)}" for key, value in call.arguments.items())
            return f"{call.name}({', '.join(pairs)})"

        body = self.separator.join(map(written, calls))
        return f"{self.opener}{self.start}{body}{self.end}{self.closer}"

    def read(self, reader: Reader, tools: Mapping[str, Tool] | None) -> Parsing[bool]:
        yield from reader.take("[")
        called = False
        while True:
            position = reader.position
            yield from reader.take(",")
            yield from reader.skip_space()
            name = yield from reader.match(TOOL_NAME)
            if not (name and (yield from reader.take("(", after_space=False))):
                reader.position = position
                break
            called, writer = True, ArgumentWriter(reader, name)
            writer.end(complete=(yield from _read_arguments(reader, writer)))
        if called:
            yield from reader.take("]")
            yield from reader.take(self.closer)
        return called

    def grammar(
        self, builder: GrammarBuilder, tools: Sequence[tuple[Tool, Schema]], *, several: bool
    ) -> str:
        named = (
            f'{builder.text(tool.name)} "(" {_arguments_grammar(builder, schema, tool.strict)} ")"'
            for tool, schema in tools
        )
        call = builder.rule(either(*named))
        more = f"({builder.text(self.separator)} {call})*" if several else ""
        return f"{builder.text(self.start)} {call} {more} {builder.markup(self.end + self.closer)}"


def _arguments_grammar(builder: GrammarBuilder, root: Schema, strict: bool) -> str:
    # This refuses what would be refused in JSON too.
    schema_grammar(root, strict=strict)

    def member(key: str | None, schema: Any) -> str:
        name = parameters.ANY_KEY if key is None else builder.text(key)
        value = standalone(schema if isinstance(schema, Mapping) else {}, root)
        spellings = [builder.json(value, strict=strict)]
        found = parameters.branches(schema, root)
        spellings += parameters.python_spellings(found)
        spellings += [_SINGLE_QUOTED] * parameters.takes_any_text(found)
        return f'{name} "=" {either(*spellings)}'

    return parameters.members(builder, resolved(root, root), member, separator=", ", strict=strict)


def _read_arguments(reader: Reader, writer: ArgumentWriter) -> Parsing[bool]:
    """Reads to the closing parenthesis, and returns whether all before it was arguments."""
    while not (yield from reader.take(")")):
        position = reader.position
        key = (yield from reader.match(_KEY)).strip()
        if not (key and (yield from reader.take("="))):
            reader.position = position
            return False
        writer.key(key)
        text = yield from _read_value(reader)
        if not (yield from reader.peek()):
            reader.add_arguments(text)
            return False
        value = parameters.literal(text)
        writer.value(text.strip() if value is NOT_A_VALUE else value)
        yield from reader.take(",")
    return True


def _read_value(reader: Reader) -> Parsing[str]:
    """Reads to the next comma or closing parenthesis that is outside brackets and strings."""
    start, depth, quote, is_escaped = reader.position, 0, "", False
    while character := (yield from reader.peek()):
        if is_escaped:
            is_escaped = False
        elif quote:
            is_escaped, quote = character == "\\", "" if character == quote else quote
        elif character in "\"'":
            quote = character
        elif depth == 0 and character in ",)":
            break
        else:
            depth += (character in "([{") - (character in ")]}")
        reader.position += 1
    return reader.symbols.decode(reader.text[start : reader.position])


OLMO_3 = PythonCalls(
    opener="<function_calls>",
    closer="</function_calls>",
    separator="\n",
    markers=("<function_calls>", "</function_calls>", "<functions>", "</functions>"),
)
LFM_2 = PythonCalls(
    opener="<|tool_call_start|>",
    closer="<|tool_call_end|>",
    separator=", ",
    markers=("<|tool_call_start|>", "<|tool_call_end|>"),
    start="[",
    end="]",
)
