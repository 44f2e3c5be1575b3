"""The tap on eager ops, and on those that generated code calls."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from graphfence.checker.analysis.events import Event
from graphfence.checker.analysis.phrases import place
from graphfence.checker.tracing.collectives.namespaces import kind_of_op
from graphfence.checker.tracing.nodes import note_forward
from graphfence.checker.tracing.ops.host import recording, repointing, resizing
from graphfence.checker.tracing.ops.schemas import Roles, roles, value_of
from graphfence.checker.tracing.tensors import has_bytes, tensors_in
from graphfence.checker.tracing.tracer import Tracer
from graphfence.compat import dispatch

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class _Local(threading.local):
    is_resting = False


class OpTap:
    """Reports ops. `on_wait_tensor` and `on_symmetric` pass collective ops on to their taps."""

    def __init__(
        self,
        tracer: Tracer,
        on_wait_tensor: Callable[[torch.Tensor], None],
        on_symmetric: Callable[[Any, Sequence[Any], dict[str, Any]], None],
    ) -> None:
        self.tracer = tracer
        self._on_wait_tensor, self._on_symmetric = on_wait_tensor, on_symmetric
        self._local, self._was_idle = _Local(), False

    @contextmanager
    def on_this_thread(self) -> Iterator[None]:
        if self._is_on():
            yield
            return
        dispatch.push_mode(_Mode(self))
        try:
            yield
        finally:
            if self._local.is_resting:
                self._local.is_resting = False
            else:
                dispatch.pop_mode()

    def follow_idle(self) -> None:
        """Takes the mode off this thread while the tracer is idle, and puts it back afterwards."""
        tracer, local = self.tracer, self._local
        if tracer.idle != self._was_idle:
            self._was_idle = tracer.idle
            tracer.gap()
        if tracer.idle and dispatch.mode_count() == 1 and self._is_on():
            # The stack of a backward pass is a copy, which ends with it.
            if not dispatch.in_backward():
                dispatch.pop_mode()
                local.is_resting = True
        elif local.is_resting and not tracer.idle:
            # Under the program's own modes, which it will pop itself.
            theirs = [dispatch.pop_mode() for _ in range(dispatch.mode_count())]
            for mode in (_Mode(self), *reversed(theirs)):
                dispatch.push_mode(mode)
            local.is_resting = False

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Watches ops for a while, even outside the window of `--steps`."""
        if not self.tracer.idle:
            yield
            return
        self.tracer.idle = False
        self.follow_idle()
        try:
            yield
        finally:
            self.tracer.idle = True
            self.follow_idle()

    def call(
        self, mode: "_Mode", role: Roles, op: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        tracer = self.tracer
        if role.kind == "special":
            return self._special(role.name, op, args, kwargs)
        if role.kind == "open":
            return self._open(mode, role, op, args, kwargs)
        if role.kind == "closed":
            tracer.unseen(f"the ops inside {role.name}, run without Inductor")
            tracer.gap()
            return op(*args, **kwargs)
        if role.kind == "unseen":
            self._blind(role)
            return op(*args, **kwargs)
        if role.kind == "symmetric":
            self._on_symmetric(op, args, kwargs)
        # A blocking copy synchronizes after its work, which is reported once the op has returned.
        local = tracer.local
        held: list[Event] = []
        outer, local.held = local.held, held
        try:
            result = role.run(*args, **kwargs)
            self._report(role, args, kwargs, result)
        finally:
            local.held = outer
            for event in held:
                tracer.post(event)
        return result

    def _is_on(self) -> bool:
        return any(isinstance(mode, _Mode) and mode.tap is self for mode in dispatch.modes())

    def _blind(self, role: Roles) -> None:
        self.tracer.blind(
            f"what the collective op {role.name} does, at {place(self.tracer.locate())}",
            "check the program with torch.distributed's own collectives in its place",
        )

    def _open(
        self, mode: "_Mode", role: Roles, op: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Runs a custom op with its body watched, since that may launch, wait or switch streams."""
        local = self.tracer.local
        tensors = tensors_in([*args, *kwargs.values()])
        functional, orderings, read_only = local.functional, local.orderings, local.read_only
        local.functional = op.namespace == "_c10d_functional"
        if role.reads and kind_of_op(op.namespace) is None:
            arguments = partial(_read_only, role, op, args, kwargs)
            local.read_only += ((role.name, arguments, sys._getframe()),)
        try:
            if not tensors or dispatch.mode_count():
                result = op(*args, **kwargs)
            else:
                dispatch.push_mode(mode)
                try:
                    result = dispatch.call_below_modes(op, tensors, args, kwargs)
                finally:
                    dispatch.pop_mode()
        finally:
            local.functional, local.read_only = functional, read_only
        if local.orderings == orderings:
            if role.may_communicate and dist.is_initialized() and dist.get_world_size() > 1:
                self._blind(role)
            self._report(role, args, kwargs, result)
        return result

    def _special(self, name: str, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tracer, tensor = self.tracer, args[0]
        if name == "set_":
            with repointing(tracer, tensor):
                return op(*args, **kwargs)
        if name == "wait_tensor":
            self._on_wait_tensor(tensor)
        elif name == "wait_tensors":
            for each in args[0]:
                self._on_wait_tensor(each)
        elif name == "record_stream":
            recording(tracer, tensor, args[1])
        elif name == "resize_storage_bytes_":
            resizing(tracer, tensor.untyped_storage())
        elif has_bytes(tensor):
            needed = (tensor.storage_offset() + torch.Size(args[1]).numel()) * tensor.itemsize
            if needed > tensor.untyped_storage().nbytes():
                resizing(tracer, tensor.untyped_storage())
        return op(*args, **kwargs)

    def _report(
        self, role: Roles, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        results = result if isinstance(result, tuple) else (result,)
        fresh = tensors_in([results[index] for index in role.fresh])
        reads = tensors_in([value_of(argument, args, kwargs) for argument in role.reads])
        writes = tensors_in([value_of(argument, args, kwargs) for argument in role.writes])
        if role.statistics and (role.training is None or value_of(role.training, args, kwargs)):
            writes += tensors_in([value_of(argument, args, kwargs) for argument in role.statistics])
        if role.copies and all(_same_storage(made, reads[0]) for made in fresh):
            return
        if role.name == "copy_" and reads and _same_view(reads[0], result):
            # The end of `x[i] += 1`, which PyTorch skips.
            return
        host_stream = None
        if role.non_blocking is not None and value_of(role.non_blocking, args, kwargs):
            host_stream = self._copy_stream([*reads, *writes, *fresh])
        if self.tracer.on_captured_op is not None and host_stream is None:
            self.tracer.muted(self.tracer.on_captured_op, role.name, reads + writes, writes + fresh)
        # No other thread can hold a new host tensor before the op that made it has returned.
        writes += [made for made in fresh if made.is_cuda or host_stream is not None]
        self.tracer.touch(role.name, reads, writes, host_stream=host_stream)

    def _copy_stream(self, tensors: list[torch.Tensor]) -> str | None:
        """Returns the stream of a non-blocking copy, if it uses its host memory after returning.

        That is so only for pinned memory, because CUDA stages pageable memory at once.
        """
        device = next((tensor.get_device() for tensor in tensors if tensor.is_cuda), None)
        if device is None or not all(tensor.is_cuda or tensor.is_pinned() for tensor in tensors):
            return None
        return self.tracer.streams.current(device)


class _Mode(dispatch.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, tap: OpTap) -> None:
        super().__init__()
        self.tap = tap
        self.graphfence_owner = tap.tracer.thread(), threading.get_ident()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The stock wrapper imports Dynamo and costs time on every op. All taps are hidden from it.
        return False

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        tracer = self.tap.tracer
        local = tracer.local
        if local.muted or tracer.idle or not tracer.active:
            return op(*args, **kwargs)
        if dispatch.mode_count() and any(mode.is_infra_mode() for mode in dispatch.modes()):
            return op(*args, **kwargs)
        if local.lane is None:
            local.owner = self.graphfence_owner
        if types and not all(kind in _PLAIN for kind in types):
            if isinstance(op, dispatch.HigherOrderOperator) or any(map(_is_infra, types)):
                return op(*args, **kwargs)
            # DTensor and its like run first, and their ops on plain tensors come back here.
            return NotImplemented
        tracer.counts["ops"] += 1
        if note_forward():
            tracer.on_forward_op(args)
        role = roles(op)
        if role.kind == "nothing":
            return role.run(*args, **kwargs)
        if tracer.before_op is not None:
            tracer.before_op()
        if role.kind == "plain" and tracer.can_skip((*args, *kwargs.values()) if kwargs else args):
            result = role.run(*args, **kwargs)
        else:
            result = self.tap.call(self, role, op, args, kwargs)
        if role.duplicates:
            originals = args[1:2] if role.name == "copy_" else args[:1]
            tracer.copies.note(role.name, result, tensors_in(originals))
        return result


def _read_only(
    role: Roles, op: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[tuple[str, torch.Tensor]]:
    """Returns a custom op's read-only tensors. The compiler sees through a composite op."""
    if dispatch.is_composite(op):
        return []
    written = tensors_in([value_of(argument, args, kwargs) for argument in role.writes])
    return [
        (argument[1], tensor)
        for argument in role.reads
        for tensor in tensors_in([value_of(argument, args, kwargs)])
        if has_bytes(tensor) and not any(_same_storage(tensor, other) for other in written)
    ]


def _is_infra(kind: type) -> bool:
    return kind.__name__ in ("FakeTensor", "FunctionalTensor")


def _same_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not (has_bytes(first) and has_bytes(second)):
        return False
    return first.untyped_storage() is second.untyped_storage()


def _same_view(first: torch.Tensor, second: torch.Tensor) -> bool:
    return _same_storage(first, second) and first.dtype == second.dtype and first.is_set_to(second)
