"""The dispatcher, autograd and Dynamo, as the checker's taps need them."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from operator import or_
from types import CodeType
from typing import Any

import torch

from graphfence.compat.hooks import hook

# The only way to see every eager op. Without this method a mode turns torch.compile off.
DispatchMode: Any = hook("torch.utils._python_dispatch:TorchDispatchMode")
hook("torch.utils._python_dispatch:TorchDispatchMode.ignore_compile_internals")
HigherOrderOperator = hook("torch._ops:HigherOrderOperator")

# Entering a mode with `with` sets process-wide flags, which is wrong when threads do it.
push_mode = hook("torch._C:_push_on_torch_dispatch_stack")
_pop_mode = hook("torch._C:_pop_torch_dispatch_stack")
mode_count = hook("torch._C:_len_torch_dispatch_stack")
_mode_at = hook("torch._C:_get_dispatch_stack_at")

# The node that autograd is running on this thread, and whether it is in a backward pass at all.
autograd_node = hook("torch._C:_current_autograd_node")
_graph_task = hook("torch._C:_current_graph_task_id")
RUN_BACKWARD: CodeType = hook("torch.autograd.graph:_engine_run_backward").__code__

_Key = hook("torch._C:DispatchKey")
_keys_of = hook("torch._C:_dispatch_keys")
_BELOW_SELECT = hook("torch._C:_dispatch_keyset_full_after")(_Key.BackendSelect)
_has_kernel = hook("torch._C:_dispatch_has_kernel_for_dispatch_key")
_below_autograd = hook("torch._C:_AutoDispatchBelowADInplaceOrView")
_use_count = hook("torch._C:_storage_Use_Count")
has_storage = hook("torch._C:_has_storage")
# Unlike asking the storage, this makes no Python object for it.
storage_id_of = hook("torch._C:_storage_address")
_python_kernels = hook("torch.library:_impls")
_owners = hook("torch:Tensor._use_count")
_CompileContext = hook("torch._guards:CompileContext")

# Marks code as not Dynamo's to compile, at no cost per call and without importing Dynamo.
_set_strategy = hook("torch._C._dynamo.eval_frame:set_code_exec_strategy")
_SKIP = hook("torch._C._dynamo.eval_frame:_FrameAction.SKIP")
_NEVER_COMPILE = hook("torch._C._dynamo.eval_frame:_FrameExecStrategy")(_SKIP, _SKIP)

# For each tapped op: the library that holds its registration, and its taps from the outermost.
_taps: dict[Any, tuple[torch.library.Library, list[Callable[..., Any]]]] = {}


def pop_mode() -> Any:
    return _pop_mode(None)


def modes() -> list[Any]:
    return [_mode_at(index) for index in range(mode_count())]


def in_backward() -> bool:
    return _graph_task() != -1


def is_compiling() -> bool:
    """Whether this thread, unlike torch.compiler.is_compiling()'s any thread, is in Dynamo."""
    return _CompileContext.try_get() is not None


def schema(op: Any) -> Any:
    return op._schema


def is_composite(op: Any) -> bool:
    return _has_kernel(op.name(), _Key.CompositeImplicitAutograd)


def is_written_in_python(name: str) -> bool:
    prefix = name.replace("::", "/")
    return any(key.startswith((f"{prefix}/", f"{prefix}.")) for key in list(_python_kernels))


def direct_call(op: Any) -> Callable[..., Any]:
    """Calls an op on plain tensors without the Python frame of its own `__call__`."""
    return op._op


def parameter_of(module: torch.nn.Module, name: str) -> torch.Tensor | None:
    return module._parameters.get(name)


def with_python_owner(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the tensors that have a Python reference besides this list.

    All C++ owners together add one reference. One that another thread is just releasing can still
    be counted, so the result may hold a tensor that Python has dropped.
    """
    tensors.append(torch.empty(0, device="cpu"))
    counts = [sys.getrefcount(tensor) - (_owners(tensor) > 1) for tensor in tensors]
    return [tensor for tensor, count in zip(tensors, counts, strict=True) if count > counts[-1]]


def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def is_last_reference(storage: torch.UntypedStorage) -> bool:
    return _use_count(storage._cdata) == 1


def call_below_modes(op: Any, tensors: Iterable[torch.Tensor], args: Any, kwargs: Any) -> Any:
    """Runs an op's kernel from a mode's handler, such that modes see the ops that it calls.

    A handler runs with autocast off, which the kernel would not have had.
    """
    keys = reduce(or_, map(_keys_of, tensors))
    with torch.overrides.enable_reentrant_dispatch(), _below_autograd():
        return op.redispatch(keys & _BELOW_SELECT, *args, **kwargs)


@contextmanager
def tapping(op: Any, tap: Callable[..., Any]) -> Iterator[None]:
    """Calls `tap(kernel, *args)` in place of the op's kernel, on all devices.

    A tap that comes later runs inside the earlier ones. The dispatcher has room for only one Python
    kernel here, so the checker's taps and parity's share it.
    """
    if op not in _taps:
        library = torch.library.Library(op.namespace, "IMPL")
        hide_from_dynamo(_through_taps)
        library.impl(op, partial(_through_taps, op, 0), "BackendSelect", with_keyset=True)
        _taps[op] = library, []
    library, taps = _taps[op]
    taps.append(tap)
    try:
        yield
    finally:
        taps.remove(tap)
        if not taps:
            library._destroy()
            del _taps[op]


def _through_taps(op: Any, depth: int, keys: Any, *args: Any) -> Any:
    _, taps = _taps.get(op, (None, []))
    if depth < len(taps):
        return taps[depth](partial(_through_taps, op, depth + 1, keys), *args)
    # Unlike a kernel from `get_kernel`, this releases the GIL. A launch takes the lock of Gloo's
    # queue, and Gloo's threads hold that lock while they wait for the GIL to free a tensor.
    return op.redispatch(keys & _BELOW_SELECT, *args)


def hide_from_dynamo(function: Any) -> None:
    """Dynamo neither compiles the function and what it calls, nor inlines it."""
    function._torchdynamo_disable = True
    _set_strategy(function.__code__, _NEVER_COMPILE)
