"""Measures the error between two tensors, and derives the tolerance for it."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Observation = Mapping[str, Tensor]

_FULL_PRECISION = {torch.float64: 1e-9, torch.float32: 1e-4}
# Two runs that each round as much as the reference does can differ by twice that much.
_MARGIN = 3
# The cap on a tolerance. With a wider one, a comparison could hardly fail.
_LOOSEST = 0.2
# Rounding is uneven: an attention sink's row is about four times as far off as the other rows.
_ROW_WEIGHT = 0.25


@dataclass(frozen=True, slots=True)
class Reference:
    """The expected tensors of each call, and the tolerance for each tensor's name."""

    values: Sequence[Observation]
    tolerances: Mapping[str, float]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The relative L2 error, or a quarter of the worst row's where that is more.

    Looking at rows keeps one wrong token among many from being averaged away. A row whose norm is
    below the root mean square of all rows' norms is measured against that mean.
    """
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = _rows(actual.to(expected.device)), _rows(expected)
    if expected.numel() == 0:
        return 0.0
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    errors = torch.where(same, 0, actual - expected).norm(dim=-1)
    if expected.isnan().all() or not errors.isfinite().all():
        return math.inf
    norms = torch.where(expected.isfinite(), expected, 0).norm(dim=-1)
    if not errors.any():
        return 0.0
    rows = torch.where(errors == 0, 0, errors / norms.clamp(min=norms.square().mean().sqrt()))
    return max((errors.norm() / norms.norm()).item(), rows.max().item() * _ROW_WEIGHT)


def _rows(tensor: Tensor) -> Tensor:
    real = torch.view_as_real(tensor).flatten(-2) if tensor.is_complex() else tensor
    # A mask of the dtype's lowest value stands for minus infinity, and would dwarf its row. In fp8
    # that value is an ordinary number.
    if real.is_floating_point() and real.itemsize > 1:
        real = real.double().masked_fill(real.double() == torch.finfo(real.dtype).min, -math.inf)
    return torch.atleast_2d(real.double()).flatten(0, -2)


def is_half(dtype: torch.dtype) -> bool:
    return dtype not in _FULL_PRECISION


def coarsest_dtype(made: Collection[torch.dtype], device: torch.device) -> torch.dtype:
    """The least precise floating-point dtype among those that a run's ops have `made`."""
    dtypes = {dtype.to_real() for dtype in made}
    # TF32 has the mantissa of float16.
    if device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.add(torch.float16)
    usual = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
    return next((dtype for dtype in usual if dtype in dtypes), torch.float32)


def reference_for(
    values: Sequence[Observation], dtype: torch.dtype, in_float32: Sequence[Observation] | None
) -> Reference:
    """Makes eager's `values`, computed in `dtype`, the reference. Integers get no tolerance."""
    tolerance = _tolerance(values, dtype, in_float32)
    tolerances = {
        name: tolerance * is_inexact(value) for each in values for name, value in each.items()
    }
    return Reference(values, tolerances)


def rounded_reference(
    values: Sequence[Observation], dtype: torch.dtype, unrounded: Reference
) -> Reference:
    """Makes `values` the reference, where they differ from `unrounded` by roundings to fp8."""
    pairs = zip(values, unrounded.values, strict=True)
    noise = max(
        relative_error(value, plain[name])
        for rounded, plain in pairs
        for name, value in rounded.items()
        # A tensor that is stored in fp8 may be scaled, so it is not comparable.
        if is_inexact(value) and value.dtype == plain[name].dtype
    )
    tolerances = dict(unrounded.tolerances)
    for name, value in (item for each in values for item in each.items()):
        if is_inexact(value):
            rounding = torch.finfo(value.dtype).eps / 2
            tolerances[name] = max(tolerances[name], tolerance_for(dtype, noise), rounding)
    return Reference(values, tolerances)


def _tolerance(
    values: Sequence[Observation], dtype: torch.dtype, in_float32: Sequence[Observation] | None
) -> float:
    if not is_half(dtype) or in_float32 is None:
        return tolerance_for(dtype, noise=None)
    # Take the worst error of all tensors, because a single one may have rounded luckily.
    own = [
        relative_error(value, exact[name])
        for rounded, exact in zip(values, in_float32, strict=True)
        for name, value in rounded.items()
        if name in exact and is_inexact(value)
    ]
    return tolerance_for(dtype, noise=max(own, default=0.0))


def tolerance_for(dtype: torch.dtype, noise: float | None, loosest: float = _LOOSEST) -> float:
    """The allowed error, given the reference's own rounding `noise` if that was measured."""
    if noise is None:
        return 8 * torch.finfo(dtype).eps if is_half(dtype) else _FULL_PRECISION[dtype]
    least = 2 * torch.finfo(dtype).eps if is_half(dtype) else _FULL_PRECISION[dtype]
    return min(loosest, max(least, _MARGIN * noise))


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def errors(actual: Observation, expected: Observation) -> dict[str, float]:
    return {
        name: relative_error(actual[name], value) if name in actual else math.inf
        for name, value in expected.items()
    }
