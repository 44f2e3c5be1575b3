"""The grammar that holds a model to its tools, in the format that it was trained on."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.server.dialects import CallFormat
from graphfence.inference.server.protocol import Function
from graphfence.inference.text.grammar import (
    MAX_SCHEMA_CHARACTERS,
    joined_grammar,
    schema_grammar,
)

_MARKUP = re.compile(r"(<[^<>]+>|\[[A-Z_]+\])")
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


def tool_grammar(
    form: CallFormat,
    functions: Sequence[Function],
    added_tokens: Mapping[str, int],
    *,
    several: bool,
    forced: bool,
    answer: str | None = None,
    thought: Sequence[str] = (),
) -> str:
    """Unless a call is `forced`, the model may write text instead, or what fits `answer`."""

    def spelt(text: str) -> str:
        # Text in a grammar never matches a special token.
        return " ".join(
            f"<[{added_tokens[piece]}]>" if piece in added_tokens else json.dumps(piece)
            for piece in _MARKUP.split(text)
            if piece
        )

    arguments = argument_grammars(functions, forced).values()
    parts = {f"arguments{index}": grammar for index, grammar in enumerate(arguments)}
    named = " | ".join(
        f"{spelt(function.name + form.between)} @{part}"
        for function, part in zip(functions, parts, strict=True)
    )
    marker = "" if form.bare else form.marker
    calls = f"{spelt((form.start + form.before).removeprefix(marker))} named {spelt(form.after)}"
    if several and form.separator is not None:
        calls += f" ({spelt(form.separator + form.before)} named {spelt(form.after)})*"
    rules = {"named": named, "calls": f"{calls} {spelt(form.end)}", "TEXT": "/(?s:.*)/"}
    if forced:
        rules["start"] = f"{spelt(marker)} calls"
    elif answer is not None:
        if form.bare:
            raise InputError("this model's calls are plain JSON: send no response_format with them")
        parts["answer"] = answer
        rules["start"] = f"@answer | {spelt(marker)} calls"
    elif form.bare:
        rules["start"] = r"/\s*[^{\s](?s:.*)/ | calls"
    elif marker in added_tokens:
        prose = " | ".join(["TEXT", *(spelt(each) for each in thought if each in added_tokens)])
        rules["start"] = f"({prose})* ({spelt(marker)} calls)?"
    else:
        rules |= {"start": "TEXT | opened calls", "opened[lazy]": f"TEXT {json.dumps(marker)}"}
    return joined_grammar(rules, parts)


def argument_grammars(functions: Sequence[Function], forced: bool) -> dict[str, str]:
    schemas = {each.name: _parameters(each) if forced or each.strict else {} for each in functions}
    if len(json.dumps(list(schemas.values()))) > MAX_SCHEMA_CHARACTERS:
        raise InputError(f"the parameters have more than {MAX_SCHEMA_CHARACTERS:,} characters")
    return {name: schema_grammar({"type": "object", **schema}) for name, schema in schemas.items()}


def _parameters(function: Function) -> dict[str, Any]:
    """JSON Schema allows properties that it does not list, but a function takes none."""
    schema = function.parameters or {"properties": {}}
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = (
        schema.keys() <= _PLAIN_KEYWORDS
        and isinstance(listed, dict)
        and isinstance(required, list)
        and all(str(name) in listed for name in required)
    )
    return {**schema, "additionalProperties": False} if is_plain else schema
