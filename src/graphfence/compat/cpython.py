"""What the taps need of CPython itself.

A few methods of types written in C order threads or streams, on objects that may be older than the
taps: `acquire` and `release` of locks, `put` and `get` of SimpleQueue, and `query` of torch's Event
and Stream. A wrapper around their constructors would miss the old objects, and a profiler hook does
not hear of `with lock`. So these are replaced in their types. No other sealed type is touched.
"""

import _thread
import builtins
import ctypes
import gc
import inspect
import operator
import queue
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import chain, compress, repeat
from types import FrameType
from typing import Any

import torch

# The Pythons on which the canaries of this file and of unwinding.py have passed.
TESTED = ("cpython-311", "cpython-312", "cpython-313", "cpython-314")
SEALED = (_thread.LockType, _thread.RLock, queue.SimpleQueue, torch.Event, torch.Stream)

_IMMUTABLE_TYPE = 1 << 8
_ABSENT = object()


def this_python() -> str:
    """With the flags of a debug or free-threaded build."""
    version = "".join(map(str, sys.version_info[:2]))
    return f"{sys.implementation.name}-{version}{sys.abiflags}"


def is_tested() -> bool:
    return this_python() in TESTED


def assign(owner: object, name: str, value: object) -> None:
    """setattr, also for the sealed types."""
    if isinstance(owner, type) and owner in SEALED and owner.__flags__ & _IMMUTABLE_TYPE:
        (namespace,) = gc.get_referents(vars(owner))
        if value is _ABSENT:
            del namespace[name]
        else:
            namespace[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    elif value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def assign_until(undo: ExitStack, owner: object, name: str, value: object) -> None:
    """When `undo` closes, the owner has its own attribute back, or none."""
    undo.callback(assign, owner, name, vars(owner).get(name, _ABSENT))
    assign(owner, name, value)


def allow_imports_in(named_tuples: Iterable[type]) -> None:
    """Gives their constructors the __import__ that they lack.

    The collector may free a CUDA tensor under any frame, and PyTorch's trace then imports its
    callbacks through that frame's builtins.
    """
    for cls in named_tuples:
        cls.__new__.__globals__["__builtins__"]["__import__"] = builtins.__import__


def local_variables(frame: FrameType) -> dict[str, Any]:
    """Returns a copy of a frame's local variables, without keeping their values alive.

    Before Python 3.13, reading `f_locals` leaves a snapshot on the frame, which would hold the
    program's tensors after it has deleted them. The snapshot is emptied again, unless the program
    has it too, from `locals()`. This can go when 3.13 is the oldest supported version.
    """
    snapshot, code = frame.f_locals, frame.f_code
    variables = dict(snapshot)
    is_snapshot = type(snapshot) is dict and code.co_flags & inspect.CO_OPTIMIZED
    # The three references are the frame's, ours, and the argument of this call.
    if is_snapshot and sys.getrefcount(snapshot) == 3 and frame.f_trace is None:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables


def tracked_objects() -> list[Any]:
    """`gc.get_objects()` without its tuples, so that it is safe to hold while other threads run.

    CPython builds a tuple from an iterator by resizing it, which raises a `SystemError` if anyone
    else refers to it. All three steps below run in C, so no other thread runs between them.
    """
    everything: list[Any] = []
    is_kept = map(operator.is_not, map(type, everything), repeat(tuple))
    steps: tuple[Callable[[], Any], ...] = (
        partial(everything.extend, chain.from_iterable(map(operator.call, [gc.get_objects]))),
        partial(list, compress(everything, is_kept)),
        everything.clear,
    )
    # The result is made after the snapshot. If it contained itself, the cycle would keep every
    # tensor of the program alive until the next collection.
    _, kept, _ = map(operator.call, steps)
    return kept
