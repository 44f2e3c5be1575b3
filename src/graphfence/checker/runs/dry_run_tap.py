"""The tap on fake tensors. Their collectives never reach c10d, so it reads the functional ops."""

import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.calls import Call
from graphfence.checker.tracing.ops.schemas import Roles, roles, value_of
from graphfence.checker.tracing.tensors import describe, tensors_in
from graphfence.checker.tracing.tracer import Token, Tracer
from graphfence.compat import dispatch

# These copy their input before they return, and then work on the copy.
_COPY_FIRST = ("all_reduce", "all_reduce_coalesced", "broadcast")


class FakeTap(dispatch.DispatchMode):
    """`outline` has each op that ran, with the shapes of its tensors."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.outline: list[object] = []
        self._tracer = tracer
        self._in_flight: dict[torch.UntypedStorage, list[Token]] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim" or dispatch.is_compiling():
            return op(*args, **kwargs)
        role = roles(op)
        self._tracer.counts["ops"] += 1
        self.outline += [op, *(each.shape for each in tensors_in(args))]
        if role.name == "wait_tensor":
            self._wait(args[0])
            # The real op returns its argument. The fake one would return a new tensor.
            return args[0]
        result = op(*args, **kwargs)
        if op.namespace == "_c10d_functional":
            self._launch(role, args, tensors_in([result]))
        elif role.kind != "nothing":
            reads = tensors_in(value_of(each, args, kwargs) for each in role.reads)
            writes = tensors_in(value_of(each, args, kwargs) for each in role.writes)
            self._tracer.touch(role.name, reads, writes)
        return result

    def _launch(self, role: Roles, args: Sequence[Any], outputs: list[torch.Tensor]) -> None:
        tracer, inputs = self._tracer, tensors_in(args[:1])
        name = role.name.removesuffix("_out").removesuffix("_")
        token, location = tracer.token(), tracer.locate()
        shapes = ", ".join(describe(each.dtype, each.shape) for each in inputs)
        form = f"{name}({', '.join(map(str, args[1:-1]))}) of {shapes}"
        members = tuple(range(dist.get_world_size()))
        tracer.counts["collectives"] += 1
        lane = ev.shown(tracer.thread())
        tracer.publish(Call(token.id, "0", members, name, form, form, location, lane, time.time()))

        if role.name in _COPY_FIRST:
            tracer.touch(name, inputs, [])
        reads = [] if name in _COPY_FIRST else inputs
        uses = tuple(
            tracer.storages.use(tensor, writes, location)
            for tensors, writes in ((reads, False), (outputs, True))
            for tensor in tensors
        )
        tracer.emit(
            ev.Launch(tracer.thread(), None, token.id, name, uses, location, "fake", "wait")
        )
        for output in outputs:
            self._in_flight.setdefault(output.untyped_storage(), []).append(token)

    def _wait(self, tensor: torch.Tensor) -> None:
        tracer = self._tracer
        for token in self._in_flight.pop(tensor.untyped_storage(), ()):
            tracer.emit(ev.Wait(tracer.thread(), None, token.id, tracer.locate()))
