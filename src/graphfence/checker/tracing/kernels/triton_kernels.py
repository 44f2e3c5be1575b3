"""The tap on Triton kernels that the program launches itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

from graphfence.checker.tracing.kernels.triton_source import jitted
from graphfence.checker.tracing.patching import Patches
from graphfence.checker.tracing.tensors import tensors_in
from graphfence.checker.tracing.tracer import Tracer

_LAUNCHERS = (
    "triton.runtime.jit:JITFunction.run",
    "triton.runtime.interpreter:InterpretedFunction.run",
)


def tap_triton(tracer: Tracer, patches: Patches) -> None:
    def run(original: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("warmup") or tracer.local.muted or not tracer.active:
            return original(kernel, *args, **kwargs)
        name, written = kernel.fn.__name__, jitted(kernel.fn).written
        given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        # A tensor descriptor, and a tensor reinterpreted as another type, have theirs as `base`.
        tensors = {
            key: tensors_in([value, getattr(value, "base", None)]) for key, value in given.items()
        }
        reads = [tensor for key in tensors.keys() - written for tensor in tensors[key]]
        writes = [tensor for key in written for tensor in tensors.get(key, ())]
        tracer.counts["kernels"] += 1
        tracer.trusted("that a hand-written Triton kernel stays within the tensors it is given")
        if kwargs.get("launch_pdl"):
            tracer.trusted(
                "that a dependent launch (launch_pdl) waits before it touches its inputs"
            )
        if tracer.before_op is not None:
            tracer.before_op()
        tracer.touch(name, reads, writes, partial(tracer.locate, name))
        return tracer.muted(original, kernel, *args, **kwargs)

    for launcher in _LAUNCHERS:
        patches.around_hook(launcher, run)
