"""Checks a launch's buffers for strided views, overlaps, hidden writes and mixed blocks."""

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from graphfence.checker.analysis import buffers, disagreements, verdicts
from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.findings import Location, Site
from graphfence.checker.analysis.phrases import place
from graphfence.checker.tracing.collectives import c10d_ops
from graphfence.checker.tracing.patching import Patches
from graphfence.checker.tracing.tensors import describe, has_bytes, is_shared
from graphfence.checker.tracing.tracer import Tracer
from graphfence.compat import groups


class _Local(threading.local):
    def __init__(self) -> None:
        # The calls that PyTorch has put aside for the end of a coalesced block.
        self.deferred: list[tuple[weakref.ref[Any], Location]] = []


class Buffers:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._local = tracer, _Local()

    def install(self, patches: Patches) -> None:
        patches.around(groups.DeferredCall, "__init__", self._defer)

    def uses(
        self, tensors: Sequence[list[torch.Tensor]], is_async: bool, location: Location
    ) -> tuple[ev.Use, ...]:
        """`tensors` are those that are read, and those that are written."""
        tracer, uses = self._tracer, []
        for some, written in zip(tensors, (False, True), strict=True):
            for tensor in some:
                if not has_bytes(tensor):
                    tracer.unseen("the buffers of collectives on sparse tensors")
                    continue
                if is_async and is_shared(tensor):
                    tracer.unseen(f"what NumPy does to the buffers of {place(location)}")
                uses.append(tracer.storages.use(tensor, written, location))
        return tuple(uses)

    def check_views(self, spec: c10d_ops.Spec, given: dict[str, Any], location: Location) -> None:
        if (view := c10d_ops.misread(spec, given)) is not None:
            label = f"{describe(view.dtype, view.shape)} with strides {list(view.stride())}"
            self._tracer.found(verdicts.strided(spec.name, label, self._site(spec.name, location)))
        elif (view := c10d_ops.expanded(spec, given)) is not None:
            label = describe(view.dtype, view.shape)
            self._tracer.found(buffers.expanded(label, self._site(spec.name, location)))

    def check(self, launch: ev.Launch, position: int, size: int) -> None:
        tracer = self._tracer
        if len(launch.uses) > 1 and size > 1:
            site = self._site(launch.name, launch.location)
            tracer.found(buffers.overlap(launch, position, size, site))
        for op, arguments, frame in tracer.local.read_only:
            site = self._site(launch.name, launch.location)
            for name, tensor in arguments():
                given = tracer.storages.use(tensor, False, tracer.locate(frame=frame))
                tracer.found(buffers.hidden_write(launch, op, name, given, site))

    def check_batch(self, launches: Sequence[ev.Launch]) -> None:
        site = self._site(launches[0].name, launches[0].location)
        self._tracer.found(buffers.overlap_in_batch(launches, site))

    def check_block(self, inputs: Sequence[torch.Tensor]) -> None:
        """PyTorch gives all the calls of a block the first one's operation and reduction."""
        if not self._local.deferred:
            return
        given, others = {id(tensor) for tensor in inputs}, []
        asked: dict[str, Site] = {}
        for ref, location in self._local.deferred:
            if (call := ref()) is not None and id(call.tensor) in given:
                name = call.op.__name__
                reduces = call.redop is not None
                detail = f"{name}({c10d_ops.reduction(call.redop)})" if reduces else name
                asked.setdefault(detail, replace(self._site(name, location), detail=detail))
            elif call is not None:
                others.append((ref, location))
        self._local.deferred = others
        if len(asked) > 1:
            self._tracer.found(disagreements.coalesced(list(asked.values())[:2]))

    def _defer(self, original: Callable[..., None], call: Any, *args: Any, **kwargs: Any) -> None:
        original(call, *args, **kwargs)
        self._local.deferred.append((weakref.ref(call), self._tracer.locate()))

    def _site(self, name: str, location: Location) -> Site:
        lane = ev.shown(self._tracer.thread())
        return Site("launch", location, self._tracer.detector.rank, lane, time.time(), op=name)
