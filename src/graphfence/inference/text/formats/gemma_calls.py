"""Gemma 4's tool calls. They are like JSON, with bare keys, sorted, and a token for a quote.

<|tool_call>call:NAME{count:2,place:{name:<|"|>Hull<|"|>}}<tool_call|>
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from graphfence.inference.text.chat import Tool, ToolCall
from graphfence.inference.text.formats import parameters
from graphfence.inference.text.formats.markup import TOOL_NAME, CallSyntax
from graphfence.inference.text.formats.parameters import NOT_A_VALUE, to_json
from graphfence.inference.text.formats.reader import Parsing, Reader
from graphfence.inference.text.grammar import GrammarBuilder, either
from graphfence.inference.text.schemas import (
    MAX_SCHEMA_DEPTH,
    Schema,
    schema_grammar,
    standalone,
)

_OPENER, _CLOSER, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_KEY = re.compile("[^:,{}<\ud800-\udfff]{0,256}")
_SCALAR = re.compile("[^,\\]}<\ud800-\udfff]*")


class GemmaCalls(CallSyntax):
    opener = _OPENER
    markers = (_OPENER, _CLOSER, _QUOTE)
    end_markers = ("<|tool_response>",)

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "".join(
            f"{_OPENER}call:{call.name}{_written(call.arguments)}{_CLOSER}" for call in calls
        )

    def read(self, reader: Reader, tools: Mapping[str, Tool] | None) -> Parsing[bool]:
        if not (yield from reader.take("call:")):
            return False
        name = yield from reader.match(TOOL_NAME)
        if not name or (yield from reader.peek()) != "{":
            return False
        reader.start_call(name)
        reader.end_call(complete=(yield from _read_value(reader, depth=0)))
        yield from reader.take(_CLOSER)
        return True

    def grammar(
        self, builder: GrammarBuilder, tools: Sequence[tuple[Tool, Schema]], *, several: bool
    ) -> str:
        named = (
            f"{builder.text(tool.name)} {_ValueGrammar(builder, schema, tool.strict).of(schema)}"
            for tool, schema in tools
        )
        call = builder.rule(f'"call:" {either(*named)} {builder.markup(_CLOSER)}')
        return f"{call} ({builder.markup(_OPENER)} {call})*" if several else call


def _written(value: Any) -> str:
    if isinstance(value, Mapping):
        keys = sorted(value, key=str.lower)
        return "{" + ",".join(f"{key}:{_written(value[key])}" for key in keys) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_written, value)) + "]"
    return f"{_QUOTE}{value}{_QUOTE}" if isinstance(value, str) else to_json(value)


def _read_value(reader: Reader, depth: int) -> Parsing[bool]:
    """Passes on one value as JSON, and returns whether it was whole."""
    opening = yield from reader.take(_QUOTE, "{", "[")
    if opening == _QUOTE:
        return (yield from _read_string(reader))
    if opening is None:
        text = (yield from reader.match(_SCALAR)).strip()
        value = parameters.literal(text)
        is_whole = bool(text and (yield from reader.peek()))
        reader.add_arguments(to_json(text if value is NOT_A_VALUE else value) if is_whole else text)
        return is_whole
    closing = "}" if opening == "{" else "]"
    reader.add_arguments(opening)
    separator = ""
    while not (yield from reader.take(closing)):
        reader.add_arguments(separator)
        if depth > MAX_SCHEMA_DEPTH or (opening == "{" and not (yield from _read_key(reader))):
            return False
        if not (yield from _read_value(reader, depth + 1)):
            return False
        yield from reader.take(",")
        separator = ", "
    reader.add_arguments(closing)
    return True


def _read_key(reader: Reader) -> Parsing[bool]:
    if (yield from reader.take(_QUOTE)):
        yield from _read_string(reader)
    else:
        reader.add_arguments(to_json((yield from reader.match(_KEY)).strip()))
    reader.add_arguments(": ")
    return (yield from reader.take(":")) is not None


def _read_string(reader: Reader) -> Parsing[bool]:
    reader.add_arguments('"')
    if not (yield from reader.until((_QUOTE,), lambda t: reader.add_arguments(to_json(t)[1:-1]))):
        return False
    yield from reader.take(_QUOTE)
    reader.add_arguments('"')
    return True


class _ValueGrammar:
    """The rules for the values of one tool's schema, which may refer to itself."""

    def __init__(self, builder: GrammarBuilder, root: Schema, strict: bool) -> None:
        # This refuses what would be refused in JSON too.
        schema_grammar(root, strict=strict)
        self._builder, self._root, self._strict = builder, root, strict
        self._rules: dict[str, str] = {}
        self._pending: list[tuple[str, Any]] = []

    def of(self, schema: Any) -> str:
        start = self._rule(schema)
        while self._pending:
            name, schema = self._pending.pop()
            found = parameters.branches(schema, self._root)
            self._builder.define(name, either(*map(self._branch, found)))
        return start

    def _rule(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._rules:
            self._rules[key] = self._builder.rule()
            self._pending.append((self._rules[key], schema))
        return self._rules[key]

    def _branch(self, schema: Schema) -> str:
        builder, kind, strict = self._builder, schema["type"], self._strict
        if kind == "string":
            text = parameters.raw_string(builder, schema, _QUOTE, strict=strict)
            return f"{builder.markup(_QUOTE)} {text}"
        if kind not in ("object", "array"):
            number = builder.json(standalone(schema, self._root), strict=strict)
            # The first versions of the template print null as Python does.
            return either(number, '"None"') if kind == "null" else number
        if "enum" in schema:
            return either(*(builder.markup(_written(value)) for value in schema["enum"]))
        if kind == "array":
            return f'"[" {self._items(schema)} "]"'
        inside = parameters.members(
            builder, schema, self._member, separator=",", strict=strict, sorts_keys=True
        )
        return f'"{{" {inside} "}}"'

    def _member(self, key: str | None, schema: Any) -> str:
        name = parameters.ANY_KEY if key is None else self._builder.text(key)
        return f'{name} ":" {self._rule(schema)}'

    def _items(self, schema: Schema) -> str:
        parameters.require_plain(schema, strict=self._strict)
        leading, rest = list(schema.get("prefixItems", ())), schema.get("items", True)
        if isinstance(rest, list):
            leading, rest = rest, schema.get("additionalItems", True)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if rest is False:
            most = len(leading) if most is None else min(most, len(leading))
        leading = (leading or [rest])[:most]
        expression = ""
        if most is None or most > len(leading):
            count = f"{max(least - len(leading), 0)},{'' if most is None else most - len(leading)}"
            expression = f'("," {self._rule(rest)}){{{count}}}'
        for index in reversed(range(len(leading))):
            comma, optional = '"," ' * bool(index), "?" * (index >= least)
            item = f"({comma}{self._rule(leading[index])} {expression}){optional}"
            expression = self._builder.rule(item)
        return expression


GEMMA_4 = GemmaCalls()
