"""Removes work from Triton's interpreter that has no effect on any result, which is half of it.

Each patch can go once the interpreter avoids that work itself.
"""

from dataclasses import replace
from functools import cache


def speed_up():
    from triton.runtime import interpreter

    _patch_the_language_once_per_launch(interpreter)
    # Each integer operation is tested for overflow, but without `debug` the outcome is ignored.
    options = interpreter.interpreter_builder.options
    if not options.debug:
        interpreter.interpreter_builder.options = replace(options, sanitize_overflow=False)
    _cache_numpy_dtypes(interpreter)


def _patch_the_language_once_per_launch(interpreter):
    """Otherwise every call of a device function walks through all of `triton.language`."""
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    # What gets patched depends only on the globals of the function's module.
    patched = set()

    def patch_once(function):
        if id(function.__globals__) in patched:
            return None
        patched.add(id(function.__globals__))
        return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        try:
            return launch(*args, **kwargs)
        finally:
            patched.clear()

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _cache_numpy_dtypes(interpreter):
    """Otherwise every operation builds a table of all dtypes."""
    of_scalar = cache(interpreter._get_np_dtype)

    def numpy_dtype(dtype):
        scalar = dtype.scalar
        return of_scalar(interpreter.tl.uint64 if scalar.is_ptr() else scalar)

    interpreter._get_np_dtype = numpy_dtype
