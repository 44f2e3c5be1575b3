"""The tap on CUDA graphs, captured by hand or by cudagraph trees."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.calls import Captured, Replayed
from graphfence.checker.tracing.patching import Patches
from graphfence.checker.tracing.tracer import Tracer


@dataclass(slots=True)
class _Graph:
    number: int
    device: int
    collectives: int = 0


class GraphTap:
    """PyTorch's own ops in these calls, on the generator's state, are muted."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._graphs: weakref.WeakKeyDictionary[Any, _Graph] = weakref.WeakKeyDictionary()
        self._dropped: list[_Graph] = []

    def install(self, patches: Patches) -> None:
        patches.around(torch.cuda.CUDAGraph, "capture_begin", self._begin)
        patches.around(torch.cuda.CUDAGraph, "capture_end", self._end)
        patches.around(torch.cuda.CUDAGraph, "replay", self._replay)

    def _begin(self, original: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
        tracer = self._tracer
        tracer.muted(original, graph, *args, **kwargs)
        while self._dropped:
            tracer.publish(Captured(self._dropped.pop().number, ()))
        known = self._graphs[graph] = _Graph(tracer.token().id, tracer.streams.device())
        weakref.finalize(graph, self._drop, known).atexit = False
        tracer.captured[known.number] = []
        tracer.emit(ev.BeginCapture(known.number, tracer.streams.current(known.device)))

    def _end(self, original: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> Any:
        tracer, known = self._tracer, self._graphs.get(graph)
        if known is not None and known.number in tracer.captured:
            # First, so that a collective left open is reported before CUDA raises.
            tracer.emit(ev.EndCapture(known.number, tracer.locate()))
            tracer.counts["cuda_graphs"] += 1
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
            token, stream = tracer.token().id, tracer.streams.current(known.device)
            tracer.counts["replays"] += 1
            tracer.counts["collectives"] += known.collectives
            tracer.emit(ev.Replay(tracer.thread(), stream, known.number, token, tracer.locate()))
            if known.collectives:
                tracer.publish(Replayed(known.number, token))
        tracer.muted(original, graph)

    def _drop(self, known: _Graph) -> None:
        self._tracer.post(ev.DropGraph(known.number))
        if known.collectives:
            self._dropped.append(known)
