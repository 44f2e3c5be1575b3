"""Names a script's modules and parameters alike in every run, and finds the script's own line."""

import os
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

# The attributes under which DDP, torch.compile, FSDP and checkpointing hold what they wrap. A
# script may use a wrapper at some rank counts only, so names leave them out.
_WRAPPED = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_NOT_THE_SCRIPTS = (
    os.path.join(Path(__file__).parents[2], ""),
    os.path.join(sysconfig.get_path("stdlib"), ""),
    "<",
)
# Longer lists are data, not models.
_MAX_ITEMS = 1024


def script_line() -> str:
    """The innermost line on the stack that is not a library's, as `file:line`."""
    frame = next(_script_frames(), None)
    return f"{_shown(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def unwrapped(module: nn.Module) -> nn.Module:
    children = dict(module.named_children())
    inner = next((children[name] for name in _WRAPPED if name in children), None)
    return unwrapped(inner) if inner is not None and len(children) == 1 else module


class Names:
    """A name is the script's variable for the model, followed by the path within the model."""

    def __init__(self) -> None:
        self._names = WeakIdKeyDictionary()
        self._roots = WeakIdKeyDictionary()
        self._taken: Counter[str] = Counter()

    def of_module(self, module: nn.Module) -> str:
        module = unwrapped(module)
        if module not in self._names:
            self._name_model_holding(module)
        if module not in self._names:
            self._name_model(type(module).__name__.removeprefix("FSDP"), module)
        return self._names[module]

    def of_parameters(self, tensors: Sequence[Tensor], optimizer: str) -> list[str]:
        if any(tensor not in self._names for tensor in tensors):
            self._name_parameters()
        for index, tensor in enumerate(tensors):
            if tensor not in self._names and self._name_model_holding(tensor):
                self._name_parameters()
            if tensor not in self._names:
                found = (name for name, value in _variables() if value is tensor)
                self._names[tensor] = self.unique(next(found, f"{optimizer}.params[{index}]"))
        return [self._names[tensor] for tensor in tensors]

    def unique(self, name: str) -> str:
        self._taken[name] += 1
        return name if self._taken[name] == 1 else f"{name}#{self._taken[name]}"

    def _name_model_holding(self, item: nn.Module | Tensor) -> bool:
        """Names the largest model among the script's variables that holds `item`, if one does."""
        models = [
            (name, unwrapped(value))
            for name, value in _variables()
            if issubclass(type(value), nn.Module) and "_modules" in vars(value)
        ]
        holders = [
            (name, model)
            for name, model in models
            if any(each is item for each in (*model.modules(), *model.parameters()))
        ]
        if holders:
            self._name_model(*max(holders, key=lambda pair: len(list(pair[1].modules()))))
        return bool(holders)

    def _name_model(self, variable: str, model: nn.Module) -> None:
        title = self._names.get(model) or self.unique(variable)
        self._roots[model] = title
        for path, module in model.named_modules():
            self._names.setdefault(module, _joined(title, path))

    def _name_parameters(self) -> None:
        # Only at a step, because FSDP swaps a module's parameters during its forward pass.
        for model, title in list(self._roots.items()):
            for path, parameter in model.named_parameters():
                self._names.setdefault(parameter, _joined(title, path))


def _joined(title: str, path: str) -> str:
    return ".".join([title, *(part for part in path.split(".") if part and part not in _WRAPPED)])


def _variables() -> Iterator[tuple[str, Any]]:
    """The script's variables, outermost scope first, with the items of its lists and dicts."""
    for frame in reversed(list(_script_frames())):
        for name, value in [*frame.f_globals.items(), *frame.f_locals.items()]:
            if name == "self" or name.startswith("__"):
                continue
            yield name, value
            if type(value) in (list, tuple, dict) and len(value) <= _MAX_ITEMS:
                items = value.items() if isinstance(value, dict) else enumerate(value)
                yield from (
                    (f"{name}[{key!r}]", item) for key, item in items if isinstance(key, int | str)
                )


def _script_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if _is_the_scripts(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


@cache
def _is_the_scripts(file: str) -> bool:
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return not (is_installed or file.startswith(_NOT_THE_SCRIPTS))


@cache
def _shown(file: str) -> str:
    path = Path(file)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
