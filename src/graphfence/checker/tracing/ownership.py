"""Finds out which tensors the program still holds, and so may still read or wait for.

The answer must not depend on timing. Gloo's worker thread keeps a collective's tensors for a moment
after the wait has returned, and it lets go of each in two steps: it lowers the C++ use count, and
then waits for the GIL to lower Python's reference count. Between the two steps the counts look as
if Python held the tensor. So the counts only rule tensors out, and a tensor counts as held when a
variable or a Python object that refers to it is found.
"""

import gc
import sys
import weakref
from collections.abc import Collection, Iterator
from itertools import compress
from types import FrameType

import torch

from graphfence.checker.analysis.events import Allocation
from graphfence.checker.tracing.tensors import allocation_of, has_bytes
from graphfence.compat.cpython import local_variables, tracked_objects
from graphfence.compat.dispatch import with_python_owner


def held_by_program(allocations: Collection[Allocation]) -> set[Allocation]:
    """Returns those of `allocations` that a Python variable or object leads to.

    This searches the heap, so it is called only when a result is still unread or unwaited.
    """
    if not allocations:
        return set()
    # A tensor that only an unreachable cycle refers to is dropped, whenever the collector runs.
    gc.collect()
    candidates = _candidates(allocations)
    referenced = _referenced(set(candidates))
    return {
        allocation
        for identity, (tensor, allocation) in candidates.items()
        if identity in referenced and tensor() is not None
    }


def _candidates(
    allocations: Collection[Allocation],
) -> dict[int, tuple[weakref.ref[torch.Tensor], Allocation]]:
    """The tensors in these allocations whose counts suggest a Python owner, by their ids."""
    # Filtered by type, because isinstance would wake every lazy proxy in the process.
    kinds, objects = {torch.Tensor, torch.nn.Parameter}, tracked_objects()
    tensors = list(compress(objects, map(kinds.__contains__, map(type, objects))))
    del objects
    return {
        id(tensor): (weakref.ref(tensor), allocation)
        for tensor in filter(has_bytes, with_python_owner(tensors))
        if (allocation := allocation_of(tensor.untyped_storage())) in allocations
    }


def _referenced(identities: set[int]) -> set[int]:
    """Returns the ids of those objects that a variable or another object refers to.

    `tracked_objects` lacks tuples, running frames and whatever `gc.freeze` has hidden, so the
    search starts from the frames and the modules as well, and follows references from there.
    """
    missing = set(identities)
    if missing:
        frontier = tracked_objects()
        frontier += (sys.modules, *_scopes())
        visited = dict(zip(map(id, frontier), frontier, strict=True))
        while missing and frontier:
            referents = gc.get_referents(*frontier)
            reached = dict(zip(map(id, referents), referents, strict=True))
            missing -= reached.keys()
            frontier = [reached[identity] for identity in reached.keys() - visited.keys()]
            visited |= reached
    return identities - missing


def _scopes() -> Iterator[dict[str, object]]:
    """The local and global variables of every running frame, except those of this search."""
    frames: list[FrameType | None] = list(sys._current_frames().values())
    while frames:
        if (frame := frames.pop()) is not None:
            frames.append(frame.f_back)
            if frame.f_globals is not globals():
                yield local_variables(frame)
                yield frame.f_globals
