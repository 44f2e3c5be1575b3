"""Patches of Triton's interpreter: one mends a bug, and the others halve its running time.

Those remove work that has no effect on any result, and can go once the interpreter avoids it.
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


def keep_broadcast_masks_boolean():
    """The interpreter labels a comparison with its operands' dtype, and broadcasts it as that.

    Triton 3.9 then refuses the result as a mask. This can go once comparisons are labelled int1.
    """
    from triton.runtime import interpreter

    splat = interpreter.InterpreterBuilder.create_splat

    def splat_as_boolean(builder, shape, scalar):
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, interpreter.tl.int1)
        return splat(builder, shape, scalar)

    interpreter.InterpreterBuilder.create_splat = splat_as_boolean
