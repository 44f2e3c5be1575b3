"""What the syntaxes share that write each argument apart, and strings without JSON's quotes.

Reading such a call needs the tool's schema, to tell the number 5 from the text "5". Enforcing it
needs a grammar of our own for the object and its strings. Other values are JSON, and llguidance's.
"""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.text.chat import Tool
from graphfence.inference.text.formats.reader import Reader
from graphfence.inference.text.grammar import ANY_TEXT, GrammarBuilder, either
from graphfence.inference.text.schemas import (
    Schema,
    import_llguidance,
    resolved,
    schema_grammar,
    unenforceable,
)

JSON_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
# The name of a parameter that the schema does not list.
ANY_KEY = r"/[\w.-]{1,128}/"
_TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_UNION_KEYWORDS = ("anyOf", "oneOf", "allOf")
# A parser splits schemas on the engine's thread, so it visits at most so many keywords and values.
_MAX_UNION_DEPTH, _MAX_WORK = 8, 20_000
_JSON_NAMES = {"true": True, "false": False, "null": None}
NOT_A_VALUE = object()


class ArgumentWriter:
    """Turns the arguments of a call into JSON text, as they are read."""

    def __init__(self, reader: Reader, name: str) -> None:
        self._reader, self._opening = reader, "{"
        reader.start_call(name)

    def key(self, key: str) -> None:
        self._reader.add_arguments(f"{self._opening}{to_json(key)}: ")
        self._opening = ", "

    def value(self, value: Any) -> None:
        self._reader.add_arguments(to_json(value))

    def quote(self) -> None:
        self._reader.add_arguments('"')

    def string_piece(self, text: str) -> None:
        self._reader.add_arguments(to_json(text)[1:-1])

    def end(self, *, complete: bool) -> None:
        if complete:
            self._reader.add_arguments("{}" if self._opening == "{" else "}")
        self._reader.end_call(complete=complete)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def literal(text: str) -> Any:
    """The value that the text is in JSON or in Python, or `NOT_A_VALUE`."""
    for parse in (json.loads, _python_literal):
        try:
            # The round trip refuses what JSON cannot hold, such as NaN, a set or a lone surrogate.
            return json.loads(
                json.dumps(parse(text), allow_nan=False, ensure_ascii=False).encode().decode()
            )
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return NOT_A_VALUE


def _python_literal(text: str) -> Any:
    class JsonNames(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return ast.Constant(_JSON_NAMES[node.id]) if node.id in _JSON_NAMES else node

    tree = ast.parse(text.strip(), mode="eval")
    if isinstance(tree.body, ast.Tuple) and not text.lstrip().startswith("("):
        raise ValueError("words with commas between them are text")
    return ast.literal_eval(JsonNames().visit(tree))


def parameter_branches(tool: Tool | None, key: str) -> list[Schema]:
    """The alternatives of a parameter's schema. There are none if the tool does not describe it."""
    root = (tool and tool.schema) or {}
    schema = resolved(root, root)
    properties = schema.get("properties")
    if isinstance(properties, Mapping) and key in properties:
        return branches(properties[key], root)
    others = schema.get("additionalProperties")
    return branches(others, root) if isinstance(others, Mapping) else []


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Splits a schema into alternatives that each have one `type`.

    An alternative keeps `allOf` if that joins several schemas, or a union that is nested too deep.
    """
    found: list[Schema] = []
    pending, work = [(schema, 0)], 0
    while pending:
        node, depth = pending.pop()
        if node is False:
            continue
        node = dict(resolved(node, root))
        keyword = next((each for each in _UNION_KEYWORDS if isinstance(node.get(each), list)), None)
        work += len(node) + len(fixed_values(node) or ()) + (len(node[keyword]) if keyword else 1)
        if work > _MAX_WORK and depth:
            return _split_by_type(resolved(schema, root))
        if keyword and depth < _MAX_UNION_DEPTH and (keyword != "allOf" or len(node[keyword]) == 1):
            choices = [resolved(each, root) for each in reversed(node.pop(keyword))]
            if not any(_conflicts(node, choice) for choice in choices):
                pending += [({**node, **choice}, depth + 1) for choice in choices]
                continue
            node[keyword] = choices
        found += _split_by_type(node)
    return found


def _split_by_type(schema: Schema) -> list[Schema]:
    fixed, given = fixed_values(schema), schema.get("type", JSON_TYPES)
    rest = {name: value for name, value in schema.items() if name not in ("const", "enum")}
    found: list[Schema] = []
    for kind in JSON_TYPES:
        if kind == given or (isinstance(given, list | tuple) and kind in given):
            if fixed is None:
                found.append({**rest, "type": kind})
            elif values := [value for value in fixed if is_of_type(value, kind)]:
                found.append({**rest, "type": kind, "enum": values})
    return found


def _conflicts(outer: Schema, inner: Schema) -> bool:
    """Whether merging the two would lose a constraint of the outer one."""
    shared = outer.keys() & inner.keys() - {"title", "description", "default", "examples"}
    return any(outer[name] != inner[name] for name in shared)


def fixed_values(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def is_of_type(value: Any, kind: object) -> bool:
    actual = _TYPE_NAMES.get(type(value))
    return actual == kind or (actual, kind) == ("integer", "number")


def takes_any_text(found: Sequence[Schema]) -> bool:
    limits = {"enum", "pattern", "format", "minLength", "maxLength", *_UNION_KEYWORDS}
    return any(branch["type"] == "string" and not limits & branch.keys() for branch in found)


def python_spellings(found: Sequence[Schema]) -> list[str]:
    """Some templates print these values as Python does, so their models write them that way."""
    spellings = {"boolean": '"True" | "False"', "null": '"None"'}
    return [
        spellings[branch["type"]]
        for branch in found
        if branch["type"] in spellings and not branch.keys() & {"enum", *_UNION_KEYWORDS}
    ]


def require_plain(schema: Schema, *, strict: bool, also: Sequence[str] = ()) -> None:
    """Refuses, in a strict schema, the keywords that our own rules do not enforce."""
    for keyword in (*_UNION_KEYWORDS, *also) if strict else ():
        if keyword in schema:
            raise unenforceable(f"this model's format of calls cannot enforce this {keyword}")


def raw_string(builder: GrammarBuilder, schema: Schema, closer: str, *, strict: bool) -> str:
    """A string with no quotes or escapes, and then its closer."""
    require_plain(schema, strict=strict)
    if (values := fixed_values(schema)) is not None:
        return builder.text_until(closer, either(*(builder.text(v) or '""' for v in values)))
    conditions = []
    if schema.keys() & {"minLength", "maxLength"}:
        conditions.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
    patterns = [schema.get("pattern"), _FORMATS.get(str(schema.get("format")))]
    if strict and "format" in schema and patterns[1] is None:
        raise unenforceable(
            f"this model's format of calls cannot enforce the format {schema['format']}"
        )
    for pattern in patterns:
        if isinstance(pattern, str) and (regex := _search_regex(pattern, strict)):
            conditions.append(regex)
    return builder.text_until(closer, *conditions)


def _search_regex(pattern: str, strict: bool) -> str | None:
    """A Lark regex for the strings in which a JSON Schema pattern is found."""
    try:
        schema_grammar({"type": "string", "pattern": pattern})
    except InputError:
        if strict:
            raise
        return None
    options, regex_to_lark = [], import_llguidance().regex_to_lark
    for option in _top_level_options(pattern):
        start = "" if option.startswith("^") else ANY_TEXT
        end = "" if re.search(r"(?<!\\)(\\\\)*\$$", option) else ANY_TEXT
        core = option.removeprefix("^") if end else option.removeprefix("^")[:-1]
        options.append(f"{start} /({regex_to_lark(core, 'dw')})/ {end}")
    return either(*options)


def _top_level_options(pattern: str) -> list[str]:
    options, depth = [""], 0
    for piece in re.findall(r"\\.|\[(?:\\.|[^\]])*\]|.", pattern, re.DOTALL):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and depth == 0:
            options.append("")
        else:
            options[-1] += piece
    return options


def members(
    builder: GrammarBuilder,
    schema: Schema,
    member: Callable[[str | None, Any], str],
    *,
    separator: str,
    strict: bool,
    sorts_keys: bool = False,
) -> str:
    """The members of an object, in the schema's order or else in alphabetical order.

    `member` gives the expression for a key and its value's schema. The key None stands for any.
    """
    require_plain(
        schema, strict=strict, also=("patternProperties", "minProperties", "maxProperties")
    )
    listed = dict(schema.get("properties") or {})
    required, others = schema.get("required") or [], schema.get("additionalProperties", True)
    listed |= {key: others for key in required if key not in listed}
    joint = builder.markup(separator)
    if not listed:
        if others is False:
            return ""
        any_member = builder.rule(member(None, others))
        return f"({any_member} ({joint} {any_member})*)?"
    # From the last key to the first: what may follow a member, and what may come first.
    following, first, may_be_empty = "", list[str](), True
    for key in reversed(sorted(listed, key=str.lower) if sorts_keys else list(listed)):
        if listed[key] is False:
            continue
        this = builder.rule(member(key, listed[key]))
        is_required = key in required
        first = [f"{this} {following}", *([] if is_required else first)]
        may_be_empty &= not is_required
        following = builder.rule(f"({joint} {this}){'' if is_required else '?'} {following}")
    return either(*first) + "?" * may_be_empty if first else ""


_DAY = (
    r"((0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)"
    r"|02-(0[1-9]|1\d|2[0-8]))"
)
_MULTIPLE_OF_4 = r"(0[48]|[2468][048]|[13579][26])"
_DATE = rf"(\d{{4}}-{_DAY}|(\d\d{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_CLOCK = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
# JSON Schema's formats of strings. llguidance knows them only inside JSON's quotes.
_FORMATS = {
    name: f"^({regex})$"
    for name, regex in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}T{_TIME}",
        "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK})?|{_CLOCK}|\d+W)",
        "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_LABEL}(\.{_LABEL})+",
        "hostname": rf"{_LABEL}(\.{_LABEL})*",
        "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
        "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*(#[\w.~/?=&-]*)?",
        "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    }.items()
}
