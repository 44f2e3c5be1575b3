"""Joins the ranks of this job in a process group of our own, and leaves it again."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import astuple, dataclass
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from graphfence.compat.gloo import one_thread_per_group
from graphfence.compat.groups import collectives_started
from graphfence.distributed.group import Group
from graphfence.distributed.launch.gpus import agree_on_gpu, own_gpu
from graphfence.distributed.launch.peers import Peers, meet
from graphfence.distributed.launch.rank import is_rank
from graphfence.distributed.launch.watchdog import Heartbeat, Watchdog
from graphfence.inference.runtime.options import Options

log = logging.getLogger(__name__)
# Ranks that share a busy GPU take long to leave. After an exception, they may never leave.
_LEAVE_SECONDS, _LEAVE_SECONDS_AFTER_ERROR = 60, 5
# Our groups that depend on a default group that we made. The last of them destroys it.
_on_our_default: set[dist.ProcessGroup] = set()


@dataclass(frozen=True, slots=True)
class Place:
    """Where this rank runs. The last three fields are for a rank that has peers."""

    group: Group
    device: torch.device
    shares_gpu: bool = False
    # No other join shares its keys.
    store: dist.Store | None = None
    heartbeat: Heartbeat | None = None
    # None in a spawned rank, which its parent watches.
    watchdog: Watchdog | None = None

    @property
    def peers(self) -> Peers:
        return Peers(self.group.rank, self.group.size, self.store)

    def check(self) -> None:
        """Raises if a rank of the job is frozen or stuck."""
        if self.watchdog is not None:
            self.watchdog.check()

    def waiting(self) -> AbstractContextManager[None]:
        """Wraps a wait for other ranks, so that it cannot outlast their failure."""
        return nullcontext() if self.watchdog is None else self.watchdog.waiting()

    @contextmanager
    def working(self, timeout: str, on_every_rank: bool = True) -> Iterator[None]:
        """Wraps work that the ranks do together. `timeout` names a field of `Timeouts`."""
        reported = self.heartbeat and self.heartbeat.working(timeout, on_every_rank)
        with self.waiting(), reported or nullcontext():
            yield


def job_size() -> int | None:
    """The number of ranks, if this process is one of them."""
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if is_rank() else None


def alone(options: Options) -> Place:
    return Place(Group(), _device(own_gpu() if options.device == "cuda" else None))


@contextmanager
def joined(options: Options, heartbeat: Heartbeat | None = None) -> Iterator[Place]:
    """Joins all ranks of the job, if there is one. Release CUDA graphs before leaving.

    A spawned rank brings the `heartbeat` that its parent watches. Other ranks watch one another.
    """
    if (job_size() or 1) == 1:
        yield alone(options)
        return
    peers, watchdog = meet(), None
    assert peers.store is not None
    with ExitStack() as stack:
        with ExitStack() as joining:
            if options.backend == "gloo":
                joining.enter_context(_batch_scheduled_threads())
            if heartbeat is None:
                heartbeat = Heartbeat(peers.store, peers.size, peers.rank)
                stack.callback(heartbeat.stop)
                watchdog = Watchdog(heartbeat)
                stack.callback(watchdog.stop)
                joining.enter_context(watchdog.waiting())
            joining.enter_context(heartbeat.working("load"))
            index, shares_gpu = agree_on_gpu(peers) if options.device == "cuda" else (None, False)
            device = _device(index)
            # The backend's own timeout names no rank, so it has to come after the watchdog's.
            timeout = timedelta(seconds=2 * max(astuple(heartbeat.timeouts)))
            group = stack.enter_context(_process_group(peers, options.backend, timeout))
        if dist.get_backend(group) in ("gloo", "nccl"):
            stack.enter_context(heartbeat.counting(partial(collectives_started, group)))
        if shares_gpu and group.rank() == 0:
            log.warning(
                "there are more ranks than GPUs, so they share: good for correctness, not speed"
            )
        store = dist.PrefixStore("place", peers.store)
        yield Place(Group.of(group), device, shares_gpu, store, heartbeat, watchdog)


@contextmanager
def _process_group(peers: Peers, backend: str, timeout: timedelta) -> Iterator[dist.ProcessGroup]:
    assert peers.store is not None
    ours = bool(_on_our_default) or not dist.is_initialized()
    if not dist.is_initialized():
        # NCCL connects on first use, so a default group that nobody uses costs nothing.
        store = dist.PrefixStore("default", peers.store)
        dist.init_process_group(
            backend, store=store, rank=peers.rank, world_size=peers.size, timeout=timeout
        )
    with one_thread_per_group() if backend == "gloo" else nullcontext():
        group = dist.new_group(backend=backend, timeout=timeout)
    if ours:
        _on_our_default.add(group)
    try:
        yield group
    finally:
        _on_our_default.discard(group)
        if dist.is_initialized():
            _destroy(None if ours and not _on_our_default else group)


@contextmanager
def _batch_scheduled_threads() -> Iterator[None]:
    """Threads that start in this block do not preempt the thread that wakes them.

    Gloo's socket thread would, and then spins on a lock that the other holds until its time slice
    ends. With a rank on every core, that makes a small all-reduce several times slower.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    # A sandbox may refuse, which costs only time.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _device(gpu: int | None) -> torch.device:
    if gpu is None:
        return torch.device("cpu")
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


def _destroy(group: dist.ProcessGroup | None) -> None:
    # NCCL's teardown waits for collectives that a dead peer will never finish.
    leaving = threading.Thread(target=dist.destroy_process_group, args=(group,), daemon=True)
    leaving.start()
    seconds = _LEAVE_SECONDS if sys.exception() is None else _LEAVE_SECONDS_AFTER_ERROR
    leaving.join(seconds)
    if leaving.is_alive():
        log.warning("the process group did not shut down in %d seconds", seconds)
