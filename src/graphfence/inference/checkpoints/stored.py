"""Weights in safetensors files. Nothing else is opened: a pickle can run code."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from graphfence.errors import InputError
from graphfence.inference.checkpoints.files import ModelFiles

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_FLOATS = ("F64", "F32", "F16", "BF16")


@dataclass(frozen=True, slots=True)
class Entry:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True, slots=True)
class StoredWeights:
    entries: Mapping[str, Entry]

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        entry = self.entries.get(name)
        if entry is None:
            raise InputError(f"the weights lack {name}, which config.json calls for")
        if entry.dtype not in _FLOATS:
            raise InputError(
                f"{name} is quantized to {entry.dtype}: use the unquantized checkpoint"
            )
        if entry.shape != shape:
            raise InputError(
                f"{name} is {list(entry.shape)} in {entry.file.name}, "
                f"but config.json calls for {list(shape)}"
            )

    def read_into(
        self, out: Tensor, name: str, shape: tuple[int, ...], block: tuple[range, ...]
    ) -> None:
        # The file is mapped for this block alone, or every page touched would stay resident.
        entry = self.entries[name]
        with safe_open(entry.file, "pt") as file:
            slices = tuple(slice(part.start, part.stop) for part in block)
            out.copy_(file.get_slice(entry.name)[slices])

    def same_matrix(self, first: str, second: str) -> bool:
        shape = self.entries[first].shape
        if self.entries[second].shape != shape:
            return False
        for start in range(0, shape[0], 1024):
            block = (range(shape[0])[start : start + 1024], range(shape[1]))
            pair = torch.empty(2, len(block[0]), shape[1], device="cpu")
            self.read_into(pair[0], first, shape, block)
            self.read_into(pair[1], second, shape, block)
            if not torch.equal(pair[0], pair[1]):
                return False
        return True


def open_weights(files: ModelFiles) -> StoredWeights:
    """Reads the headers, which is enough to find a file that is missing or cut short."""
    names = weight_files(files)
    files.fetch(names)
    entries: dict[str, Entry] = {}
    for path in (files.folder / name for name in names):
        if not path.is_file() and names == [_SINGLE]:
            raise InputError(
                f"{files.name} has no {_SINGLE} and no {_INDEX}. "
                "Pickled weights (.bin, .pt) are never loaded: convert them to safetensors"
            )
        if not path.is_file():
            raise InputError(f"{_INDEX} names {path}, which is missing: download it again")
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    view = file.get_slice(name)
                    entries[name] = Entry(path, name, tuple(view.get_shape()), view.get_dtype())
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"{path} is truncated or damaged ({error}): download it again"
            ) from error
    return StoredWeights(entries)


def weight_files(files: ModelFiles) -> list[str]:
    index = None if (files.folder / _SINGLE).is_file() else files.read_json(_INDEX)
    if index is None:
        return [_SINGLE]
    if not isinstance(index.get("weight_map"), dict):
        raise InputError(f"{files.folder / _INDEX} has no weight_map")
    names = sorted(set(map(str, index["weight_map"].values())))
    for name in names:
        # By the name alone: the hub's cache is made of links that lead out of the folder.
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise InputError(f"{_INDEX} names {name}, which is outside the model's folder")
    return names
