"""The tap on CUDA's streams, events and caching allocator."""

import sys
from collections.abc import Callable
from typing import Any, get_args

import torch

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.calls import Record
from graphfence.checker.analysis.regions import Region
from graphfence.checker.tracing.patching import Patches
from graphfence.checker.tracing.tensors import CUDA
from graphfence.checker.tracing.threads.stalls import Stalls
from graphfence.checker.tracing.tracer import Tracer
from graphfence.compat.cpython import allow_imports_in
from graphfence.compat.cuda_trace import gpu_trace


class StreamTap:
    """An event's handle is its token. PyTorch sets the stream's device before it calls back."""

    def __init__(self, tracer: Tracer, stalls: Stalls) -> None:
        self._tracer, self._stalls, self._names = tracer, stalls, tracer.streams

    def install(self, patches: Patches) -> None:
        allow_imports_in([*get_args(ev.Event), *get_args(Record), ev.Use, Region])
        patches.enter_context(
            gpu_trace(
                record=self._record,
                wait=self._wait,
                delete=self._delete,
                sync_event=self._sync_event,
                sync_stream=self._sync_stream,
                sync_device=self._sync_device,
                allocate=self._allocate,
                deallocate=self._deallocate,
            )
        )
        # A query that succeeds is as good as a synchronization, and is not in the trace.
        for event in (torch.cuda.Event, torch.Event):
            patches.around(event, "query", self._query_event)
        for stream in (torch.cuda.Stream, torch.Stream):
            patches.around(stream, "query", self._query_stream)

    def _stream(self, handle: int) -> str:
        device = self._names.device()
        self._names.current(device)
        kind = "NCCL stream" if self._tracer.local.launching else "stream"
        return self._names.name(device, handle, kind)

    def _order(self, event: ev.Event) -> None:
        local = self._tracer.local
        if local.muted:
            return
        local.orderings += 1
        if local.held is None:
            self._tracer.post(event)
        else:
            local.held.append(event)

    def _block(self, event: ev.Synchronize | ev.Acquire) -> None:
        # Above the callback are the registry and its guard, and above those the blocking call.
        self._stalls.syncing(event, sys._getframe(3).f_back)
        self._order(event)

    def _record(self, event: int, stream: int) -> None:
        self._order(ev.Release(self._tracer.thread(), self._stream(stream), event))

    def _wait(self, event: int, stream: int) -> None:
        self._order(ev.Acquire(self._tracer.thread(), self._stream(stream), event))

    def _delete(self, event: int) -> None:
        held = self._tracer.local.held
        (self._tracer.post if held is None else held.append)(ev.Forget(event))

    def _sync_event(self, event: int) -> None:
        self._block(ev.Acquire(self._tracer.thread(), None, event))

    def _sync_stream(self, stream: int) -> None:
        self._block(ev.Synchronize(self._tracer.thread(), (self._stream(stream),)))

    def _sync_device(self) -> None:
        streams = self._names.on_device(self._names.device())
        self._block(ev.Synchronize(self._tracer.thread(), streams))

    def _allocate(self, address: int) -> None:
        self._tracer.post(ev.Allocate(CUDA, address, self._names.current(self._names.device())))

    def _deallocate(self, address: int) -> None:
        self._tracer.freed(CUDA, address)

    def _query_event(self, original: Callable[..., bool], event: Any) -> bool:
        done = original(event)
        if done:
            handle = event.cuda_event if isinstance(event, torch.cuda.Event) else event.event_id
            self._order(ev.Acquire(self._tracer.thread(), None, handle))
        return done

    def _query_stream(self, original: Callable[..., bool], stream: Any) -> bool:
        done = original(stream)
        if done and stream.device.type == "cuda":
            self._order(ev.Synchronize(self._tracer.thread(), (self._names.of(stream),)))
        return done
