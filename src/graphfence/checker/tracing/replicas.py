"""The tap on the values of parameters around optimizer steps, for finding replicas that drift."""

import ctypes
import sys
import time
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from zlib import crc32

import torch
from torch.optim import Optimizer

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.calls import Replicas, Stepped
from graphfence.checker.analysis.findings import UNKNOWN, Location, Site
from graphfence.checker.analysis.regions import Region
from graphfence.checker.analysis.replicas import Parameter, claims
from graphfence.checker.tracing.parameters import Origins, local_part
from graphfence.checker.tracing.tensors import describe, has_bytes
from graphfence.checker.tracing.tracer import Tracer

_VIEWS = 1024
_TELLING = ("broadcast", "all_reduce", "all_gather")


@dataclass(slots=True)
class _Watched:
    """`last` is a step whose parameters have yet to be looked at again."""

    number: int
    optimizer: weakref.ref[Optimizer]
    parameters: list[torch.Tensor]
    compared: list[bool]
    last: Stepped | None = None


class ReplicaTap:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._watched: list[_Watched] = []
        self._numbers = count()
        self._origins = Origins()
        self._launched: set[str] = set()
        self._counts: Counter[tuple[str, tuple[int, ...]]] = Counter()
        # For each view that went through a collective of these, the latest one's name and line.
        self._shared: weakref.WeakKeyDictionary[
            torch.UntypedStorage, dict[tuple[str, Region], tuple[str, Location]]
        ] = weakref.WeakKeyDictionary()
        tracer.before_step.append(lambda optimizer: tracer.muted(self._before, optimizer))
        tracer.after_step.insert(0, lambda *step: tracer.muted(self._after, *step))

    def launch(
        self, name: str, members: tuple[int, ...], given: Sequence[torch.Tensor], at: Location
    ) -> None:
        """`given` are the inputs, or the buffers of a collective that works in place."""
        if len(members) < 2:
            return
        self._launched.add(name)
        if (kind := name.removesuffix("_into_tensor")) not in _TELLING:
            return
        self._counts[kind, members] += 1
        for tensor in filter(has_bytes, given):
            views = self._shared.setdefault(tensor.untyped_storage(), {})
            views.pop(key := (kind, self._at(tensor)), None)
            views[key] = f"{kind} {self._counts[kind, members]} among {members}", at
            if len(views) > _VIEWS:
                del views[next(iter(views))]

    def finish(self) -> None:
        if self._launched and next(self._numbers) == 0:
            self._tracer.trusted("that no replica drifted, since no optimizer took a step")
        for watched in self._watched:
            self._tracer.muted(self._look_again, watched)
        self._watched.clear()

    def _before(self, optimizer: Optimizer) -> None:
        if self._is_capturing():
            return
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        for watched in list(self._watched):
            owner = watched.optimizer()
            if owner is None or owner is optimizer:
                self._look_again(watched)
                if owner is None or [*map(id, watched.parameters)] != [*map(id, parameters)]:
                    self._watched = [each for each in self._watched if each is not watched]
        if not self._tracer.idle and self._find(optimizer) is None:
            self._begin(optimizer, parameters)

    def _after(self, optimizer: Optimizer, step: int) -> None:
        tracer, watched = self._tracer, self._find(optimizer)
        if watched is not None and not tracer.idle and not self._is_capturing():
            lane = ev.shown(tracer.thread())
            op = f"{type(optimizer).__name__}.step"
            site = Site("step", tracer.locate(), tracer.detector.rank, lane, time.time(), op=op)
            watched.last = Stepped(watched.number, step, _digests(watched), (), site)

    def _find(self, optimizer: Optimizer) -> _Watched | None:
        return next((each for each in self._watched if each.optimizer() is optimizer), None)

    def _is_capturing(self) -> bool:
        if self._tracer.captured:
            self._tracer.blind(
                "the values of parameters that an optimizer steps inside a CUDA graph",
                "check replicas in a run without CUDA graphs",
            )
        return bool(self._tracer.captured)

    def _look_again(self, watched: _Watched) -> None:
        if watched.last is not None:
            self._tracer.publish(watched.last._replace(later=_digests(watched)))
            watched.last = None

    def _begin(self, optimizer: Optimizer, tensors: list[torch.Tensor]) -> None:
        known = self._origins.of(tensors, type(optimizer).__name__, sys._getframe())
        parameters, lines = zip(*map(self._described, tensors, known), strict=True)
        made = claims(parameters, self._launched)
        watched = _Watched(next(self._numbers), weakref.ref(optimizer), tensors, [*map(bool, made)])
        self._watched.append(watched)
        if not all(made):
            self._tracer.trusted(
                "that a parameter is no replica if it may be a shard, an expert or a stage's own, "
                "unless DDP, a DTensor, a broadcast or a reduced gradient says so"
            )
        names = tuple(each.name for each in parameters)
        self._tracer.publish(Replicas(watched.number, names, tuple(made), lines, time.time()))

    def _described(
        self, tensor: torch.Tensor, known: Parameter
    ) -> tuple[Parameter, Location | None]:
        if (local := local_part(tensor)) is None:
            return Parameter(known.name, 0, is_split=True), None
        flat = local.reshape(-1)
        broadcast, line = self._latest("broadcast", local)
        gradient = local_part(tensor.grad) if tensor.is_leaf and tensor.grad is not None else None
        return known._replace(
            digest=_digest(tensor),
            is_constant=bool((flat == flat[:1]).all()),
            is_split=known.is_split or bool(self._latest("all_gather", local)[0]),
            broadcast=broadcast,
            reduced="" if gradient is None else self._latest("all_reduce", gradient)[0],
        ), line

    def _latest(self, wanted: str, tensor: torch.Tensor) -> tuple[str, Location | None]:
        """A name for the tensor's place in the latest such collective that held all of it."""
        region, views = self._at(tensor), self._shared.get(tensor.untyped_storage(), {})
        for (kind, view), (name, line) in reversed(views.items()):
            if kind == wanted and view.start <= region.start and region.end <= view.end:
                return f"{name} at {region.start - view.start}", line
        return "", None

    def _at(self, tensor: torch.Tensor) -> Region:
        use = self._tracer.storages.use(tensor, False, UNKNOWN)
        return use.region.moved(-use.base)


def _digests(watched: _Watched) -> tuple[int, ...]:
    pairs = zip(watched.parameters, watched.compared, strict=True)
    return tuple(_digest(tensor) if compared else 0 for tensor, compared in pairs)


def _digest(tensor: torch.Tensor) -> int:
    if (local := local_part(tensor)) is None:
        return 0
    # Not through numpy(), after which a storage can never be resized.
    host = local.cpu().contiguous()
    values = (ctypes.c_char * host.nbytes).from_address(torch.Tensor.data_ptr(host))
    return crc32(values, crc32(describe(host.dtype, host.shape).encode()))
