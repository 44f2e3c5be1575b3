"""Finds the line of the user's source that something happens for, and the stack that led there.

An op pays for one walk over its frames. What is made of them is kept for the next op that comes
the same way.
"""

import re
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType

from graphfence.checker.analysis.findings import UNKNOWN, Frame, Location
from graphfence.checker.tracing.frames import PROGRAM as PROGRAM
from graphfence.checker.tracing.frames import frame_at, kind_of
from graphfence.checker.tracing.nodes import running_node
from graphfence.compat.generated import fx_stack_trace

_TRACE_FRAME = re.compile(r'File "(.+)", line (\d+), in (.*)')
_KEPT = 8192
_DEEPEST = 256

# By the hash of a chain of frames. The chain has the ids of code objects, which stay theirs as
# long as these are held.
_located: dict[int, Location] = {}
_held: dict[int, CodeType] = {}


def is_users(frame: FrameType) -> bool:
    """Code with no file is generated, as Triton's launchers are."""
    file = frame.f_code.co_filename
    return kind_of(file) == "user" and not file.startswith("<") and PROGRAM not in frame.f_globals


def locate(
    frame: FrameType | None,
    kernel: str = "",
    trace: str | None = None,
    caller: FrameType | None = None,
) -> Location:
    """The innermost line that is the user's, or failing that a library's.

    `trace` is where a generated kernel comes from, if that is known better than by its line.
    `caller` is the frame of another thread, for which this one works.
    """
    node = running_node()
    chain: list[object] = [kernel, trace, node]
    add = chain.append
    for each in (frame, caller):
        while each is not None:
            add(id(each.f_code))
            add(each.f_lasti)
            each = each.f_back
    key = hash(tuple(chain))
    if (location := _located.get(key)) is None:
        if len(_located) >= _KEPT:
            _located.clear()
            _held.clear()
        frames = [*_outwards(frame), *_outwards(caller)]
        _held.update((id(each.f_code), each.f_code) for each in frames)
        location = _located[key] = _location(frames, kernel, trace, *node)
    return location


def frame_of(thread: int) -> FrameType | None:
    return sys._current_frames().get(thread)


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _location(
    frames: Sequence[FrameType], kernel: str, trace: str | None, node: str, forward: Frame | None
) -> Location:
    stack: list[Frame] = []
    scratch = False
    # Dynamo's stand-in for the compiled function has no true line. The trace has.
    compiled: Frame | None = None
    for frame in frames:
        code, line = frame.f_code, frame.f_lineno or 0
        if (program := frame.f_globals.get(PROGRAM)) is not None:
            traced = _frames_in(trace or program.trace(line))
            if not any(each.kind == "user" for each in stack):
                scratch = program.writes_scratch(line)
        elif kind_of(code.co_filename) == "fx":
            traced = _frames_in(fx_stack_trace(frame))
        else:
            own = frame_at(code.co_filename, line, code.co_name)
            if compiled and (own.file, own.function) == (compiled.file, compiled.function):
                compiled = None
            elif own.kind != "ours" and not _starts_a_process(own, stack):
                stack.append(own)
            continue
        if traced and compiled is None:
            stack += traced
            compiled = traced[-1]
    outside = [frame for frame in stack if frame.kind in ("user", "library")]
    if not outside:
        return UNKNOWN
    shown = next((frame for frame in outside if frame.kind == "user"), outside[0])
    inner = outside[0]
    library = f"{'/'.join(Path(inner.file).parts[-2:])}:{inner.line}" * (inner is not shown)
    where = shown.file, shown.line, shown.source
    return Location(*where, kernel or library, scratch, tuple(stack[:_DEEPEST]), node, forward)


def _starts_a_process(frame: Frame, inside: Sequence[Frame]) -> bool:
    """multiprocessing starts a child with `python -c`, which is no line of the user's."""
    return frame.file == "<string>" and bool(inside) and inside[-1].function == "spawn_main"


@lru_cache(maxsize=8192)
def _frames_in(trace: str) -> tuple[Frame, ...]:
    found = reversed(_TRACE_FRAME.findall(trace))
    frames = (frame_at(file, int(line), function) for file, line, function in found)
    return tuple(frame for frame in frames if frame.kind != "ours")
