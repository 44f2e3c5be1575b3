"""Names memory by the parameter, gradient or buffer of a module that lies in it.

This searches the heap, so it is done only for a finding, and costs a clean run nothing.
"""

import weakref
from collections.abc import Iterator
from itertools import chain, compress

import torch
from torch import nn

from graphfence.checker.analysis.findings import Buffer
from graphfence.checker.tracing.tensors import CUDA, has_bytes, is_plain
from graphfence.compat.cpython import tracked_objects
from graphfence.compat.dispatch import storage_id

# After this many findings the heap is searched only each time that their number has doubled.
_FRESH_SEARCHES = 16


class TensorNames:
    def __init__(self) -> None:
        self._asked = 0
        self._roots: list[weakref.ref[nn.Module]] = []

    def name_of(self, buffer: Buffer) -> str:
        """Returns an empty string if no module holds such a tensor."""
        self._asked += 1
        if self._asked <= _FRESH_SEARCHES or self._asked.bit_count() == 1:
            modules = all_modules()
            inner = {id(child) for module in modules for child in _children(module).values()}
            self._roots = [weakref.ref(module) for module in modules if id(module) not in inner]
        seen: set[int] = set()
        names = [
            name
            for reference in self._roots
            if (root := reference()) is not None
            for name, tensor in _tensors(root, type(root).__name__, seen)
            if _lies_in(tensor, buffer)
        ]
        more = f" and {len(names) - 1} more" * (len(names) > 1)
        return f"{names[0]}{more}" if names else ""


def all_modules() -> list[nn.Module]:
    classes: set[type] = set()
    new: set[type] = {nn.Module}
    while new:
        classes |= new
        new = set(chain.from_iterable(map(type.__subclasses__, new))) - classes
    # By type alone: isinstance would wake every lazy proxy in the process.
    objects = tracked_objects()
    return list(compress(objects, map(classes.__contains__, map(type, objects))))


def _children(module: nn.Module) -> dict[str, nn.Module]:
    """A module that is still being made may have no such table yet."""
    table = vars(module).get("_modules")
    return dict(table) if isinstance(table, dict) else {}


def _tensors(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    if module is None or id(module) in seen:
        return
    seen.add(id(module))
    own = dict(vars(module))
    for table in (own.get("_parameters"), own.get("_buffers"), own):
        for name, tensor in list(table.items()) if isinstance(table, dict) else ():
            if issubclass(type(tensor), torch.Tensor):
                yield f"{path}.{name}", tensor
                if tensor.is_leaf and tensor.grad is not None:
                    yield f"{path}.{name}.grad", tensor.grad
    for name, child in _children(module).items():
        yield from _tensors(child, f"{path}.{name}", seen)


def _lies_in(tensor: torch.Tensor, buffer: Buffer) -> bool:
    if not is_plain(tensor):
        # A wrapper such as DTensor names the attributes that hold its tensors.
        parts = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
        inner = (getattr(tensor, part) for part in parts)
        return any(isinstance(each, torch.Tensor) and _lies_in(each, buffer) for each in inner)
    if nn.parameter.is_lazy(tensor) or not has_bytes(tensor):
        return False
    try:
        storage = tensor.untyped_storage()
        space, base = (CUDA, storage.data_ptr()) if tensor.is_cuda else (storage_id(storage), 0)
    except RuntimeError:
        # Left on a module by vmap, or by a CUDA graph tree that has since taken its memory back.
        return False
    start = base + int(tensor.storage_offset()) * tensor.itemsize
    return space == buffer.space and start < buffer.end and buffer.start < start + tensor.nbytes
