"""Puts all the taps in place, and takes them away again."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from graphfence.checker.tracing.collectives.ending import conclude
from graphfence.checker.tracing.collectives.futures import FutureTap
from graphfence.checker.tracing.collectives.launches import CollectiveTap
from graphfence.checker.tracing.collectives.waits import WaitTap
from graphfence.checker.tracing.cuda.graphs import GraphTap
from graphfence.checker.tracing.cuda.streams import StreamTap
from graphfence.checker.tracing.kernels.inductor import InductorTap
from graphfence.checker.tracing.kernels.triton_kernels import tap_triton
from graphfence.checker.tracing.ops.dtensors import tap_dtensors
from graphfence.checker.tracing.ops.eager import OpTap
from graphfence.checker.tracing.ops.host import tap_host_access
from graphfence.checker.tracing.patching import Patches, hide_taps_from_dynamo
from graphfence.checker.tracing.replicas import ReplicaTap
from graphfence.checker.tracing.steps import tap_steps
from graphfence.checker.tracing.threads.handoffs import ThreadTap, may_race
from graphfence.checker.tracing.threads.locks import tap_locks
from graphfence.checker.tracing.threads.stalls import Stalls
from graphfence.checker.tracing.tracer import Tracer
from graphfence.compat import cpython

# The checker's own threads, which do nothing that the program could race with.
OWN_THREADS = "graphfence"

_tracers: weakref.WeakSet[Tracer] = weakref.WeakSet()


@dataclass(frozen=True, slots=True)
class Taps:
    """What the taps offer while they are in place.

    `finish(goes_on)` says that the program has run to its end, so a missing wait is final. With
    `goes_on`, only a checked block has ended.
    """

    stalls: Stalls
    finish: Callable[[bool], None]


@contextmanager
def tapped(tracer: Tracer, *, every_step: bool = False) -> Iterator[Taps]:
    """Reports this process's activity to `tracer`. `every_step` compares replicas at all steps."""
    hide_taps_from_dynamo()
    current = threading.current_thread()
    tracer.local.lane = tracer.new_lane(current.name)
    others = (t.name for t in threading.enumerate() if t is not current and may_race(t))
    tracer.lanes |= {tracer.local.lane, *(n for n in others if not n.startswith(OWN_THREADS))}

    if not cpython.is_tested():
        # The taps reach into the interpreter, and could crash one that works differently.
        tracer.blind(
            f"anything on {cpython.this_python()}, on which it was never tested",
            f"use one of {', '.join(cpython.TESTED)}, or a newer graphfence",
        )
        yield Taps(Stalls(tracer), lambda _: None)
        return

    stalls, threads = Stalls(tracer), ThreadTap(tracer)
    waits = WaitTap(tracer, stalls)
    futures = FutureTap(tracer, waits, threads, stalls)
    replicas = ReplicaTap(tracer, every_step=every_step)
    collectives = CollectiveTap(tracer, waits, stalls, replicas)
    ops = OpTap(tracer, waits.wait_tensor, collectives.symmetric)
    threads.watch_ops = ops.on_this_thread

    def finish(goes_on: bool) -> None:
        futures.settle()
        replicas.finish()
        conclude(tracer, goes_on, waits.delivered)

    with Patches(tracer.incomplete) as patches:
        _tracers.add(tracer)
        patches.callback(setattr, tracer, "active", False)
        for tap in (threads, waits, futures, collectives):
            tap.install(patches)
        tap_locks(tracer, threads, patches)
        tap_host_access(tracer, patches)
        tap_triton(tracer, patches)
        tap_dtensors(tracer, patches)
        InductorTap(tracer, patches).install()
        # Asking whether CUDA is available would start the driver before the program has set it up.
        if torch.backends.cuda.is_built():
            StreamTap(tracer, stalls).install(patches)
            GraphTap(tracer, ops, patches).install()
        tap_steps(tracer, patches, ops.follow_idle)
        patches.enter_context(ops.on_this_thread())
        ops.follow_idle()
        yield Taps(stalls, finish)


def is_tapped() -> bool:
    return any(tracer.active for tracer in _tracers)


def _go_inert() -> None:
    """A forked child, such as a data loader's worker, must not speak for its rank."""
    for tracer in _tracers:
        tracer.stop_in_fork()


os.register_at_fork(after_in_child=_go_inert)
