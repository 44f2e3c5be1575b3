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
import torch.distributed as dist
from torch.optim import Optimizer

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.calls import Probed, Replicas, Stepped
from graphfence.checker.analysis.findings import UNKNOWN, Location, Site
from graphfence.checker.analysis.outcome import NO_STEPS
from graphfence.checker.analysis.regions import Region
from graphfence.checker.analysis.replicas import Parameter, claims
from graphfence.checker.tracing.parameters import ForwardUses, Origins, local_part
from graphfence.checker.tracing.tensors import describe, has_bytes
from graphfence.checker.tracing.tracer import Tracer

# By default, all replicas are compared in an optimizer's first steps. After that one small
# parameter is probed for a while, to see whether the program evens out what has drifted.
FIRST_STEPS = 3
PROBED_STEPS = 1024
_VIEWS = 1024
# The collectives that show whether a parameter is a replica or a shard.
_TELLING = ("broadcast", "all_reduce", "all_gather")
# A prime, so that the rows of a weight do not line up when its digest folds it.
_COLUMNS = 1021
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


@dataclass(slots=True, eq=False)
class _Watched:
    """One optimizer's parameters, and which of them are compared.

    `pending` is a step that is published once the parameters have been digested a second time.
    `probe` is the index of the parameter to probe, and `step` the number of the latest step.
    """

    number: int
    optimizer: weakref.ref[Optimizer]
    parameters: list[torch.Tensor]
    compared: list[bool]
    probe: int | None
    steps_seen: int = 0
    step: int = 0
    pending: Stepped | None = None
    is_probed: bool = True


class ReplicaTap:
    """With `every_step`, as under --replicas, it compares all steps and forgives no drift."""

    def __init__(self, tracer: Tracer, *, every_step: bool) -> None:
        self._tracer, self._every_step = tracer, every_step
        self._watched: list[_Watched] = []
        self._numbers = count()
        self._origins = Origins()
        self._uses = ForwardUses(tracer.locate)
        tracer.on_forward_op = self._uses.note
        self._launched: set[str] = set()
        self._counts: Counter[tuple[str, tuple[int, ...]]] = Counter()
        # For each view that went through a telling collective, the latest one's name and line.
        self._shared: weakref.WeakKeyDictionary[
            torch.UntypedStorage, dict[tuple[str, Region], tuple[str, Location]]
        ] = weakref.WeakKeyDictionary()
        tracer.before_step.append(lambda optimizer: tracer.muted(self._before, optimizer))
        tracer.after_step.insert(0, lambda *step: tracer.muted(self._after, *step))

    def launch(
        self, name: str, members: tuple[int, ...], given: Sequence[torch.Tensor], at: Location
    ) -> None:
        """Notes a collective. `given` are its inputs, or its buffers if it works in place."""
        if len(members) < 2:
            return
        self._launched.add(name)
        if (kind := name.removesuffix("_into_tensor")) not in _TELLING:
            return
        self._counts[kind, members] += 1
        for tensor in filter(has_bytes, given):
            views = self._shared.setdefault(tensor.untyped_storage(), {})
            views.pop(key := (kind, self._region(tensor)), None)
            views[key] = f"{kind} {self._counts[kind, members]} among {members}", at
            if len(views) > _VIEWS:
                del views[next(iter(views))]

    def finish(self) -> None:
        if self._every_step and self._launched and next(self._numbers) == 0:
            self._tracer.trusted(NO_STEPS)
        for watched in self._watched:
            self._tracer.muted(self._look_again, watched)
        self._watched.clear()

    def _before(self, optimizer: Optimizer) -> None:
        if not dist.is_initialized() or dist.get_world_size() == 1 or self._is_capturing():
            return
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        identities = [*map(id, parameters)]
        if (own := self._find(optimizer)) is not None:
            self._look_again(own)
            if identities == [*map(id, own.parameters)]:
                return
            self._watched.remove(own)
        # An earlier optimizer of these parameters may be dead, or may wait for the collector. Both
        # get their second look now, so that the ranks compare the same moment.
        stepping = set(identities)
        for watched in list(self._watched):
            is_dead = watched.optimizer() is None
            if is_dead or not stepping.isdisjoint(map(id, watched.parameters)):
                self._look_again(watched)
            if is_dead:
                self._watched.remove(watched)
        if parameters and not self._tracer.idle:
            self._begin(optimizer, parameters)

    def _after(self, optimizer: Optimizer, step: int) -> None:
        tracer, watched = self._tracer, self._find(optimizer)
        if watched is None or tracer.idle or tracer.captured:
            return
        tracer.counts["optimizer_steps"] += 1
        watched.steps_seen, watched.step = watched.steps_seen + 1, step
        watched.is_probed = self._every_step or watched.steps_seen > PROBED_STEPS
        if self._every_step or watched.steps_seen <= FIRST_STEPS:
            lane = ev.shown(tracer.thread())
            op = f"{type(optimizer).__name__}.step"
            site = Site("step", tracer.locate(), tracer.detector.rank, lane, time.time(), op=op)
            forwards, indices = self._uses.take(watched.parameters, watched.compared)
            watched.pending = Stepped(
                optimizer=watched.number,
                step=step,
                after=_digests(watched),
                later=(),
                site=site,
                forwards=forwards,
                forward_indices=indices,
            )
        elif watched.steps_seen == FIRST_STEPS + 1:
            tracer.trusted(
                f"that no replica drifts after the first {FIRST_STEPS} steps: --replicas compares "
                "them all"
            )

    def _find(self, optimizer: Optimizer) -> _Watched | None:
        return next((each for each in self._watched if each.optimizer() is optimizer), None)

    def _is_capturing(self) -> bool:
        tracer = self._tracer
        if tracer.captured and self._every_step:
            tracer.blind(
                "the values of parameters that an optimizer steps inside a CUDA graph",
                "check replicas in a run without CUDA graphs",
            )
        elif tracer.captured:
            tracer.trusted("that no replica drifts in an optimizer step inside a CUDA graph")
        return bool(tracer.captured)

    def _look_again(self, watched: _Watched) -> None:
        """Digests the parameters once the program has had its chance to even them out."""
        if watched.pending is not None:
            self._tracer.publish(watched.pending._replace(later=_digests(watched)))
            watched.pending = None
        if not watched.is_probed and watched.probe is not None:
            digest = _digest(watched.parameters[watched.probe])
            self._tracer.publish(Probed(watched.number, watched.step, watched.probe, digest))
        watched.is_probed = True

    def _begin(self, optimizer: Optimizer, tensors: list[torch.Tensor]) -> None:
        known = self._origins.of(tensors, type(optimizer).__name__, sys._getframe())
        parameters, lines = zip(*map(self._described, tensors, known), strict=True)
        made = claims(parameters, self._launched)
        trained = [i for i, each in enumerate(tensors) if made[i] and _gradient(each) is not None]
        watched = _Watched(
            number=next(self._numbers),
            optimizer=weakref.ref(optimizer),
            parameters=tensors,
            compared=[*map(bool, made)],
            probe=min(trained, key=lambda index: tensors[index].numel(), default=None),
        )
        self._watched.append(watched)
        names = tuple(each.name for each in parameters)
        self._tracer.publish(Replicas(watched.number, names, tuple(made), lines, time.time()))

    def _described(
        self, tensor: torch.Tensor, known: Parameter
    ) -> tuple[Parameter, Location | None]:
        if (local := local_part(tensor)) is None:
            return Parameter(known.name, 0, is_split=True), None
        lowest, highest = _bits(local).aminmax()
        broadcast, line = self._latest("broadcast", local)
        gradient = _gradient(tensor)
        gradient = None if gradient is None else local_part(gradient)
        return known._replace(
            digest=_digest(local),
            is_constant=bool(lowest == highest),
            is_split=known.is_split or bool(self._latest("all_gather", local)[0]),
            broadcast=broadcast,
            reduced="" if gradient is None else self._latest("all_reduce", gradient)[0],
        ), line

    def _latest(self, wanted: str, tensor: torch.Tensor) -> tuple[str, Location | None]:
        """Names the tensor's place in the latest collective of this kind that held all of it."""
        region, views = self._region(tensor), self._shared.get(tensor.untyped_storage(), {})
        for (kind, view), (name, line) in reversed(views.items()):
            if kind == wanted and view.start <= region.start and region.end <= view.end:
                return f"{name} at {region.start - view.start}", line
        return "", None

    def _region(self, tensor: torch.Tensor) -> Region:
        use = self._tracer.storages.use(tensor, False, UNKNOWN)
        return use.region.moved(-use.base)


def _gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    return parameter.grad if parameter.is_leaf else None


def _digests(watched: _Watched) -> tuple[int, ...]:
    pairs = zip(watched.parameters, watched.compared, strict=True)
    return tuple(_digest(tensor) if compared else 0 for tensor, compared in pairs)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's elements as a flat vector of integers with the same bits."""
    flat = tensor.contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(_INTEGERS.get(flat.itemsize, torch.int64))


def _digest(tensor: torch.Tensor) -> int:
    """Returns a checksum of all the tensor's bits.

    A large tensor is first folded into one row, by integer sums on its own device. These are exact
    in any order, and spare the copy to the host.
    """
    if (local := local_part(tensor)) is None:
        return 0
    bits = _bits(local)
    if (rows := len(bits) // _COLUMNS) > 4:
        folded = bits[: rows * _COLUMNS].view(rows, _COLUMNS).sum(0, dtype=bits.dtype)
        bits = torch.cat([folded, bits[rows * _COLUMNS :]])
    # Not through numpy(), after which a storage can never be resized.
    host = bits.cpu()
    values = (ctypes.c_char * host.nbytes).from_address(torch.Tensor.data_ptr(host))
    return crc32(values, crc32(describe(local.dtype, local.shape).encode()))
