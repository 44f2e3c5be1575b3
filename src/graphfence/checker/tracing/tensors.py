"""Turns a tensor into the range of bytes that it covers."""

import weakref
from collections.abc import Callable, Container, Iterable
from functools import lru_cache
from typing import Any

import torch

from graphfence.checker.analysis.events import Allocation, Use
from graphfence.checker.analysis.findings import Location
from graphfence.checker.analysis.regions import Region, strided
from graphfence.compat.dispatch import has_storage, storage_id, storage_id_of

# Unified addressing keeps the memory of all devices apart.
CUDA = "cuda"
_SEQUENCES = (list, tuple)


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            found += tensors_in(value)
    return found


def lies_in(values: Iterable[Any], storages: Container[object]) -> bool:
    """Whether any tensor among the values has one of these host storages."""
    for value in values:
        if isinstance(value, torch.Tensor):
            if has_storage(value) and storage_id_of(value) in storages:
                return True
        elif isinstance(value, _SEQUENCES) and lies_in(value, storages):
            return True
    return False


def describe(dtype: torch.dtype, shape: Iterable[int]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def has_bytes(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is not a wrapper such as DTensor, whose ops run on the tensor inside."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def is_shared(tensor: torch.Tensor) -> bool:
    """Whether its host memory has a second owner, as after numpy() or from_numpy()."""
    return tensor.is_cpu and not tensor.untyped_storage().resizable()


def allocation_of(storage: torch.UntypedStorage) -> Allocation:
    return (CUDA, storage.data_ptr()) if storage.device.type == "cuda" else (storage_id(storage), 0)


@lru_cache(maxsize=8192)
def _geometry(
    shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype
) -> tuple[Region, str]:
    return strided(shape, strides, dtype.itemsize), describe(dtype, shape)


class Storages:
    """Makes uses of tensors. Host memory is known by its storage, as malloc's reuse is unseen."""

    def __init__(self, on_free: Callable[[int, int], None]) -> None:
        self._on_free = on_free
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
            self._known[key].key = key  # type: ignore[attr-defined]
        return key

    def _died(self, watch: Any) -> None:
        self._known.pop(watch.key, None)
        self._on_free(watch.key, 0)


class _Watch(weakref.ref):
    __slots__ = ("key",)
