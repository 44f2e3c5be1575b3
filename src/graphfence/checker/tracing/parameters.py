"""Learns from the program's objects a parameter's name, its use, and who else should hold it."""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from graphfence.checker.analysis.findings import Location
from graphfence.checker.analysis.replicas import Parameter
from graphfence.checker.tracing.frames import kind_of
from graphfence.checker.tracing.tensor_names import all_modules
from graphfence.checker.tracing.tensors import has_bytes, is_plain
from graphfence.compat.cpython import local_variables
from graphfence.compat.groups import is_flat_shard

# The attributes by which Megatron, DeepSpeed and FairScale mark a parameter, with their values.
_SPLIT = {"tensor_model_parallel": True, "model_parallel": True}
_EXPERT = {"allreduce": False, "expert": True, "is_expert": True}


def local_part(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns the values that this rank holds, or None if it holds none."""
    local: Any = tensor
    if _is_dtensor(tensor):
        # This runs no op on the DTensor, which would cost more than the checksum does.
        with torch.no_grad():
            local = local.to_local()
    local = local.detach()
    holds = is_plain(local) and has_bytes(local) and local.numel()
    return local if holds and local.untyped_storage().nbytes() else None


class ForwardUses:
    """Remembers the line at which a forward pass first uses each parameter after a compared step.

    Once steps are no longer compared, the last lines are never taken, so an op costs one lookup.
    """

    def __init__(self, locate: Callable[[], Location]) -> None:
        self._locate = locate
        self._lines: dict[int, tuple[weakref.ref[torch.Tensor], Location]] = {}

    def note(self, arguments: Sequence[Any]) -> None:
        """Takes the arguments of an op for which autograd has made a node."""
        for argument in arguments:
            if type(argument) is nn.Parameter and id(argument) not in self._lines:
                forget = partial(self._lines.pop, id(argument))
                self._lines[id(argument)] = weakref.ref(argument, forget), self._locate()

    def take(
        self, parameters: Sequence[torch.Tensor], wanted: Sequence[bool]
    ) -> tuple[tuple[Location, ...], tuple[int | None, ...]]:
        """Returns the distinct lines, and for each wanted parameter the index of its own."""
        distinct: dict[Location, int] = {}
        indices: list[int | None] = []
        for parameter, is_wanted in zip(parameters, wanted, strict=True):
            _, line = self._lines.pop(id(parameter), (None, None))
            indices.append(distinct.setdefault(line, len(distinct)) if line and is_wanted else None)
        return tuple(distinct), tuple(indices)


class Origins:
    """Describes parameters. It searches the heap for modules only when it meets a new parameter."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()

    def of(
        self, tensors: Sequence[torch.Tensor], optimizer: str, frame: FrameType
    ) -> list[Parameter]:
        if any(tensor not in self._known for tensor in tensors):
            variables = _variables(frame)
            self._search(variables)
            for index, tensor in enumerate(tensors):
                name = variables.get(id(tensor), f"parameter {index} of {optimizer}")
                self._known.setdefault(tensor, Parameter(name, 0, in_norm="norm" in name))
        return [_marked(tensor, self._known[tensor], i) for i, tensor in enumerate(tensors)]

    def _search(self, variables: dict[int, str]) -> None:
        modules = [module for module in all_modules() if "_modules" in vars(module)]
        inner = {id(child) for module in modules for child in module.children()}
        roots = [(variables.get(id(m), type(m).__name__), m) for m in modules if id(m) not in inner]
        # In an order that every rank shares, so that a parameter of two models gets one name.
        for title, root in sorted(roots, key=lambda pair: pair[0], reverse=True):
            for path, module in root.named_modules(prefix=title):
                kind = type(module).__name__
                for name, tensor in module.named_parameters(path, recurse=False):
                    self._known[tensor] = Parameter(
                        name,
                        0,
                        in_norm=kind.endswith(("LayerNorm", "RMSNorm")),
                        is_expert="Expert" in kind,
                    )
        for module in modules:
            if isinstance(module, nn.parallel.DistributedDataParallel):
                self._declare(module)

    def _declare(self, ddp: nn.parallel.DistributedDataParallel) -> None:
        try:
            members = dist.get_process_group_ranks(ddp.process_group)
        except (AttributeError, KeyError, ValueError):
            # It is half made, or left over from a group that is gone.
            return
        for name, tensor in ddp.module.named_parameters():
            if (known := self._known.get(tensor)) is None:
                continue
            if name in ddp.parameters_to_ignore:
                self._known[tensor] = known._replace(is_expert=True)
            else:
                self._known[tensor] = known._replace(declared=f"{name} in DDP on {members}")


def _marked(tensor: Any, known: Parameter, index: int) -> Parameter:
    name, marks = known.name.lower(), vars(tensor)
    if _is_dtensor(tensor):
        mesh = tensor.device_mesh
        sizes = zip(mesh.shape, tensor.placements, strict=True)
        if not any(size > 1 and placement.is_replicate() for size, placement in sizes):
            return known._replace(is_split=True)
        dimensions = zip(mesh.get_coordinate() or (), tensor.placements, strict=False)
        part = [None if placement.is_replicate() else at for at, placement in dimensions]
        declared = f"{index} {known.name}, part {part} on {mesh.mesh.tolist()}"
        return known._replace(declared=declared, is_split=True)
    is_split = "shard" in name or is_flat_shard(tensor) or "ds_id" in marks or _has(marks, _SPLIT)
    is_expert = known.is_expert or "expert" in name or _has(marks, _EXPERT)
    return known._replace(is_split=is_split, is_expert=is_expert)


def _has(marks: dict[str, Any], wanted: dict[str, bool]) -> bool:
    return any(marks.get(name) is value for name, value in wanted.items())


def _is_dtensor(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def _variables(frame: FrameType) -> dict[int, str]:
    """The user's names for modules and tensors. The first name wins, as a loop's comes later."""
    names: dict[int, str] = {}
    for scope in _scopes(frame):
        for name, value in list(scope.items()):
            if name != "self" and issubclass(type(value), nn.Module | torch.Tensor):
                names.setdefault(id(value), name)
    return names


def _scopes(frame: FrameType | None) -> Iterator[Any]:
    while frame is not None:
        if kind_of(frame.f_code.co_filename) == "user":
            yield local_variables(frame)
            yield frame.f_globals
        frame = frame.f_back
