"""Bits of English that findings and reports share."""

import re
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from graphfence.checker.analysis.findings import Frame, Location

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.+)")


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 2`, or `ranks 0-3, 6`."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run]
        for _, run in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0])
    ]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ordered) > 1)} {spans}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def installed_as(file: str) -> str:
    """The path of an installed package's file from the package's name on, or nothing."""
    return match[1] if (match := _INSTALLED.match(file)) else ""


def place(location: Location | Frame) -> str:
    if installed := installed_as(location.file):
        return f"{installed}:{location.line}"
    path = Path(location.file)
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return f"{shown}:{location.line}"
