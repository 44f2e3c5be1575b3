"""`graphfence env`."""

from collections.abc import Iterator
from typing import Any

from graphfence.cli.output import JsonOption, deliver, json_text


def env(json: JsonOption = None) -> None:
    """Print versions, devices, back ends and the modes available here, for a bug report."""
    from graphfence.inference.engine.environment import describe

    facts = describe()
    deliver("\n".join(_lines(facts)), (json, lambda: json_text(facts)))


def _lines(facts: dict[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in facts.items():
        if isinstance(value, dict):
            yield f"{indent}{name}:"
            yield from _lines(value, indent + "  ")
        elif isinstance(value, list):
            yield f"{indent}{name}: {'; '.join(value)}"
        else:
            yield f"{indent}{name}: {'yes' if value is True else value or 'no'}"
