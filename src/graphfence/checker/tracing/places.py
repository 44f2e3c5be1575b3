"""Finds the line of the user's source that something happens for."""

import linecache
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from types import FrameType

import torch

from graphfence.checker.analysis.findings import UNKNOWN, Location
from graphfence.compat.generated import fx_stack_trace

# The name under which a generated module's globals hold its Program.
PROGRAM = "__graphfence_program__"

_PACKAGE = Path(__file__).parents[2]
_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(_PACKAGE),
    )
)
_MACHINERY = tuple(
    os.path.join(folder, "")
    for folder in (
        Path(torch.__file__).parent,
        *(_PACKAGE / room for room in ("checker/tracing", "checker/runs", "compat", "launch")),
    )
)
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_TRACE_FRAME = re.compile(r'File "(.+)", line (\d+), in ')


@lru_cache(maxsize=8192)
def _kind(file: str) -> str:
    if file.startswith("<eval_with_key>"):
        return "fx"
    if file.startswith(_MACHINERY) or file.startswith("<frozen"):
        return "machinery"
    if file.startswith(_LIBRARIES):
        return "machinery" if f"{os.sep}triton{os.sep}" in file else "library"
    return "machinery" if file.startswith(_STANDARD) else "user"


def is_users(frame: FrameType) -> bool:
    """Code with no file is generated, as Triton's launchers are."""
    file = frame.f_code.co_filename
    return _kind(file) == "user" and not file.startswith("<") and PROGRAM not in frame.f_globals


def locate(frame: FrameType | None, kernel: str = "", trace: str | None = None) -> Location:
    """The innermost line that is the user's, or failing that a library's.

    `trace` is where a generated kernel comes from, if that is known better than by its line.
    """
    library: tuple[str, int] | None = None
    scratch = False
    while frame is not None:
        file = frame.f_code.co_filename
        kind = _kind(file)
        if kind != "machinery":
            lines: Iterable[tuple[str, int]] = ((file, frame.f_lineno),)
            if (program := frame.f_globals.get(PROGRAM)) is not None:
                lines = _lines_of(trace or program.trace(frame.f_lineno))
                scratch = program.writes_scratch(frame.f_lineno)
            elif kind == "fx":
                lines = _fx_lines(frame)
            for line in lines:
                kind = _kind(line[0])
                if kind == "user":
                    return _location(line, library, kernel, scratch)
                if kind == "library" and library is None:
                    library = line
        frame = frame.f_back
    return UNKNOWN if library is None else _location(library, None, kernel, scratch)


def frame_of(thread: int) -> FrameType | None:
    return sys._current_frames().get(thread)


@lru_cache(maxsize=8192)
def _location(
    line: tuple[str, int], library: tuple[str, int] | None, kernel: str, scratch: bool
) -> Location:
    file, number = line
    within = kernel or (f"{'/'.join(Path(library[0]).parts[-2:])}:{library[1]}" if library else "")
    shown = file if file.startswith("<") else os.path.abspath(file)
    return Location(shown, number, linecache.getline(file, number).strip(), within, scratch)


@lru_cache(maxsize=8192)
def _lines_of(trace: str) -> tuple[tuple[str, int], ...]:
    return tuple((file, int(line)) for file, line in reversed(_TRACE_FRAME.findall(trace)))


_fx_traces: dict[tuple[str, int], str] = {}


def _fx_lines(frame: FrameType) -> Iterator[tuple[str, int]]:
    key = frame.f_code.co_filename, frame.f_lineno
    if key not in _fx_traces:
        _fx_traces[key] = fx_stack_trace(frame)
    return iter(_lines_of(_fx_traces[key]))
