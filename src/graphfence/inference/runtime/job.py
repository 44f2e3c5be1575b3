"""Joins the ranks of this job in a group of our own, and leaves it again."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass

import torch
import torch.distributed as dist

from graphfence.distributed.group import Group
from graphfence.distributed.launch.gpus import agree_on_gpu, own_gpu
from graphfence.distributed.launch.peers import meet
from graphfence.distributed.launch.rank import is_rank
from graphfence.inference.runtime.options import Options

log = logging.getLogger(__name__)
# Ranks that share a busy GPU take long to leave. After an exception, they may never.
_LEAVE_SECONDS, _LEAVE_SECONDS_AFTER_ERROR = 60, 5
# The groups that rest on a default group that we made. The last to go takes it along.
_on_our_default: set[dist.ProcessGroup] = set()


@dataclass(frozen=True, slots=True)
class Place:
    """Where this rank runs. With peers it has a `store`, whose keys are this join's alone."""

    group: Group
    device: torch.device
    shares_gpu: bool = False
    store: dist.Store | None = None


def job_size() -> int | None:
    """The number of ranks, if this process is one of them."""
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if is_rank() else None


def alone(options: Options) -> Place:
    return Place(Group(), _device(own_gpu() if options.device == "cuda" else None))


@contextmanager
def joined(options: Options) -> Iterator[Place]:
    """With all ranks of the job, if there is one. Release CUDA graphs before leaving."""
    if (job_size() or 1) == 1:
        yield alone(options)
        return
    peers = meet()
    assert peers.store is not None
    index, shares_gpu = agree_on_gpu(peers) if options.device == "cuda" else (None, False)
    device = _device(index)
    ours = bool(_on_our_default) or not dist.is_initialized()
    if not dist.is_initialized():
        # NCCL connects on first use, so a default group that nobody uses costs nothing.
        store = dist.PrefixStore("default", peers.store)
        dist.init_process_group(
            options.backend, store=store, rank=peers.rank, world_size=peers.size
        )
    with _patient_threads() if options.backend == "gloo" else nullcontext():
        group = dist.new_group(backend=options.backend)
    if ours:
        _on_our_default.add(group)
    if shares_gpu and group.rank() == 0:
        log.warning(
            "there are more ranks than GPUs, so they share: good for correctness, not speed"
        )
    try:
        yield Place(Group.of(group), device, shares_gpu, dist.PrefixStore("place", peers.store))
    finally:
        _on_our_default.discard(group)
        if dist.is_initialized():
            _destroy(None if ours and not _on_our_default else group)


@contextmanager
def _patient_threads() -> Iterator[None]:
    """Threads that start here do not preempt whoever wakes them.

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
