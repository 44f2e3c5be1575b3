"""The tap on what reaches a tensor's memory without an op: lists, arrays, text, files, resizing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.findings import UNKNOWN
from graphfence.checker.analysis.phrases import place
from graphfence.checker.tracing import places
from graphfence.checker.tracing.patching import Patches
from graphfence.checker.tracing.tensors import has_bytes, is_plain
from graphfence.checker.tracing.tracer import Tracer
from graphfence.compat import dispatch


def tap_host_access(tracer: Tracer, patches: Patches) -> None:
    def read(original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_plain(tensor) and not tracer.local.muted:
            if tracer.before_op is not None:
                tracer.before_op()
            if not tracer.can_skip((tensor,)):
                tracer.touch(original.__name__, [tensor], [])
            if tracer.on_captured_op is not None and original.__name__ != "__repr__":
                tracer.muted(tracer.on_captured_op, original.__name__, [tensor], [])
        return original(tensor, *args, **kwargs)

    def pickled(original: Callable[..., Any], tensor: torch.Tensor, protocol: int) -> Any:
        is_shallow_copy = _package(sys._getframe(1)) == "copy"
        return original(tensor, protocol) if is_shallow_copy else read(original, tensor, protocol)

    def raw_pointer(original: Callable[..., Any], tensor: torch.Tensor) -> Any:
        if _package(sys._getframe(1)) == "safetensors":
            return read(original, tensor)
        if places.is_users(sys._getframe(1)) and is_plain(tensor) and has_bytes(tensor):
            tracer.unseen(f"what is done with the raw pointer taken at {place(tracer.locate())}")
        return original(tensor)

    def record_stream(original: Callable[..., Any], tensor: torch.Tensor, s: torch.Stream) -> None:
        # FSDP calls it with dispatch modes off.
        recording(tracer, tensor, s)
        original(tensor, s)

    def resize(original: Callable[..., Any], storage: torch.UntypedStorage, size: int) -> Any:
        if size != storage.nbytes():
            resizing(tracer, storage)
        return original(storage, size)

    # Printing turns dispatch modes off, and so does torch.tensor() of a list of scalar tensors.
    readers = ("tolist", "numpy", "__dlpack__", "__repr__", "__float__", "__index__")
    taps: dict[str, Callable[..., Any]] = dict.fromkeys(readers, read)
    taps.update(__reduce_ex__=pickled, data_ptr=raw_pointer, record_stream=record_stream)
    for name, tap in taps.items():
        dispatch.hide_from_dynamo(tap)
        patches.set(torch.Tensor, name, _TensorMethod(getattr(torch.Tensor, name), tap))
    patches.set(torch.Tensor, "data", _TensorData(tracer, torch.Tensor.data))
    patches.around(torch.UntypedStorage, "resize_", resize)


def resizing(tracer: Tracer, storage: torch.UntypedStorage) -> None:
    device = storage.device
    if storage.nbytes() and device.type in ("cpu", "cuda") and not tracer.local.muted:
        stream = tracer.streams.current(device.index) if device.type == "cuda" else None
        use = tracer.storages.whole(storage, True, tracer.locate())
        tracer.emit(ev.Resize(tracer.thread(), stream, use))


def recording(tracer: Tracer, tensor: torch.Tensor, stream: torch.Stream) -> None:
    if is_plain(tensor) and tensor.is_cuda and has_bytes(tensor):
        use = tracer.storages.use(tensor, False, UNKNOWN)
        tracer.emit(ev.RecordStream(use, tracer.streams.of(stream)))


def rebinding(tracer: Tracer, old: torch.Tensor, new: torch.Tensor) -> None:
    """A parameter is about to be replaced. A graph goes on with the old one, freed or not."""
    if not tracer.detector.graphs.is_watching or tracer.local.muted:
        return
    if not all(is_plain(each) and each.is_cuda and has_bytes(each) for each in (old, new)):
        return
    if old.shape == new.shape and old.untyped_storage() is not new.untyped_storage():
        uses = (tracer.storages.use(each, False, tracer.locate()) for each in (old, new))
        tracer.emit(ev.Rebind(tracer.thread(), *uses))


@contextmanager
def repointing(tracer: Tracer, tensor: torch.Tensor) -> Iterator[None]:
    """A collective holds its tensor, and so loses the storage if the tensor is given another."""
    known = is_plain(tensor) and has_bytes(tensor) and tracer.storages.has_history(tensor)
    storage = tensor.untyped_storage() if known else None
    yield
    if storage is not None and dispatch.is_last_reference(storage):
        resizing(tracer, storage)


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


class _TensorData:
    """`Tensor.data`, with a tap on assigning to it."""

    def __init__(self, tracer: Tracer, original: Any) -> None:
        self._tracer, self._original = tracer, original

    def __get__(self, tensor: torch.Tensor | None, owner: type) -> Any:
        return self._original.__get__(tensor, owner)

    def __set__(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        if isinstance(tensor, torch.nn.Parameter) and isinstance(data, torch.Tensor):
            rebinding(self._tracer, tensor, data)
        with repointing(self._tracer, tensor):
            self._original.__set__(tensor, data)


class _TensorMethod:
    """A tapped method of Tensor. Dynamo has to meet the original, or it breaks the graph."""

    def __init__(self, original: Any, tap: Callable[..., Any]) -> None:
        self._original, self._tap = original, tap

    def __get__(self, tensor: torch.Tensor | None, owner: type) -> Any:
        if tensor is None or dispatch.is_compiling():
            return self._original.__get__(tensor, owner)
        return partial(self._tap, self._original, tensor)
