"""Lets commands share options as dataclasses, where typer knows only flat lists of parameters."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """A parameter whose type is a dataclass stands for that class's fields."""
    groups: dict[str, Any] = {}
    flat: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flat += inspect.signature(groups[name]).parameters.values()
        else:
            flat.append(parameter)

    @functools.wraps(command)
    def flattened(**values: Any) -> None:
        built = {
            name: group(**{key: values.pop(key) for key in inspect.signature(group).parameters})
            for name, group in groups.items()
        }
        command(**built, **values)

    named = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat]
    flattened.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
    flattened.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return flattened
