"""Bounded samples of tensors, which can be put together without knowing how they were sharded.

A small tensor is kept whole. Of a large one, the sample holds one matrix for each dimension: every
index along that dimension, at a few fixed positions in the other dimensions. Shards that were cut
along a dimension choose the same positions as the whole tensor does, so their matrices for that
dimension concatenate to the whole tensor's. Every row and every column is sampled.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from graphfence.parity.compare import relative_error

_WHOLE_ELEMENTS = 1 << 16
_MATRIX_ELEMENTS = 1 << 15
_MIN_COLUMNS = 8
# A longer dimension, such as that of a flat parameter, is sampled at every nth index.
_MAX_ROWS = 1 << 18


@dataclass(frozen=True, slots=True)
class Sample:
    """`parts` is the whole tensor alone, or else one matrix for each dimension."""

    shape: tuple[int, ...]
    parts: tuple[Tensor, ...]

    @property
    def is_whole(self) -> bool:
        return math.prod(self.shape) <= _WHOLE_ELEMENTS

    def has_every_row(self, dim: int) -> bool:
        return self.is_whole or self.shape[dim] <= _MAX_ROWS

    def columns(self, dim: int) -> int | None:
        """The columns of the matrix for `dim`, or None if any number of them is available."""
        return None if self.is_whole else self.parts[dim].shape[1]

    def matrix(self, dim: int, columns: int | None) -> Tensor:
        """One row for each index along `dim`. With `columns=None`, all values are in it."""
        if not self.is_whole:
            return self.parts[dim][:, :columns]
        width = math.prod(_without(self.shape, dim))
        matrix = self.parts[0].movedim(dim, 0).reshape(self.shape[dim], width)
        return matrix if columns is None else matrix[:, _positions(width, columns, matrix.device)]

    def combined(self, other: "Sample", op: Callable[[Tensor, Tensor], Tensor]) -> "Sample":
        pairs = zip(self.parts, other.parts, strict=True)
        return Sample(self.shape, tuple(op(one.double(), two.double()) for one, two in pairs))

    def scaled(self, factor: float) -> "Sample":
        return Sample(self.shape, tuple(part.double() * factor for part in self.parts))

    def without_nan(self) -> "Sample":
        return Sample(self.shape, tuple(part.nan_to_num() for part in self.parts))

    def equals(self, other: "Sample") -> bool:
        return self.shape == other.shape and all(map(torch.equal, self.parts, other.parts))

    def error(self, expected: "Sample") -> float:
        if self.shape != expected.shape:
            return math.inf
        return max(map(relative_error, self.parts, expected.parts))


def total(samples: Sequence[Sample]) -> Sample:
    result = samples[0]
    for sample in samples[1:]:
        result = result.combined(sample, torch.add)
    return result


def take_sample(tensor: Tensor) -> Sample:
    """Copies on the current stream, and neither waits for the device nor communicates.

    A DTensor's sample has the global shape, with zeros for what other ranks hold. The samples of
    all its shards therefore add up to the sample of the full tensor.
    """
    if isinstance(tensor, DTensor):
        return _sample_dtensor(tensor)
    values = _as_real(tensor)
    shape = tuple(values.shape)
    if values.numel() <= _WHOLE_ELEMENTS:
        return Sample(shape, (values.clone(memory_format=torch.contiguous_format),))
    grids = (_grid(shape, dim, values.device) for dim in range(values.ndim))
    return Sample(shape, tuple(values[grid] for grid in grids))


def can_sample(tensor: Tensor) -> bool:
    if isinstance(tensor, DTensor):
        return not tensor.is_complex() and all(
            getattr(placement, "reduce_op", "sum") in ("sum", "avg")
            and (type(placement).__name__ == "Partial" or not placement.is_partial())
            for placement in tensor.placements
        )
    return not (tensor.is_nested or tensor.is_quantized)


def shard_set(tensor: Tensor) -> str:
    """Names the shards that add up to one full copy of a DTensor. Plain tensors get no name."""
    if not isinstance(tensor, DTensor):
        return ""
    mesh = tensor.device_mesh
    place = zip(mesh.get_coordinate() or (), tensor.placements, strict=False)
    return f"{mesh.mesh.tolist()} {[at for at, placement in place if placement.is_replicate()]}"


def _as_real(tensor: Tensor) -> Tensor:
    """Dense and real values in a dtype that can be indexed and stored."""
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    return tensor.to(torch.bfloat16) if is_float8 else tensor


def _without(shape: Sequence[int], dim: int) -> tuple[int, ...]:
    return (*shape[:dim], *shape[dim + 1 :])


def _positions(width: int, count: int, device: torch.device) -> Tensor:
    """Distinct positions that spread evenly. A smaller `count` gives a prefix of the same ones."""
    stride = max(1, round(width * 0.618))
    while math.gcd(stride, width) != 1:
        stride += 1
    return (torch.arange(1, min(count, width) + 1, device=device) * stride) % width


def _grid(shape: tuple[int, ...], dim: int, device: torch.device) -> tuple[Tensor, ...]:
    """The indices, one tensor for each dimension, that select the matrix for `dim`."""
    rows = torch.arange(0, shape[dim], math.ceil(shape[dim] / _MAX_ROWS), device=device)
    others = _without(shape, dim)
    flat = _positions(math.prod(others), max(_MIN_COLUMNS, _MATRIX_ELEMENTS // len(rows)), device)
    indices: list[Tensor] = []
    for size in reversed(others):
        indices.insert(0, (flat % size)[None])
        flat = flat // size
    indices.insert(dim, rows[:, None])
    return tuple(indices)


def _sample_dtensor(tensor: DTensor) -> Sample:
    local, shape = _as_real(tensor.to_local()), tuple(tensor.shape)
    for mesh_dim, placement in enumerate(tensor.placements):
        if getattr(placement, "reduce_op", None) == "avg":
            local = local / tensor.device_mesh.size(mesh_dim)
    if not shape:
        return Sample(shape, (local.clone(),))
    held = [_held_indices(tensor, dim).to(local.device) for dim in range(len(shape))]
    if math.prod(shape) <= _WHOLE_ELEMENTS:
        whole = local.new_zeros(shape)
        whole[torch.meshgrid(held, indexing="ij")] = local
        return Sample(shape, (whole,))
    # For each dimension: the local index of every global index, or -1 if another rank holds it.
    lookups = [torch.full((size,), -1, device=local.device) for size in shape]
    for lookup, indices in zip(lookups, held, strict=True):
        lookup[indices] = torch.arange(len(indices), device=local.device)
    parts = []
    for dim in range(len(shape)):
        grid = zip(lookups, _grid(shape, dim, local.device), strict=True)
        where = torch.stack(torch.broadcast_tensors(*(lookup[index] for lookup, index in grid)))
        values = local[tuple(where)] if local.numel() else local.new_zeros(where.shape[1:])
        parts.append(values.masked_fill((where < 0).any(dim=0), 0))
    return Sample(shape, tuple(parts))


def _held_indices(tensor: DTensor, dim: int) -> Tensor:
    """The global indices along `dim` that this rank holds, found by sharding them alike."""
    placements: list[Any] = [
        placement if getattr(placement, "dim", None) in (dim, dim - tensor.ndim) else Replicate()
        for placement in tensor.placements
    ]
    shape = [-1 if each == dim else 1 for each in range(tensor.ndim)]
    indices = torch.arange(tensor.shape[dim], device=tensor.device).view(shape)
    sharded = distribute_tensor(indices, tensor.device_mesh, placements, src_data_rank=None)
    return sharded.to_local().flatten()
