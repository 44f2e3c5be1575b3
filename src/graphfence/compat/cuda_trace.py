"""PyTorch's trace of CUDA events, synchronizations and allocations, also those made in C++."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from graphfence.compat.hooks import hook

_REGISTRIES = {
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
    """The trace cannot be switched off again. Afterwards it calls nothing of ours."""
    with ExitStack() as undo:
        for kind, callback in callbacks.items():
            listeners = hook(f"torch.cuda._gpu_trace:{_REGISTRIES[kind]}.callback_list")
            listeners.append(callback)
            undo.callback(listeners.remove, callback)
        hook("torch._C:_activate_gpu_trace")()
        yield
