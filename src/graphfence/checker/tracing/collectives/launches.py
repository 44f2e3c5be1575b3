"""The tap on launches. It sits under every c10d op, whoever calls it."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.phrases import place
from graphfence.checker.tracing.collectives import c10d_ops
from graphfence.checker.tracing.collectives.announcing import Announcer, members_of
from graphfence.checker.tracing.collectives.buffers import Buffers
from graphfence.checker.tracing.collectives.bypasses import tap_bypasses
from graphfence.checker.tracing.collectives.fsdp import ShardedModules
from graphfence.checker.tracing.collectives.waits import Pending, WaitTap
from graphfence.checker.tracing.patching import Patches
from graphfence.checker.tracing.replicas import ReplicaTap
from graphfence.checker.tracing.tensors import describe, tensors_in
from graphfence.checker.tracing.threads.stalls import Stalls
from graphfence.checker.tracing.tracer import Tracer
from graphfence.compat import dispatch, groups
from graphfence.compat.hooks import hook


@dataclass(frozen=True, slots=True)
class _Begun:
    """A launch whose event cannot be sent before it is known which stream it runs on."""

    event: ev.Launch
    pending: Pending


class _Local(threading.local):
    # What the current method of ProcessGroup has launched, and an open batch of NCCL's.
    claimed: list[Pending] | None = None
    batch: list[_Begun] | None = None
    joining = False


class CollectiveTap:
    def __init__(
        self, tracer: Tracer, waits: WaitTap, stalls: Stalls, replicas: ReplicaTap
    ) -> None:
        self._tracer, self._waits, self._stalls = tracer, waits, stalls
        self._local = _Local()
        self._announcer = Announcer(tracer, stalls)
        self._buffers, self._replicas = Buffers(tracer), replicas
        self._modules = ShardedModules()

    def install(self, patches: Patches) -> None:
        for name, spec in c10d_ops.SPECS.items():
            op = hook(f"torch:ops.c10d.{name}.default")
            names = [argument.name for argument in dispatch.schema(op).arguments]
            patches.enter_context(dispatch.tapping(op, partial(self._launch, names, spec)))
        for name in groups.LAUNCH_METHODS:
            if hasattr(dist.ProcessGroup, name):
                patches.around(dist.ProcessGroup, name, self._from_python)
        patches.around(dist.ProcessGroup, groups.START_BATCH, self._start_batch)
        patches.around(dist.ProcessGroup, groups.END_BATCH, self._end_batch)
        self._announcer.install(patches)
        self._buffers.install(patches)
        self._modules.install(patches)
        tap_bypasses(self._tracer, patches)
        for name in groups.JOIN_SIGNALS:
            patches.around_hook(name, self._signal_join)

    def symmetric(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Reports a symmetric-memory collective, which is a kernel on the current stream."""
        schema = dispatch.schema(op)
        given = dict(zip((arg.name for arg in schema.arguments), args, strict=False)) | kwargs
        self._tracer.trusted("the signals by which symmetric-memory kernels wait for their peers")
        group, name = groups.group_named(given["group_name"]), schema.name.partition("::")[2]
        first = tensors_in(args)[0]
        # The size of an all-gather's or all-to-all's input may differ; a reduction's may not.
        reduced = f" of {describe(first.dtype, first.shape)}" * ("reduce" in name)
        shown = f"{name}({given.get('reduce_op', '')}){reduced}"
        stream = self._tracer.streams.current(first.get_device()) if first.is_cuda else None
        token, location = self._tracer.token(), self._tracer.locate()
        self._announcer.launch(
            token.id, group, "symmetric", location, stream, name=name, form=shown, shown=shown
        )
        launch = ev.Launch(
            self._tracer.thread(), stream, token.id, name, (), location, None, "nothing"
        )
        self._tracer.emit(launch._replace(channel=self._announcer.queue(group, "symmetric")))

    def _launch(self, names: list[str], spec: c10d_ops.Spec, kernel: Any, *args: Any) -> Any:
        tracer, local = self._tracer, self._tracer.local
        given = dict(zip(names, args, strict=False))
        device = tensors_in(args)[0].device
        if local.launching or not tracer.active or device.type == "meta":
            return kernel(*args)
        begun = self._begin(spec, given, device)
        launch = partial(kernel, *args)
        if not begun.pending.in_order:
            tracer.emit(begun.event)
            try:
                result = self._call(launch, [begun], [])
            except Exception:
                # Refused, so there is nothing to wait for.
                self._waits.waited([begun.pending], on_host=True)
                raise
            if spec.name == "monitored_barrier":
                return result
        elif self._local.batch is not None:
            self._local.batch.append(begun)
            # Not held up by a missing peer: the batch's other messages are still to come.
            return self._call(launch, [], None)
        else:
            result = self._on_stream(launch, [begun], given.get("async_op", True))
        if self._local.claimed is not None:
            self._local.claimed.append(begun.pending)
            if groups.registers_all_work():
                for tensor in tensors_in([given.get(spec.writes)]):
                    self._waits.register(tensor, [begun.pending])
            return result
        storages = {
            use.space if use.base == 0 else use.base for use in begun.event.uses if use.writes
        }
        # A functional collective is waited for once for each of its outputs.
        waits = len(storages) if local.functional else 1
        return self._waits.lend(result, begun.pending, waits)

    def _begin(self, spec: c10d_ops.Spec, given: dict[str, Any], device: torch.device) -> _Begun:
        tracer = self._tracer
        if tracer.before_op is not None:
            tracer.before_op()
        tracer.local.orderings += 1
        group = groups.unbox_group(given["process_group"])
        backend = groups.backend_name(group, device)
        index = device.index if device.type == "cuda" else None
        stream = None if index is None else tracer.streams.current(index)
        in_order = index is not None and backend != "gloo"
        token, location = tracer.token(), tracer.locate()
        is_message = spec.name in ("send", "recv")
        queue = self._announcer.queue(group, backend)
        if members := members_of(group):
            fields = c10d_ops.terms(spec, given, members)
            fields["module"] = self._modules.launching_for(location)
            fields["tag"] = 0 if in_order else given.get("tag", 0)
            self._announcer.launch(token.id, group, backend, location, stream, **fields)
        else:
            tracer.counts["collectives"] += 1
            if group.size() > 1:
                tracer.blind(
                    "the other ranks of a group that torch.distributed did not make",
                    "make it with new_group",
                )
        if group.size() > 1 and not in_order:
            self._buffers.check_views(spec, given, location)
        pending = Pending(token, index, in_order, spec.name == "barrier", is_message)
        event = ev.Launch(
            tracer.thread(), stream, token.id, spec.name, (), location, None, "nothing"
        )
        if spec.name == "monitored_barrier" or self._local.joining:
            # A monitored barrier is over when it returns, and PyTorch owns a join signal's buffer.
            return _Begun(event, pending)
        position, size = group.rank(), group.size()
        reads, writes = c10d_ops.buffers(spec, given, position, backend)
        uses = self._buffers.uses((reads, writes), given.get("async_op", True), location)
        from_python = self._local.claimed is not None
        if from_python and given.get("async_op", True) and len(uses) < len(reads) + len(writes):
            tracer.blind(
                f"the sparse buffers of the {spec.name} at {place(location)}",
                "launch it without async_op",
            )
        spoils = spec.name == "reduce" and bool(writes) and given["root_rank"] != position
        # Messages are paired by peer and tag.
        peer = given.get("dst", given.get("src"))
        channel = f"{queue} {spec.name} {peer} {given['tag']}" if is_message else queue
        # Gloo's wait itself finishes a reduce-scatter, and brings results back to a GPU.
        finished_by_wait = spec.name.startswith("reduce_scatter") or (index is not None and uses)
        queued = not is_message and (in_order or not finished_by_wait)
        event = event._replace(
            uses=uses,
            backend=None if in_order else backend,
            owed="wait" if tracer.local.functional and spec.name != "send" else "order",
            # NCCL calls record_stream, in C++, on the tensors of a send or recv.
            guarded=is_message,
            # NCCL makes each kernel of a communicator wait for the one before; Gloo, its barrier.
            queue=queue if queued else None,
            drains=in_order or spec.name == "barrier",
            channel=channel if size > 1 else None,
            spoils=spoils and not tracer.idle,
        )
        self._buffers.check(event, position, size)
        self._buffers.check_block(reads or writes)
        self._replicas.launch(spec.name, members, reads or writes, location)
        # C++ code may read its own copies without an op, so only Python's are followed.
        if from_python and size > 1 and not (spoils or tracer.idle):
            for copied in tracer.copies.among(writes, location):
                tracer.post(copied)
        return _Begun(event, pending)

    def _call(
        self, launch: Callable[[], Any], begun: list[_Begun], held: list[ev.Event] | None
    ) -> Any:
        local = self._tracer.local
        outer, local.held, local.launching = local.held, held, True
        # NCCL connects on first use, and blocks until its peers do.
        tokens = [each.event.token for each in begun if each.pending.in_order]
        try:
            with self._stalls.blocked(tokens, launching=True):
                return launch()
        finally:
            local.held, local.launching = outer, False

    def _on_stream(self, launch: Callable[[], Any], begun: list[_Begun], is_async: bool) -> Any:
        """Launches on NCCL, and learns the stream from the event that follows the kernel."""
        tracer = self._tracer
        held: list[ev.Event] = []
        result = self._call(launch, begun, held)
        # A batch that gives no handle has run on the current stream, whatever it recorded.
        current, is_async = begun[0].event.stream, is_async and result is not None
        recorded = [event.stream for event in held if isinstance(event, ev.Release)]
        own = [stream for stream in recorded if stream != current] if is_async else []
        stream = own[-1] if own else current
        joins = [i for i, e in enumerate(held) if isinstance(e, ev.Acquire) and e.stream == stream]
        cut = joins[-1] + 1 if joins else 0
        launches = [
            each.event._replace(stream=stream, owed=each.event.owed if own else "nothing")
            for each in begun
        ]
        if is_async and not recorded:
            tracer.blind(
                "the buffers of NCCL operations that are batched in C++",
                "batch them with batch_isend_irecv",
            )
            launches = [each._replace(uses=()) for each in launches]
        for event in (*held[:cut], *launches, *held[cut:]):
            tracer.post(event)
        if begun[0].pending.blocks_host and not own and current is not None:
            tracer.post(ev.Synchronize(tracer.thread(), (current,)))
        tracer.drain()
        return result

    def _from_python(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        claimed: list[Pending] = []
        outer, self._local.claimed = self._local.claimed, claimed
        try:
            work = original(*args, **kwargs)
        finally:
            self._local.claimed = outer
        if claimed and work is not None:
            self._waits.bind(work, claimed)
        elif claimed and self._local.batch is None:
            # A back end that returns no handle has finished by the time that it returns.
            self._waits.waited([each for each in claimed if not each.in_order], on_host=True)
        return work

    def _signal_join(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._local.joining = True
        try:
            return original(*args, **kwargs)
        finally:
            self._local.joining = False

    def _start_batch(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._local.batch = []

    def _end_batch(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batch, self._local.batch = self._local.batch, None
        if not batch:
            return original(*args, **kwargs)
        self._buffers.check_batch([each.event for each in batch])
        work = self._on_stream(partial(original, *args, **kwargs), batch, True)
        if work is not None:
            self._waits.bind(work, [each.pending for each in batch])
        return work
