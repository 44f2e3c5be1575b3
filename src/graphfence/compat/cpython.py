"""What the taps need of CPython itself."""

import builtins
import ctypes
import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_IMMUTABLE_TYPE = 1 << 8


def assign(owner: object, name: str, value: object) -> None:
    """setattr, also for a method of a built-in type: any lock may be older than the taps."""
    if isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE:
        with namespace_of(owner) as namespace:
            namespace[name] = value
    else:
        setattr(owner, name, value)


@contextmanager
def namespace_of(owner: type) -> Iterator[dict[str, Any]]:
    """The attributes of any type, to be changed."""
    (namespace,) = gc.get_referents(vars(owner))
    yield namespace
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def allow_imports_in(named_tuples: Iterable[type]) -> None:
    """Gives their constructors the __import__ that they lack.

    The collector may free a CUDA tensor under any frame, and PyTorch's trace then imports its
    callbacks through that frame's builtins.
    """
    for cls in named_tuples:
        cls.__new__.__globals__["__builtins__"]["__import__"] = builtins.__import__
