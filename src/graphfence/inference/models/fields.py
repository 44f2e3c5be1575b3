"""Checks of the fields in `config.json`. Each error names the field and its value."""

import math
from collections.abc import Collection

from graphfence.errors import InputError, one_line


def shown(value: object) -> str:
    return one_line(repr(value), 100)


def require_among(name: str, value: object, supported: Collection[str]) -> None:
    if value not in tuple(supported):
        choices = ", ".join(supported)
        raise InputError(f"{name} {shown(value)} is not supported: use one of {choices}")


def require_count(name: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise InputError(
            f"config.json has {name} = {shown(value)}: "
            "write a whole number of 1 or more, with no point and no quotes"
        )
    return value


def require_number(name: str, value: object) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise InputError(f"config.json has {name} = {shown(value)}: write a number, with no quotes")
    return float(value)


def unsupported(name: str, value: object) -> InputError:
    return InputError(f"config.json has {name} = {shown(value)}: not supported")
