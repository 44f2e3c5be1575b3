"""Keeps Gloo's worker threads from corrupting the heap.

A group has two threads. Each stores the name of the collective that it has just finished in one
shared C++ string, with no lock. Storing a name of more than 15 characters frees the string's old
buffer, into which the other thread may be writing. The functional all-gather has such a name,
ALLGATHER_COALESCED. This file can go when `ProcessGroupGloo::runLoop` locks that assignment.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch import ScriptObject, Tensor
from torch.distributed import distributed_c10d


@contextmanager
def one_thread_per_group() -> Iterator[None]:
    """Gloo groups that are made in this block run their collectives on a single thread."""
    stock: Any = dist.ProcessGroupGloo

    # `new_group` passes no options to Gloo, and it checks the class of what it has made.
    class OneThread(stock):
        def __init__(
            self, store: dist.Store, rank: int, size: int, timeout: timedelta, **_: object
        ) -> None:
            names = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
            devices = [stock.create_device(interface=name) for name in names]
            options = stock._Options()
            options._devices = devices or [stock.create_default_device()]
            options._threads, options._timeout = 1, timeout
            super().__init__(store, rank, size, options)

    with mock.patch.object(distributed_c10d, "ProcessGroupGloo", OneThread):
        yield


def all_gather_singly(
    backend: Any, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> ScriptObject:
    """Does the work of `allgather_into_tensor_coalesced_` by collectives with short names."""
    gathers = [backend._allgather_base(*pair) for pair in zip(outputs, inputs, strict=True)]
    if len(gathers) == 1:
        # A barrier could meet this gather's failure on only some ranks, and the others would hang.
        return gathers[0].boxed()
    # Gloo's barrier waits for all unfinished collectives, so its handle stands for them. It raises
    # their errors only while their handles exist, and never the errors of those that have ended.
    barrier = backend.barrier()
    for gather in gathers:
        if gather.is_completed():
            gather.wait()
    barrier.get_future().add_done_callback(lambda _: gathers.clear())
    return barrier.boxed()
