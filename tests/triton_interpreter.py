"""Patches of Triton's interpreter, which check bounds, mend a bug and halve its running time.

The patches for speed remove work that has no effect on any result. They can go once the interpreter
avoids that work.
"""

from dataclasses import replace
from functools import cache

import numpy as np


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


def check_bounds():
    """Fails a kernel that reads or writes memory which belongs to none of its tensors."""
    from triton.runtime import interpreter

    builder, launch, spans = interpreter.InterpreterBuilder, interpreter.GridExecutor.__call__, []

    def launch_with_spans(executor, *args, **kwargs):
        spans[:] = _spans((*args, *kwargs.values()))
        return launch(executor, *args, **kwargs)

    def check(name, pointers_at, mask_at):
        access = getattr(builder, name)

        def checked(self, *args):
            pointers, mask = np.broadcast_arrays(args[pointers_at].data, args[mask_at].data)
            _require_inside(pointers[mask.astype(bool)], spans)
            return access(self, *args)

        setattr(builder, name, checked)

    interpreter.GridExecutor.__call__ = launch_with_spans
    check("create_masked_load", pointers_at=0, mask_at=1)
    check("create_masked_store", pointers_at=0, mask_at=2)
    check("create_atomic_rmw", pointers_at=1, mask_at=3)


def _spans(arguments):
    """For each tensor, the addresses of its first byte and of its last."""
    for argument in arguments:
        # A descriptor holds its tensor in `base`.
        tensor = getattr(argument, "base", argument)
        if isinstance(argument, tuple):
            yield from _spans(argument)
        elif hasattr(tensor, "data_ptr") and tensor.numel():
            last = int(np.dot(np.subtract(tensor.shape, 1), tensor.stride()))
            yield tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize - 1


def _require_inside(addresses, spans):
    if not addresses.size:
        return
    low, high = int(addresses.min()), int(addresses.max())
    if any(first <= low and high <= last for first, last in spans):
        return
    # One access may reach into several tensors.
    for first, last in spans:
        addresses = addresses[(addresses < first) | (addresses > last)]
    if addresses.size:
        raise IndexError(f"address {int(addresses[0]):#x} is in none of the kernel's tensors")
