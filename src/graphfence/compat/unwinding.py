"""Keeps an exception alive across a callback that PyTorch makes while the exception unwinds.

Unwinding frees tensors, and the CUDA trace then calls Python without setting the exception aside.
Its first step, an import of torch.cuda, would fail and take the exception with it, which leaves
the program a SystemError. So the import takes the exception, and the last step, the release of the
callback's result, gives it back.
"""

import builtins
import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from itertools import repeat
from threading import get_ident
from types import FrameType, ModuleType
from typing import Any

from graphfence.compat.cpython import assign_until
from graphfence.compat.dispatch import hide_from_dynamo

_TP_FINALIZE = 80
_POINTER = ctypes.sizeof(ctypes.c_void_p)


def _api(name: str, result: Any, *arguments: Any) -> Any:
    """A function of Python's C API. ctypes raises whatever exception is set when it returns."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_restore = _api("PyErr_Restore", None, *[ctypes.c_void_p] * 3)

# By thread and by the frame that is interrupted, because a callback may itself free a tensor.
_set_aside: dict[tuple[int, FrameType | None], tuple[int | None, ...]] = {}


class _Slot(ctypes.Structure):
    _fields_ = (("slot", ctypes.c_int), ("function", ctypes.c_void_p))


class _TypeSpec(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("basicsize", ctypes.c_int),
        ("itemsize", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.POINTER(_Slot)),
    )


@functools.cache
def _called_on_release() -> type:
    """A `partial` that is its own finalizer. What it raises stays set, unlike with `__del__`."""
    call = ctypes.cast(ctypes.pythonapi.PyObject_CallNoArgs, ctypes.c_void_p)
    slots = (_Slot * 2)(_Slot(_TP_FINALIZE, call))
    spec = _TypeSpec(b"graphfence.CalledOnRelease", 0, 0, 0, slots)
    make = _api("PyType_FromSpecWithBases", ctypes.py_object, ctypes.c_void_p, ctypes.py_object)
    return make(ctypes.byref(spec), functools.partial)


def _importer(original: Callable[..., Any]) -> object:
    """Stands for `original`, and takes the exception while Python looks for its `__call__`.

    All is C until the exception is safe, since the entry of a Python function may run a debugger, a
    profiler, the collector or another thread. No frame of ours is left under an import.
    """

    def set_aside(parts: tuple[int | None, ...]) -> Callable[..., Any]:
        if parts[0] is not None:
            _set_aside[get_ident(), sys._getframe().f_back] = parts
        return original

    hide_from_dynamo(set_aside)
    fetched = (ctypes.c_void_p * 3)()
    places = [ctypes.c_void_p(ctypes.addressof(fetched) + i * _POINTER) for i in range(3)]
    fetch = _api("PyErr_Fetch", None)
    # With no types, ctypes calls nothing to convert an argument. A result type may be any function.
    fetch.argtypes = None
    fetch.restype = functools.partial(next, map(set_aside, map(tuple, repeat(fetched))))

    # A pointer, so that ctypes takes it as one more argument, which C ignores.
    class Importer(ctypes.c_void_p):
        __call__ = property(functools.partial(fetch, *places))

    return functools.update_wrapper(Importer(), original)


class _Builtins(ModuleType):
    """A lookup drops the exception when it goes on to a second class, so the first has these."""

    __spec__ = __import__ = None

    def __reduce__(self) -> tuple[Any, ...]:
        return import_module, ("builtins",)


def _giving_back(original: Callable[..., None]) -> Callable[..., object]:
    def fire_callbacks(*args: int) -> object:
        original(*args)
        if _set_aside:
            parts = _set_aside.pop((get_ident(), sys._getframe().f_back), None)
            if parts is not None:
                return _called_on_release()(_restore, *parts)
        return None

    hide_from_dynamo(fire_callbacks)
    return fire_callbacks


@contextmanager
def exceptions_kept(registries: Iterable[Any]) -> Iterator[None]:
    """`registries` must be all that the trace fires, whether or not anything listens to them."""
    with ExitStack() as undo:
        for registry in registries:
            assign_until(undo, registry, "fire_callbacks", _giving_back(registry.fire_callbacks))
        # What Python reads on its way to __import__, from a script or a thread with no frame.
        vars(builtins.__spec__)["_initializing"] = False
        assign_until(undo, ModuleSpec, "_initializing", None)
        undo.callback(setattr, builtins, "__class__", type(builtins))
        builtins.__class__ = _Builtins
        original = builtins.__import__
        ours = vars(builtins)["__import__"] = _importer(original)
        try:
            yield
        finally:
            # The program may have put an import hook of its own on top.
            if builtins.__import__ is ours:
                builtins.__import__ = original
