"""Makes different arguments for each call of a user's module, so that a stale result is wrong."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphfence.parity.compare import is_inexact
from graphfence.parity.objects import tensors_in, with_tensors
from graphfence.parity.probes import local

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def arguments_by_call(inputs: Any, calls: int) -> list[Arguments]:
    if callable(inputs):
        return [_as_arguments(inputs(call)) for call in range(calls)]
    arguments = _as_arguments(inputs)
    # Sorted integers are offsets, positions or padding masks, which rolling would make invalid.
    kept = {id(tensor) for tensor in tensors_in(arguments)[1:] if _is_ordered(tensor)}
    return [with_tensors(partial(_varied, call, kept), arguments) for call in range(calls)]


def _as_arguments(given: Any) -> Arguments:
    if isinstance(given, Mapping):
        return (), dict(given)
    return (tuple(given) if isinstance(given, tuple | list) else (given,)), {}


def _is_ordered(tensor: Tensor) -> bool:
    if is_inexact(tensor) or not tensor.ndim:
        return False
    steps = local(tensor).long().diff()
    return bool((steps >= 0).all() or (steps <= 0).all())


def _varied(call: int, kept: set[int], tensor: Tensor) -> Tensor:
    """Returns other values from the same range. Every rank varies its tensor in the same way."""
    varied = tensor.detach().clone()
    if call == 0 or id(tensor) in kept or tensor.layout != torch.strided:
        return varied
    values = local(varied)
    if is_inexact(tensor):
        seeded = torch.Generator().manual_seed(call)
        noise = torch.rand(values.shape, generator=seeded, device="cpu")
        values.copy_(values * (1 - noise * 0.75).to(values.device, values.dtype))
    elif tensor.ndim:
        values.copy_(values.roll(call, dims=-1))
    return varied
