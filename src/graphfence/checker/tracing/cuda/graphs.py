"""The tap on CUDA graphs, captured by hand or by cudagraph trees."""

import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.calls import Captured, Replayed
from graphfence.checker.tracing.cuda.frozen import Freezer, Value
from graphfence.checker.tracing.ops.eager import OpTap
from graphfence.checker.tracing.ops.host import rebinding
from graphfence.checker.tracing.patching import Patches, hidden
from graphfence.checker.tracing.tracer import Tracer
from graphfence.compat import dispatch
from graphfence.compat.generated import in_graph_trees


@dataclass(slots=True)
class _Graph:
    """`capture` undoes what was set up for the time of the capture."""

    number: int
    device: int
    collectives: int = 0
    capture: ExitStack = field(default_factory=ExitStack)
    values: list[Value] = field(default_factory=list)
    drop: Callable[[], object] = lambda: None


class GraphTap:
    """PyTorch's own ops in these calls, on the generator's state, are muted."""

    def __init__(self, tracer: Tracer, ops: OpTap, patches: Patches) -> None:
        self._tracer, self._ops, self._patches = tracer, ops, patches
        self._graphs: weakref.WeakKeyDictionary[Any, _Graph] = weakref.WeakKeyDictionary()
        self._dropped: list[_Graph] = []
        self._watches_modules = False

    def install(self) -> None:
        self._patches.around(torch.cuda.CUDAGraph, "capture_begin", self._begin)
        self._patches.around(torch.cuda.CUDAGraph, "capture_end", self._end)
        self._patches.around(torch.cuda.CUDAGraph, "replay", self._replay)
        self._patches.around(torch.cuda.CUDAGraph, "reset", self._reset)

    def _begin(self, original: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
        tracer = self._tracer
        tracer.muted(original, graph, *args, **kwargs)
        while self._dropped:
            tracer.publish(Captured(self._dropped.pop().number, ()))
        known = self._graphs[graph] = _Graph(tracer.token().id, tracer.streams.device())
        known.drop = finalizer = weakref.finalize(graph, self._drop, known)
        finalizer.atexit = False
        tracer.captured[known.number] = []
        # Its replays may come in steps that are checked.
        known.capture.enter_context(self._ops.awake())
        by_hand = not in_graph_trees(sys._getframe())
        stream = tracer.streams.current(known.device)
        tracer.emit(ev.BeginCapture(known.number, stream, by_hand, thread=tracer.thread()))
        if by_hand:
            self._follow_host(known)

    def _follow_host(self, known: _Graph) -> None:
        tracer, freezer = self._tracer, Freezer(self._tracer)
        tracer.on_captured_op = freezer.op
        known.capture.callback(self._keep_values, known, freezer)
        known.capture.callback(setattr, tracer, "on_captured_op", None)
        known.capture.callback(register_optimizer_step_pre_hook(freezer.step).remove)
        if not self._watches_modules:
            self._watches_modules = True
            hook = register_module_parameter_registration_hook(hidden(self._registering()))
            self._patches.callback(hook.remove)

    def _keep_values(self, known: _Graph, freezer: Freezer) -> None:
        """A value that is set anew for each capture is each graph's own, and meant to differ."""
        known.values = freezer.values()
        taken = {(value.space, value.name) for value in known.values}
        for other in list(self._graphs.values()):
            other.values = [
                value
                for value in other.values
                if (value.space, value.name) not in taken or not value.outdated(other.number)
            ]

    def _registering(self) -> Callable[..., None]:
        def hook(module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
            if (old := dispatch.parameter_of(module, name)) is not None:
                rebinding(self._tracer, old, parameter)

        return hook

    def _end(self, original: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> Any:
        tracer, known = self._tracer, self._graphs.get(graph)
        if known is not None and known.number in tracer.captured:
            # First, so that a collective left open is reported before CUDA raises.
            tracer.emit(ev.EndCapture(known.number, tracer.locate()))
            tracer.counts["cuda_graphs"] += 1
            known.capture.close()
            if calls := tuple(tracer.captured.pop(known.number)):
                known.collectives = len(calls)
                tracer.publish(Captured(known.number, calls))
        return tracer.muted(original, graph, *args, **kwargs)

    def _replay(self, original: Callable[..., None], graph: Any) -> None:
        tracer, known = self._tracer, self._graphs.get(graph)
        if known is None:
            tracer.unseen("a CUDA graph that was captured before checking began")
            tracer.incomplete("a replayed CUDA graph was not seen: capture it inside the block")
        elif not tracer.local.muted:
            for value in list(known.values):
                if event := value.outdated(known.number):
                    tracer.post(event)
                    known.values.remove(value)
            token, stream = tracer.token().id, tracer.streams.current(known.device)
            tracer.counts["replays"] += 1
            tracer.counts["collectives"] += known.collectives
            tracer.emit(ev.Replay(tracer.thread(), stream, known.number, token, tracer.locate()))
            if known.collectives:
                tracer.publish(Replayed(known.number, token))
        tracer.muted(original, graph)

    def _reset(self, original: Callable[..., None], graph: Any) -> None:
        if (known := self._graphs.pop(graph, None)) is not None:
            known.drop()
        original(graph)

    def _drop(self, known: _Graph) -> None:
        self._tracer.post(ev.DropGraph(known.number))
        if known.collectives:
            self._dropped.append(known)
