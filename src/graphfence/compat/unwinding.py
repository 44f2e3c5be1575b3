"""Keeps an exception alive across a callback that PyTorch makes while the exception unwinds.

Unwinding frees tensors, and the CUDA trace then calls Python without setting the exception aside.
Its first step, an import of torch.cuda, would fail and take the exception with it, which leaves
the program a SystemError. So the import takes the exception, and the last step, the release of the
callback's result, gives it back.
"""

import builtins
import ctypes
import dis
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from threading import get_ident
from types import CodeType, FrameType, ModuleType
from typing import Any

from graphfence.compat.cpython import assign_until
from graphfence.compat.dispatch import hide_from_dynamo

_TP_FINALIZE = 80
_IMAGINARY = 1j


def _api(name: str, result: Any, *arguments: Any) -> Any:
    """A function of Python's C API. ctypes raises whatever exception is set when it returns."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_restore = _api("PyErr_Restore", None, *[ctypes.py_object] * 3)
_add_reference = _api("Py_IncRef", None, ctypes.py_object)

# By thread and by the frame that is interrupted, because a callback may itself free a tensor.
_set_aside: dict[tuple[int, FrameType | None], BaseException] = {}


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


def _raised_on_release(error: BaseException) -> object:
    parts = type(error), error, error.__traceback__
    for part in parts:
        _add_reference(part)  # for PyErr_Restore, which takes one of each
    return _called_on_release()(_restore, *parts)


def _taking(original: Callable[..., Any]) -> Callable[..., Any]:
    def __import__(name: str, *args: Any, **kwargs: Any) -> Any:
        error = None
        try:
            # C takes -1 for a possible failure, so this raises an exception that is set. A call
            # would do so too, after telling a profiler.
            _ = _IMAGINARY + -1
        except BaseException as unwinding:
            error = unwinding
        pass  # noqa: PIE790 (the place of the entry)
        if error is not None:
            _set_aside[get_ident(), sys._getframe().f_back] = error
            del error
        return original(name, *args, **kwargs)

    __import__.__code__ = _entered_at_pass(__import__.__code__)
    hide_from_dynamo(__import__)
    return __import__


def _entered_at_pass(code: CodeType) -> CodeType:
    """A function's entry runs debuggers, profilers and the collector, which lose an exception.

    What comes before the entry is hidden from all three, and from tracebacks.
    """
    ops = sorted(dis.get_instructions(code), key=lambda op: getattr(op.positions, "lineno", 0) or 0)
    offsets = {op.opname: op.offset for op in ops}
    entry, last = offsets["RESUME"], offsets["NOP"]
    raw = bytearray(code.co_code)
    raw[entry : entry + 2], raw[last : last + 2] = raw[last : last + 2], raw[entry : entry + 2]
    return code.replace(co_code=bytes(raw))


def _giving_back(original: Callable[..., None]) -> Callable[..., object]:
    def fire_callbacks(*args: int) -> object:
        original(*args)
        if _set_aside:
            error = _set_aside.pop((get_ident(), sys._getframe().f_back), None)
            if error is not None:
                return _raised_on_release(error)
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
        # Each class gets a default, as a lookup drops the exception when it tries a second class.
        vars(builtins.__spec__)["_initializing"] = False
        assign_until(undo, ModuleSpec, "_initializing", None)
        assign_until(undo, ModuleType, "__spec__", None)
        assign_until(undo, ModuleType, "__import__", None)
        original = builtins.__import__
        ours = builtins.__import__ = _taking(original)
        try:
            yield
        finally:
            # The program may have put an import hook of its own on top.
            if builtins.__import__ is ours:
                builtins.__import__ = original
