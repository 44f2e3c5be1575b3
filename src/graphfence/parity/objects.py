"""Finds, copies and restores the tensors inside a user's containers, objects and modules.

Pytrees do not look inside dataclasses or cache objects, whose tensors would then go uncompared.
"""

import copy
import sys
from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from graphfence.parity.probes import local

T = TypeVar("T")
Path = tuple[str, ...]

_MODULE_MACHINERY = frozenset(vars(nn.Module()))


def tensors_by_path(root: object) -> dict[Path, Tensor]:
    """Finds every tensor except modules' parameters. One that is held twice is listed once."""
    return {path: item for path, item in _walk(root) if isinstance(item, Tensor)}


def tensors_in(root: object) -> list[Tensor]:
    return list(tensors_by_path(root).values())


def find(root: object, path: Path) -> object:
    for label in path:
        root = _children(root).get(label)
    return root


def with_tensors(change: Callable[[Tensor], Tensor], root: T) -> T:
    """Copies `root` with `change` applied to each tensor, sharing modules and library objects."""
    memo: dict[int, object] = {}
    for _, item in _walk(root, into_modules=False):
        if isinstance(item, Tensor):
            memo[id(item)] = changed = change(item)
            if type(item) is Tensor:
                # Keep Dynamo's marks, such as that of a static address.
                vars(changed).update(vars(item))
        elif isinstance(item, nn.Module) or not (_children(item) or _contents(item)):
            memo[id(item)] = item
    return copy.deepcopy(root, memo)


class Snapshot:
    """A copy of a module's state apart from its parameters, from which it can be restored."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._tensors = {path: (t, t.clone()) for path, t in tensors_by_path(module).items()}
        held = (each for _, item in _walk(module) for each in _contents(item))
        self._containers = [(each, copy.copy(each)) for each in held]

    def changed(self) -> list[Path]:
        return [
            path
            for path, tensor in tensors_by_path(self._module).items()
            if path not in self._tensors or not _equal(tensor, self._tensors[path][1])
        ]

    def restore(self) -> None:
        for container, first in self._containers:
            if _identities(container) != _identities(first):
                container.clear()
                refill = (
                    container.extend if isinstance(container, list | deque) else container.update
                )
                refill(first)
        for tensor, first in self._tensors.values():
            # An expanded constant cannot be written, and never needs to be.
            if not _equal(tensor, first):
                tensor.copy_(first)


def _identities(container: Any) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))


def _equal(one: Tensor, other: Tensor) -> bool:
    one, other = local(one), local(other)
    return one.shape == other.shape and bool(((one == other) | one.isnan() & other.isnan()).all())


def _walk(root: object, into_modules: bool = True) -> Iterator[tuple[Path, object]]:
    pending: list[tuple[Path, object]] = [((), root)]
    seen: set[int] = set()
    while pending:
        path, item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        yield path, item
        if into_modules or not isinstance(item, nn.Module):
            children = reversed(_children(item).items())
            pending += [((*path, label), child) for label, child in children]


def _children(item: object) -> dict[str, object]:
    if isinstance(item, dict | UserDict):
        return {f"[{key!r}]": value for key, value in item.items()}
    if isinstance(item, list | tuple | deque):
        return {f"[{index}]": value for index, value in enumerate(item)}
    named: dict[str, object] = {}
    if isinstance(item, nn.Module):
        named = {
            name: value
            for name, value in vars(item).items()
            if name not in _MODULE_MACHINERY and (_is_users(item) or isinstance(value, Tensor))
        }
        named |= dict(item.named_buffers(recurse=False)) | dict(item.named_children())
    elif _is_users(item) and hasattr(item, "__dict__"):
        named = vars(item)
    elif _is_users(item) and is_dataclass(item):
        named = {field.name: getattr(item, field.name, None) for field in fields(item)}
    return {
        f".{name}": value for name, value in named.items() if not isinstance(value, nn.Parameter)
    }


def _contents(item: object) -> list[Any]:
    """The mutable containers that make up `item`."""
    if isinstance(item, list | deque) or type(item) in (dict, defaultdict, OrderedDict, set):
        return [item]
    own = [vars(item)] if _is_users(item) and hasattr(item, "__dict__") else []
    return [*own, vars(item)["_buffers"]] if isinstance(item, nn.Module) else own


def _is_users(item: object) -> bool:
    """False for PyTorch's and Python's own objects, such as groups, hooks, locks and loggers."""
    if isinstance(item, Tensor | type):
        return False
    package = type(item).__module__.partition(".")[0]
    is_library = package == torch.__name__ or package in sys.stdlib_module_names
    return isinstance(item, SimpleNamespace) or not is_library
