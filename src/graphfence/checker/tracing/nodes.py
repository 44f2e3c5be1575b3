"""Remembers which line of a forward pass made each of autograd's nodes.

Autograd numbers the nodes of each thread, and makes an op's node before the op reaches a dispatch
mode. So the line is that of the op in which the count is first seen to have risen.
"""

import sys
from functools import lru_cache
from threading import get_ident
from types import CodeType, FrameType

import torch

from graphfence.checker.analysis.findings import Frame
from graphfence.checker.tracing.frames import PROGRAM, frame_at, kind_of
from graphfence.compat.dispatch import autograd_node
from graphfence.compat.nodes import next_node_number, number_of

_NODES = 1 << 15
_THREADS = 64
_OUTSIDE = ("user", "library")


class _Made:
    """One thread's latest nodes, each with its number, code and instruction."""

    __slots__ = ("count", "nodes")

    def __init__(self) -> None:
        self.count = -1
        self.nodes: dict[int, tuple[int, CodeType, int]] = {}


_threads: dict[int, _Made] = {}


def note_forward() -> bool:
    """Call this for each op that a dispatch mode sees. Returns whether the op has a new node."""
    count, made = next_node_number(), _threads.get(get_ident())
    if made is None:
        if len(_threads) >= _THREADS:
            _threads.pop(min(_threads.copy().items(), key=lambda item: item[1].count)[0], None)
        made = _threads[get_ident()] = _Made()
    elif made.count == count:
        return False
    made.count = count
    frame: FrameType | None = sys._getframe(1)
    if not torch.is_grad_enabled():
        frame = _applier(frame) or frame
    while frame is not None:
        code = frame.f_code
        if kind_of(code.co_filename) in _OUTSIDE and PROGRAM not in frame.f_globals:
            made.nodes[(count - 1) % _NODES] = count - 1, code, frame.f_lasti
            break
        frame = frame.f_back
    return True


def _applier(frame: FrameType | None) -> FrameType | None:
    """Returns the caller of the running custom Function, whose `forward` is a static method."""
    while frame is not None:
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] != ("self",):
            return frame.f_back
        frame = frame.f_back
    return None


def running_node() -> tuple[str, Frame | None]:
    """The name of the node that this thread runs, if any, and its forward line if that is known."""
    if (node := autograd_node()) is None:
        return "", None
    name, number = node.name(), number_of(node)
    found = {
        thread: entry
        for thread, made in _threads.copy().items()
        if (entry := made.nodes.get(number % _NODES)) and entry[0] == number
    }
    # Of several threads that have made a node of this number, only our own is a fair guess.
    entry = next(iter(found.values())) if len(found) == 1 else found.get(get_ident())
    # A compiled graph's kernels have their own forward lines.
    if entry is None or name == "CompiledFunctionBackward":
        return name, None
    return name, _frame(entry[1].co_filename, entry[1], entry[2])


@lru_cache(maxsize=8192)
def _frame(file: str, code: CodeType, instruction: int) -> Frame:
    """`file` is in the key because equal code in two files compares equal."""
    line = next(line for start, end, line in code.co_lines() if start <= instruction < end)
    return frame_at(file, line or code.co_firstlineno, code.co_name)
