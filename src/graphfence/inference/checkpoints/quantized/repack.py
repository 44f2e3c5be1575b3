"""Quantizes weights while they load, for `--weights`, by rounding to the nearest value.

Scales come from the whole matrix, so every rank count gives the same quantized model.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.inference.checkpoints.quantized.entry import Codes, Scheme
from graphfence.inference.kernels.linear.formats import Format

_SCHEMES = {
    "fp8": Scheme("fp8"),
    "int8": Scheme("int8"),
    "int4": Scheme("int4", 128, "bfloat16", zeros=True),
    "lossless": Scheme("lossless"),
}
# The smallest scale. It keeps a row of zeros from being divided by 0.
_TINY = 2.0**-100


def repack_scheme(weights: str, role: str) -> Scheme | None:
    """The scheme for a matrix with this `ParameterSpec.role`, or None if it stays as it is."""
    if weights == "mxfp4":
        # Only a seeded model asks for this, to stand in for a checkpoint with MXFP4 experts.
        return Scheme("fp4", 32, "uint8") if role == "experts" else None
    # An error in the embedding or the head goes straight to the logits.
    return _SCHEMES["int8" if role == "vocabulary" and weights != "lossless" else weights]


def columns_to_read(columns: range, width: int, format: Format) -> range:
    """Every column that shares a scale with one of `columns`."""
    if not format.group:
        return range(width)
    first = columns.start - format.skew
    return range(first, min(width, first + format.groups * format.group))


def quantize(weights: Tensor, kept: slice, format: Format) -> Codes:
    """Quantizes the `kept` columns. `weights` is float32, has `columns_to_read`, and is destroyed.

    Only maxima and elementwise steps are used, so neither a block's shape nor the device matters.
    """
    if format.code in ("int4", "fp4"):
        if format.group and (missing := -weights.shape[1] % format.group):
            weights = F.pad(weights, (0, missing))
        groups = weights.view(len(weights), format.groups, -1)
        found = _int4(groups) if format.code == "int4" else _fp4(groups)
        return found._replace(codes=found.codes.to(torch.uint8).flatten(1)[:, kept])
    most = 448 if format.code == "fp8" else 127
    scales = (weights.abs().amax(1, keepdim=True) * (1 / most)).clamp_(min=_TINY)
    numbers = (weights[:, kept] / scales).clamp_(-most, most)
    if format.code == "fp8":
        return Codes(numbers.to(torch.float8_e4m3fn).view(torch.uint8), scales)
    return Codes(numbers.round_().add_(128).to(torch.uint8), scales)


def _int4(weights: Tensor) -> Codes:
    low, high = weights.amin(2).clamp_(max=0), weights.amax(2).clamp_(min=0)
    scales = ((high - low) * (1 / 15)).clamp_(min=_TINY).bfloat16()
    zeros = (-low / scales).round_().clamp_(0, 15)
    codes = weights.div_(scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, 15)
    return Codes(codes, scales, zeros.to(torch.uint8))


def _fp4(weights: Tensor) -> Codes:
    # A group's largest value is scaled to between 4 and 8.
    exponents = (weights.abs().amax(2).clamp_(min=_TINY).view(torch.int32) >> 23) - 2
    sizes = weights.abs() / (exponents << 23).view(torch.float32)[..., None]
    midpoints = weights.new_tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    codes = torch.bucketize(sizes, midpoints, out_int32=True) + 8 * (weights < 0)
    return Codes(codes, exponents.to(torch.uint8))
