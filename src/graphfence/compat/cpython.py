"""What the taps need of CPython itself."""

import builtins
import ctypes
import gc
from collections.abc import Iterable
from contextlib import ExitStack

_IMMUTABLE_TYPE = 1 << 8
_ABSENT = object()


def assign(owner: object, name: str, value: object) -> None:
    """setattr, also for a method of a built-in type: any lock may be older than the taps."""
    if isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE:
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
