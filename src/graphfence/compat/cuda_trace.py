"""PyTorch's trace of CUDA events, synchronizations and allocations, also those made in C++."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from graphfence.compat.hooks import hook, native_flag
from graphfence.compat.unwinding import exceptions_kept

_REGISTRIES = {
    "create_event": "EventCreationCallbacks",
    "create_stream": "StreamCreationCallbacks",
    "record": "EventRecordCallbacks",
    "wait": "EventWaitCallbacks",
    "delete": "EventDeletionCallbacks",
    "sync_event": "EventSynchronizationCallbacks",
    "sync_stream": "StreamSynchronizationCallbacks",
    "sync_device": "DeviceSynchronizationCallbacks",
    "allocate": "MemoryAllocationCallbacks",
    "deallocate": "MemoryDeallocationCallbacks",
}


def raw_queries() -> tuple[Callable[[], int], Callable[[int], int]]:
    """The current device, and a device's current stream, at a tenth of the public calls' cost."""
    return hook("torch._C:_cuda_getDevice"), hook("torch._C:_cuda_getCurrentRawStream")


@contextmanager
def gpu_trace(**callbacks: Callable[..., None]) -> Iterator[None]:
    """PyTorch has no call that switches the trace off again, so its flag is written directly."""
    is_on = native_flag("c10::impl::GPUTrace::haveState")
    registries = {kind: f"torch.cuda._gpu_trace:{name}" for kind, name in _REGISTRIES.items()}
    with ExitStack() as undo:
        for kind, callback in callbacks.items():
            listeners = hook(f"{registries[kind]}.callback_list")
            listeners.append(callback)
            undo.callback(listeners.remove, callback)
        undo.enter_context(exceptions_kept(map(hook, registries.values())))
        undo.callback(setattr, is_on, "value", is_on.value)
        hook("torch._C:_activate_gpu_trace")()
        is_on.value = True
        yield
