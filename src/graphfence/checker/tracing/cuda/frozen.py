"""The host values that a capture bakes into its graph: small CPU tensors, and optimizer options."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.findings import Location
from graphfence.checker.analysis.phrases import place
from graphfence.checker.tracing.tensors import describe, has_bytes
from graphfence.checker.tracing.tracer import Tracer

# Each is compared at every replay.
_ELEMENTS = 4096
_SHOWN = 40


@dataclass(slots=True)
class Value:
    """`read` gives its text now, or None once there is nothing to compare."""

    name: str
    op: str
    location: Location
    read: Callable[[], str | None]
    space: ev.Space | None = None
    captured: str | None = None

    def outdated(self, graph: int) -> ev.Outdated | None:
        now = self.read()
        if now is None or self.captured is None or now == self.captured:
            return None
        brief = max(len(now), len(self.captured)) <= _SHOWN
        change = f"was {self.captured} then, and is {now} now" if brief else "has changed since"
        return ev.Outdated(graph, self.op, f"{self.name} {change}", self.location, self.space)


class Freezer:
    """Follows one capture. A host tensor counts once it reaches a kernel or Python's hands."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._thread = tracer, tracer.thread()
        self._values: dict[object, Value] = {}
        # For what host ops have computed in the capture, the older tensors that it came from.
        self._sources: weakref.WeakKeyDictionary[torch.UntypedStorage, list[torch.Tensor]]
        self._sources = weakref.WeakKeyDictionary()

    def op(self, name: str, inputs: Sequence[torch.Tensor], made: Sequence[torch.Tensor]) -> None:
        on_host = [tensor for tensor in inputs if tensor.is_cpu and has_bytes(tensor)]
        if self._tracer.thread() != self._thread:
            return
        sources = [
            source
            for tensor in on_host
            for source in self._sources.get(tensor.untyped_storage(), [tensor])
        ]
        if made and not any(tensor.is_cuda for tensor in (*inputs, *made)):
            for tensor in filter(has_bytes, made):
                storage = tensor.untyped_storage()
                kept = [each for each in sources if each.untyped_storage() is not storage]
                is_new = not any(tensor is each for each in inputs)
                if is_new or storage in self._sources:
                    self._sources[storage] = list({id(each): each for each in kept}.values())
            return
        for source in sources:
            self._freeze(name, source)

    def step(self, optimizer: Optimizer, *_: Any) -> None:
        kind, owner = type(optimizer).__name__, weakref.ref(optimizer)
        for index, group in enumerate(optimizer.param_groups):
            for key in optimizer.defaults:
                if _is_numbers(group.get(key)):
                    self._values[id(optimizer), index, key] = Value(
                        f"{kind}'s {key}",
                        f"{kind}.step",
                        self._tracer.locate(),
                        _option(owner, index, key),
                    )

    def values(self) -> list[Value]:
        """As they stand at the end of the capture."""
        for value in self._values.values():
            value.captured = value.read()
        return list(self._values.values())

    def _freeze(self, op: str, tensor: torch.Tensor) -> None:
        tracer, location = self._tracer, self._tracer.locate()
        if tensor.numel() > _ELEMENTS:
            tracer.unseen(f"changes to the large host tensor captured at {place(location)}")
            return
        use = tracer.storages.use(tensor, False, location)
        if (use.space, use.region) not in self._values:
            name, view = f"the CPU's {describe(tensor.dtype, tensor.shape)}", tensor.detach()
            self._values[use.space, use.region] = Value(
                name, op, location, lambda: repr(tracer.muted(view.tolist)), use.space
            )
            tracer.post(ev.Frozen(use.space))


def _is_numbers(value: Any) -> bool:
    parts = value if isinstance(value, tuple | list) else [value]
    return all(isinstance(part, int | float) for part in parts)


def _option(owner: weakref.ref[Optimizer], index: int, key: str) -> Callable[[], str | None]:
    def read() -> str | None:
        optimizer = owner()
        if optimizer is None or index >= len(optimizer.param_groups):
            return None
        value: Any = optimizer.param_groups[index].get(key)
        if not _is_numbers(value):
            return f"a {type(value).__name__}"
        parts = value if isinstance(value, tuple | list) else [value]
        return ", ".join(repr(float(part)) for part in parts)

    return read
