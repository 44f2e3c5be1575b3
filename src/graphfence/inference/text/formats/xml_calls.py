"""Tool calls with a pair of tags around each argument. A string stands there without quotes.

    <tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>   Qwen3-Coder
    <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>       GLM

Qwen3.5 and Nemotron 3 write the first form too.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphfence.inference.text.chat import Tool, ToolCall
from graphfence.inference.text.formats import parameters
from graphfence.inference.text.formats.markup import TOOL_NAME, CallSyntax
from graphfence.inference.text.formats.parameters import NOT_A_VALUE, ArgumentWriter
from graphfence.inference.text.formats.reader import Parsing, Reader, Sink
from graphfence.inference.text.grammar import GrammarBuilder, either
from graphfence.inference.text.schemas import Schema, resolved, schema_grammar, standalone

_KEY = re.compile("[^<>\n\ud800-\udfff]{0,256}")


@dataclass(frozen=True)
class XmlCalls(CallSyntax):
    """A call is the opener, `before_name` NAME `after_name`, its arguments, and `after_call`.

    An argument is `before_key` KEY `after_key` VALUE `after_value`, where a `padding` is layout on
    both sides of the value.
    """

    markers: tuple[str, ...]
    before_name: str
    after_name: str
    before_key: str
    after_key: str
    padding: str
    after_value: str
    after_call: str
    separator: str
    opener: str = "<tool_call>"

    def write(self, calls: Sequence[ToolCall]) -> str:
        def argument(key: str, value: Any) -> str:
            text = value if isinstance(value, str) else parameters.to_json(value)
            padded = f"{self.padding}{text}{self.padding}"
            return f"{self.before_key}{key}{self.after_key}{padded}{self.after_value}"

        return self.separator.join(
            f"{self.opener}{self.before_name}{call.name}{self.after_name}"
            + "".join(argument(key, value) for key, value in call.arguments.items())
            + self.after_call
            for call in calls
        )

    def read(self, reader: Reader, tools: Mapping[str, Tool] | None) -> Parsing[bool]:
        if not (yield from reader.take_all(self.before_name)):
            return False
        yield from reader.skip_space()
        name = yield from reader.match(TOOL_NAME)
        if not (name and (yield from reader.take_all(self.after_name))):
            return False
        if not (self.before_name or (yield from self._is_at_boundary(reader, or_end=False))):
            return False
        writer, tool = ArgumentWriter(reader, name), (tools or {}).get(name)
        while (yield from reader.take_all(self.before_key)):
            key = (yield from reader.match(_KEY)).strip()
            if not (yield from reader.take_all(self.after_key)):
                writer.end(complete=False)
                return True
            writer.key(key)
            if not (yield from self._read_value(reader, writer, tool, key)):
                writer.end(complete=False)
                return True
        closer, *others = self.after_call.split()
        writer.end(complete=(yield from reader.take(closer, *others)) is not None)
        for other in others:
            yield from reader.take(other)
        return True

    def _is_at_boundary(self, reader: Reader, or_end: bool) -> Parsing[bool]:
        """Whether another argument or the end of the call comes next. It reads nothing."""
        position = reader.position
        found = yield from reader.take(self.before_key, *self.after_call.split())
        yield from reader.skip_space()
        at_end = or_end and not (yield from reader.peek()) if found is None else False
        reader.position = position
        return found is not None or at_end

    def _read_value(
        self, reader: Reader, writer: ArgumentWriter, tool: Tool | None, key: str
    ) -> Parsing[bool]:
        found = parameters.parameter_branches(tool, key)
        if {branch["type"] for branch in found} == {"string"}:
            writer.quote()
            if is_whole := (yield from self._read_text(reader, writer.string_piece)):
                writer.quote()
            return is_whole
        pieces: list[str] = []
        if not (yield from self._read_text(reader, pieces.append)):
            reader.add_arguments("".join(pieces))
            return False
        writer.value(_typed("".join(pieces), found))
        return True

    def _read_text(self, reader: Reader, sink: Sink) -> Parsing[bool]:
        """Reads a value and its closing tag. A tag that no markup follows is part of the value."""
        yield from reader.take(self.padding, after_space=False)
        closer = self.after_value.strip()
        # A model may forget the last closing tag.
        closers = (self.padding + closer, closer, self.padding + self.after_call)[
            : 2 + bool(self.padding)
        ]
        while found := (yield from reader.until(closers, sink)):
            if not found.endswith(closer):
                return True
            yield from reader.take(found, after_space=False)
            if (yield from self._is_at_boundary(reader, or_end=True)):
                return True
            sink(found)
        return False

    def grammar(
        self, builder: GrammarBuilder, tools: Sequence[tuple[Tool, Schema]], *, several: bool
    ) -> str:
        named = (
            f"{builder.text(tool.name)} {builder.markup(self.after_name)} "
            + self._arguments_grammar(builder, schema, tool.strict)
            for tool, schema in tools
        )
        markup = builder.markup
        call = builder.rule(
            f"{markup(self.before_name)} {either(*named)} {markup(self.after_call)}"
        )
        return f"{call} ({markup(self.separator + self.opener)} {call})*" if several else call

    def _arguments_grammar(self, builder: GrammarBuilder, root: Schema, strict: bool) -> str:
        # This refuses what would be refused in JSON too.
        schema_grammar(root, strict=strict)
        closer = self.padding + self.after_value

        def member(key: str | None, schema: Any) -> str:
            head = parameters.ANY_KEY if key is None else builder.text(key)
            head = f"{builder.markup(self.before_key)} {head}"
            head += f" {builder.markup(self.after_key + self.padding)}"
            found = parameters.branches(schema, root)
            values = [
                parameters.raw_string(builder, branch, closer, strict=strict)
                for branch in found
                if branch["type"] == "string"
            ]
            others = [branch for branch in found if branch["type"] != "string"]
            # Free text covers the other values too, and `_typed` tells them apart.
            if others and not parameters.takes_any_text(found):
                spellings = [builder.json(standalone({"anyOf": others}, root), strict=strict)]
                spellings += parameters.python_spellings(others)
                values.append(f"{either(*spellings)} {builder.markup(closer)}")
            return f"{head} {either(*values)}"

        return parameters.members(
            builder, resolved(root, root), member, separator="", strict=strict
        )


def _typed(text: str, found: Sequence[Schema]) -> Any:
    """The value that the text stands for, given the alternatives of its schema."""
    value = parameters.literal(text)
    takes_text = any(branch["type"] == "string" for branch in found)
    if value is NOT_A_VALUE or isinstance(value, str):
        return text
    fits = any(
        parameters.is_of_type(value, branch["type"]) and value in branch.get("enum", [value])
        for branch in found
    )
    return text if takes_text and not fits else value


QWEN_XML = XmlCalls(
    markers=("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
    before_name="\n<function=",
    after_name=">\n",
    before_key="<parameter=",
    after_key=">",
    padding="\n",
    after_value="</parameter>\n",
    after_call="</function>\n</tool_call>",
    separator="\n",
)
GLM_4_7 = XmlCalls(
    markers=(*QWEN_XML.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    before_name="",
    after_name="",
    before_key="<arg_key>",
    after_key="</arg_key><arg_value>",
    padding="",
    after_value="</arg_value>",
    after_call="</tool_call>",
    separator="",
)
GLM_4_5 = replace(
    GLM_4_7,
    after_name="\n",
    after_key="</arg_key>\n<arg_value>",
    after_value="</arg_value>\n",
    separator="\n",
)
