"""`graphfence env`."""

from typing import Any

from graphfence.cli.output import JsonOption, write_json
from graphfence.launch.rank import is_first_rank


def env(json: JsonOption = None) -> None:
    """Print versions, devices, back ends and the modes available here, for a bug report."""
    from graphfence.inference.engine.environment import describe

    facts = describe()
    write_json(json, facts)
    if is_first_rank():
        _print(facts)


def _print(facts: dict[str, Any], indent: str = "") -> None:
    for name, value in facts.items():
        if isinstance(value, dict):
            print(f"{indent}{name}:")
            _print(value, indent + "  ")
        elif isinstance(value, list):
            print(f"{indent}{name}: {'; '.join(value)}")
        else:
            print(f"{indent}{name}: {'yes' if value is True else value or 'no'}")
