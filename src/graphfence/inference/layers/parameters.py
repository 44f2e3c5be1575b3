"""How a layer declares a parameter: which blocks of which checkpoint tensors fill it on a rank.

The declaration is all there is. Allocation, loading, quantization, the check of a checkpoint's
shapes and the byte counts are derived from it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from graphfence.inference.kernels.linear.linear import Linear


class TensorSlice(NamedTuple):
    """A `block` of the checkpoint's tensor `name`, whose whole shape is `shape`."""

    name: str
    shape: tuple[int, ...]
    block: tuple[range, ...]


@dataclass(frozen=True, slots=True)
class ParameterSpec:
    """One parameter on one rank. Its `sources` fill its rows, in order."""

    sources: tuple[TensorSlice, ...]
    # The role of a matrix decides how `--weights` quantizes it. Vectors are never quantized.
    role: Literal["vector", "projection", "experts", "router", "absorbed", "vocabulary"] = "vector"
    # The sources repeat this many times, with `{expert}` in their names counting up from 0.
    experts: int = 1
    # The chance that one token reads a given row. It is below 1 for experts and an embedding.
    read_probability: float = 1.0
    # For a row-parallel matrix under `--exact`: see `Linear.chunk`.
    chunk: int = 0
    # A constant that is added to the stored values while they load.
    offset: float = 0.0
    # For a vector that needs more precision than the model's dtype may have.
    dtype: torch.dtype | None = None
    # The start of every source's name, such as `model.layers.3.`.
    prefix: str = ""

    @property
    def shape(self) -> tuple[int, ...]:
        rows = self.experts * sum(len(source.block[0]) for source in self.sources)
        return rows, *map(len, self.sources[0].block[1:])

    def slices(self) -> Iterator[TensorSlice]:
        """The sources under their full names, for one expert after another."""
        for expert in range(self.experts):
            for name, shape, block in self.sources:
                yield TensorSlice(self.prefix + name.format(expert=expert), shape, block)

    def share_read(self, batch: int) -> float:
        """The share of the rows that a decode step reads, if its tokens pick rows at random."""
        return 1 - (1 - self.read_probability) ** batch


# A module's parameters by name. None stands for an optional one that the layer does not have.
Parameters = dict[str, ParameterSpec | None]


class Features(NamedTuple):
    """A projection's outputs or inputs: their number, and the ranges that this rank holds."""

    total: int
    held: Sequence[range]


def replicated(size: int) -> Features:
    return Features(size, [range(size)])


def vector(name: str, features: Features, offset: float = 0.0) -> ParameterSpec:
    sources = (TensorSlice(name, (features.total,), (part,)) for part in features.held)
    return ParameterSpec(tuple(sources), offset=offset)


def linear(
    name: str,
    *,
    modules: Sequence[str],
    outputs: Sequence[Features],
    inputs: Features,
    bias: bool = False,
    **options: Any,
) -> Parameters:
    """Declares the `Linear` called `name`, which stacks one or more projections' `outputs`.

    Either each projection has its own entry in the checkpoint's `modules`, or a single module
    holds them all, one below the other. The `options` are fields of the weight's `ParameterSpec`.
    """
    sizes = [each.total for each in outputs]
    if len(modules) == len(outputs):
        places = [(module, size, 0) for module, size in zip(modules, sizes, strict=True)]
    else:
        places = [(modules[0], sum(sizes), first) for first in accumulate(sizes[:-1], initial=0)]
    [columns], weights, biases = inputs.held, [], []
    for (module, size, first), features in zip(places, outputs, strict=True):
        for part in features.held:
            rows = range(first + part.start, first + part.stop)
            weights.append(TensorSlice(f"{module}.weight", (size, inputs.total), (rows, columns)))
            biases.append(TensorSlice(f"{module}.bias", (size,), (rows,)))
    weight = replace(ParameterSpec(tuple(weights), role="projection"), **options)
    bias_spec = ParameterSpec(tuple(biases), experts=weight.experts) if bias else None
    return {f"{name}.weight": weight, f"{name}.bias": bias_spec}


def allocate(
    module: nn.Module,
    parameters: Mapping[str, ParameterSpec | None],
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """Gives `module` an uninitialized attribute for each declared vector and `Linear`."""
    for name, spec in parameters.items():
        attribute, _, part = name.partition(".")
        if part == "bias":
            continue
        if spec is None:
            setattr(module, attribute, None)
        elif part == "weight":
            rows, columns = spec.shape
            has_bias = parameters.get(f"{attribute}.bias") is not None
            matrix = Linear(rows, columns, has_bias, device=device, dtype=dtype)
            matrix.chunk = spec.chunk
            setattr(module, attribute, matrix)
        else:
            values = torch.empty(spec.shape, device=device, dtype=spec.dtype or dtype)
            setattr(module, attribute, nn.Parameter(values, requires_grad=False))
