"""Turns a tensor into the bytes that it stands for."""

import weakref
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import torch

from graphfence.checker.analysis.events import Deallocate, Event, Use
from graphfence.checker.analysis.findings import Location
from graphfence.checker.analysis.regions import Region, strided
from graphfence.compat.dispatch import storage_id

# Unified addressing keeps the memory of all devices apart.
CUDA = "cuda"


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def describe(dtype: torch.dtype, shape: Iterable[int]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def has_bytes(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)


def is_plain(tensor: torch.Tensor) -> bool:
    """Not a wrapper such as DTensor, which unwraps itself and works on the tensor inside."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def is_shared(tensor: torch.Tensor) -> bool:
    """Whether its host memory has a second owner, as after numpy() or from_numpy()."""
    return tensor.is_cpu and not tensor.untyped_storage().resizable()


@lru_cache(maxsize=8192)
def _geometry(
    shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype
) -> tuple[Region, str]:
    return strided(shape, strides, dtype.itemsize), describe(dtype, shape)


class Storages:
    """Host memory is known by its storage, since malloc reuses addresses unseen."""

    def __init__(self, post: Callable[[Event], None]) -> None:
        self._post = post
        self._known: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def has_history(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cuda or storage_id(tensor.untyped_storage()) in self._known

    def use(self, tensor: torch.Tensor, writes: bool, location: Location) -> Use:
        region, label = _geometry(tensor.shape, tensor.stride(), tensor.dtype)
        storage = tensor.untyped_storage()
        space, base = (CUDA, storage.data_ptr()) if tensor.is_cuda else (self._key(storage), 0)
        start = base + int(tensor.storage_offset()) * tensor.itemsize
        return Use(space, base, storage.nbytes(), region.moved(start), writes, label, location)

    def whole(self, storage: torch.UntypedStorage, writes: bool, location: Location) -> Use:
        on_gpu, size = storage.device.type == "cuda", storage.nbytes()
        space, base = (CUDA, storage.data_ptr()) if on_gpu else (self._key(storage), 0)
        region = Region(base, base + size, size)
        return Use(space, base, size, region, writes, f"{size} bytes", location)

    def _key(self, storage: torch.UntypedStorage) -> int:
        key = storage_id(storage)
        if key not in self._known:
            self._known[key] = _Watch(storage, self._died)
            self._known[key].event = Deallocate(key, 0)  # type: ignore[attr-defined]
        return key

    def _died(self, watch: Any) -> None:
        self._known.pop(watch.event.space, None)
        self._post(watch.event)


class _Watch(weakref.ref):
    __slots__ = ("event",)
