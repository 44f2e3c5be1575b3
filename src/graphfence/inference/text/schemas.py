"""Checks a JSON schema, and compiles it to a grammar in llguidance's form."""

import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from reprlib import repr as brief
from typing import Any
from urllib.parse import unquote

from graphfence.errors import GraphfenceError, InputError, one_line

Schema = Mapping[str, Any]

MAX_SCHEMA_CHARACTERS = 200_000
# How deep objects and lists may nest in the schema's own JSON.
MAX_SCHEMA_DEPTH = 64
# llguidance follows references by recursion, and overflows its stack at about twice this depth.
MAX_REFERENCE_DEPTH = 1000
# The most properties of one object. The time to compile grows with their square.
MAX_PROPERTIES = 1000

_NESTED = (Mapping, list, tuple)
_OPTIONS: Any = {
    # With free whitespace, a model that has lost its way fills its whole limit with it.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # Without this only control characters may be escaped, so a model cannot finish \u00f8.
    "json_allow_general_unicode_escapes": True,
}
_LENIENT: Any = {"lenient": True, "coerce_one_of": True}
# llguidance reads every number as a float64, and writes the bounds of a range as int64.
_LARGEST_EXACT, _LARGEST_BOUND = 2**53, 2**63
_LOWER_BOUNDS, _UPPER_BOUNDS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
# The keywords whose value is a schema or a list of schemas, and those that map names to schemas.
_HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties"}
_HOLD_SCHEMAS |= {"anyOf", "oneOf", "allOf"}
_NAME_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}


def schema_grammar(schema: Any, *, strict: bool = True) -> str:
    """The grammar of the JSON texts that fit the schema.

    A `strict` schema is refused unless all of it can be enforced. Otherwise the keywords that
    cannot be enforced are left out.
    """
    return _compile(checked_schema(schema), strict)


def checked_schema(schema: Any) -> str:
    """The schema as JSON text, if it is within the limits."""
    if not isinstance(schema, Mapping):
        raise InputError(f"json_schema is {brief(schema)}, but must be a dict or JSON object")
    _refuse_large(schema)
    # llguidance's own options there could tell it to skip what it cannot enforce.
    plain = {name: value for name, value in schema.items() if name != "x-guidance"}
    try:
        text = json.dumps(plain, allow_nan=False, ensure_ascii=False)
        text.encode()
    except (TypeError, ValueError) as error:
        raise InputError(f"json_schema is not JSON: {one_line(error)}") from error
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise _too_large()
    return text


def resolved(schema: Any, root: Schema) -> Schema:
    """Follows `$ref`s within the root. A schema that says nothing usable comes back as {}."""
    for _ in range(MAX_SCHEMA_DEPTH):
        reference = schema.get("$ref") if isinstance(schema, Mapping) else None
        if not isinstance(reference, str) or not isinstance(
            target := _target(reference, root), Mapping
        ):
            break
        schema = {**target, **{name: value for name, value in schema.items() if name != "$ref"}}
    return schema if isinstance(schema, Mapping) else {}


def standalone(part: Schema, root: Schema) -> Schema:
    """A part of the root as a schema of its own, with the targets of its `$ref`s."""
    names: dict[str, str] = {}
    pending: list[str] = []

    def rebase(node: dict[str, Any]) -> dict[str, Any]:
        node.pop("$defs", None)
        reference = node.get("$ref")
        if isinstance(reference, str) and _target(reference, root) is not None:
            if reference not in names:
                names[reference] = f"d{len(names)}"
                pending.append(reference)
            node["$ref"] = f"#/$defs/{names[reference]}"
        return node

    copy, definitions = _mapped(part, rebase), {}
    while pending:
        reference = pending.pop()
        definitions[names[reference]] = _mapped(_target(reference, root), rebase)
    return {**copy, "$defs": definitions} if definitions else copy


def import_llguidance() -> Any:
    """Imports it on first use, so that a model with no schema runs where it is not installed."""
    try:
        import llguidance
    except ImportError as error:
        raise GraphfenceError("json_schema needs llguidance: pip install llguidance") from error
    return llguidance


def unenforceable(reason: object) -> InputError:
    if "NoExtension" in str(reason):
        reason = "no text can complete it"
    if "coerce_one_of" in str(reason):
        reason = "the choices of a oneOf may overlap: write anyOf"
    return InputError(f"json_schema cannot be enforced: {one_line(reason)}")


@functools.lru_cache(maxsize=256)
def _compile(text: str, strict: bool) -> str:
    schema = _mapped(json.loads(text), _with_exact_numbers)
    _refuse_endless(schema)
    grammar, fault = _attempt(schema, strict)
    if fault is not None and not strict:
        grammar, fault = _attempt(_mapped(schema, _without_unenforceable), strict)
    if fault is not None:
        raise unenforceable(fault)
    return grammar


def _attempt(schema: Schema, strict: bool) -> tuple[str, str | None]:
    """The grammar, and what is wrong with it."""
    matcher = import_llguidance().LLMatcher
    options = _OPTIONS if strict else _OPTIONS | _LENIENT
    try:
        grammar = matcher.grammar_from_json_schema(json.dumps(schema), overrides=options)
    except ValueError as error:
        return "", str(error)
    # A warning tells of a keyword that would be enforced only in part.
    failed, complaints = matcher.validate_grammar_with_warnings(grammar)
    return grammar, complaints[0] if failed or (strict and complaints) else None


def _without_unenforceable(node: dict[str, Any]) -> dict[str, Any]:
    """Leaves out what llguidance refuses even when lenient, such as a regex with look-ahead."""

    def fails(kind: str, keyword: str, value: Any) -> bool:
        return _attempt({"type": kind, keyword: value}, strict=False)[1] is not None

    for kind, keyword in (("string", "pattern"), ("number", "multipleOf")):
        if keyword in node and fails(kind, keyword, node[keyword]):
            del node[keyword]
    patterns = node.get("patternProperties")
    if isinstance(patterns, dict) and fails(
        "object", "patternProperties", dict.fromkeys(patterns, True)
    ):
        del node["patternProperties"]
        node.pop("additionalProperties", None)
    return node


def _with_exact_numbers(node: dict[str, Any]) -> dict[str, Any]:
    """Refuses a fixed integer that a float64 would change, and moves a large bound inward."""
    pending = [node.get(keyword) for keyword in ("const", "enum", "multipleOf")]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and abs(value) > _LARGEST_EXACT:
            raise unenforceable(f"{brief(value)} is past 2^53: write it as a string")
    for keyword in (*_LOWER_BOUNDS, *_UPPER_BOUNDS):
        bound = node.get(keyword)
        if isinstance(bound, int | float) and abs(bound) >= _LARGEST_EXACT:
            inward = math.inf if keyword in _LOWER_BOUNDS else -math.inf
            if abs(bound) >= _LARGEST_BOUND and (bound > 0) == (inward > 0):
                raise unenforceable(f"the {keyword} {brief(bound)} is past 2^63")
            nearest = float(min(max(bound, -_LARGEST_BOUND), _LARGEST_BOUND))
            # One step makes up for rounding the bound, and one for printing it.
            node[keyword] = math.nextafter(math.nextafter(nearest, inward), inward)
    return node


def _refuse_endless(root: Schema) -> None:
    """Refuses a definition that must contain itself: a model could begin it, but never end it."""
    references = {node["$ref"] for _, node in _objects(root) if isinstance(node.get("$ref"), str)}
    endless = {each for each in references if _target(each, root) is not None}

    def can_end(node: Any) -> bool:
        if not isinstance(node, dict):
            return True
        kind, properties, required = node.get("type"), node.get("properties"), node.get("required")
        needed = list(node["allOf"]) if isinstance(node.get("allOf"), list) else []
        if kind == "object" and isinstance(properties, dict) and isinstance(required, list):
            needed += [properties.get(str(name)) for name in required]
        if kind == "array" and node.get("minItems"):
            needed.append(node.get("items"))
        choices = node.get("anyOf") or node.get("oneOf")
        return (
            str(node.get("$ref")) not in endless
            and all(map(can_end, needed))
            and (not isinstance(choices, list) or any(map(can_end, choices)))
        )

    while ending := {each for each in endless if can_end(_target(each, root))}:
        endless -= ending
    if endless:
        raise unenforceable(
            f"{brief(min(endless))} must contain itself, so no text can complete it"
        )


def _mapped(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """A copy in which `change` has been applied to the schema and to each schema inside it."""
    if isinstance(schema, list | tuple):
        return [_mapped(each, change) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    node = change(dict(schema))
    for keyword, value in node.items():
        if keyword in _HOLD_SCHEMAS:
            node[keyword] = _mapped(value, change)
        elif keyword in _NAME_SCHEMAS and isinstance(value, Mapping):
            node[keyword] = {name: _mapped(each, change) for name, each in value.items()}
    return node


def _target(reference: str, root: Schema) -> Any:
    """What a JSON pointer such as `#/$defs/name` points to, or None."""
    start, *steps = unquote(reference).split("/")
    node: Any = root if start == "#" else None
    for step in steps:
        if isinstance(node, list | tuple):
            node = {str(index): each for index, each in enumerate(node)}
        name = step.replace("~1", "/").replace("~0", "~")
        node = node.get(name) if isinstance(node, Mapping) else None
    return node


def _refuse_large(schema: Any) -> None:
    references: list[tuple[str, int]] = []
    rebased = False
    for depth, node in _objects(schema):
        for name in ("properties", "required"):
            if isinstance(names := node.get(name), _NESTED) and len(names) > MAX_PROPERTIES:
                raise InputError(
                    f"json_schema has an object of {len(names):,} properties, "
                    f"but the limit is {MAX_PROPERTIES:,}"
                )
        if isinstance(node.get("$ref"), str):
            references.append((node["$ref"], depth))
        rebased |= depth > 1 and any(isinstance(node.get(name), str) for name in ("$id", "id"))
    # A path of references meets each target once. Below an `$id`, the same reference may name
    # another target, so each occurrence counts.
    deepest = references if rebased else dict(references).items()
    if sum(depth for _, depth in deepest) > MAX_REFERENCE_DEPTH:
        raise InputError(
            f"json_schema's $refs may lead more than {MAX_REFERENCE_DEPTH:,} deep: "
            "use fewer definitions"
        )


def _objects(schema: Any) -> Iterator[tuple[int, Mapping[Any, Any]]]:
    """Yields every JSON object in the schema with its depth, the shallow ones first."""
    level, count = [schema], 0
    for depth in range(1, MAX_SCHEMA_DEPTH + 1):
        count += sum(map(len, level))
        if count > MAX_SCHEMA_CHARACTERS:
            raise _too_large()
        yield from ((depth, node) for node in level if isinstance(node, Mapping))
        inside = (node.values() if isinstance(node, Mapping) else node for node in level)
        level = [item for items in inside for item in items if isinstance(item, _NESTED)]
    if level:
        raise InputError(f"json_schema is nested more than {MAX_SCHEMA_DEPTH} deep: flatten it")


def _too_large() -> InputError:
    return InputError(f"json_schema has more than {MAX_SCHEMA_CHARACTERS:,} characters: shorten it")
