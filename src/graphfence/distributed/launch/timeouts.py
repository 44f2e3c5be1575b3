"""How long to wait for another rank before giving up on it."""

import math
import os
from dataclasses import dataclass, fields
from typing import Self

from graphfence.errors import InputError


@dataclass(frozen=True, slots=True)
class Timeouts:
    """Each is in seconds, and can be set in the environment variable that `variable` names."""

    # For a rank that shows no sign of life.
    heartbeat: float = 30
    # For a step in which no rank makes progress.
    step: float = 300
    # The same while ranks load or compile, and for a rank that has yet to make a call.
    load: float = 3600

    @classmethod
    def from_environment(cls) -> Self:
        names = (each.name for each in fields(cls) if variable(each.name) in os.environ)
        return cls(**{name: _seconds(variable(name)) for name in names})


def variable(timeout: str) -> str:
    return f"GRAPHFENCE_{timeout.upper()}_TIMEOUT"


def _seconds(name: str) -> float:
    try:
        seconds = float(os.environ[name])
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e7:
        raise InputError(
            f"{name} is {os.environ[name]!r}, but must be a number of seconds above 0, up to 1e7"
        )
    return seconds
