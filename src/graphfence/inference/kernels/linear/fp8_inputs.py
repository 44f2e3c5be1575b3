"""`--activations fp8` in plain PyTorch: the definition of how a matrix's inputs are rounded.

Each token's inputs are cut into groups of `Format.input_group` columns, counted from the start of
the whole matrix. A group is scaled so that its largest magnitude is e4m3's, and then rounded.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.linear.formats import FP8_MAX, MIN_INPUT_SCALE, Format


def _grouped(x: Tensor, group: int, skew: int) -> Tensor:
    if not group:
        return x[..., None, :]
    return F.pad(x, (skew, -(skew + x.shape[-1]) % group)).unflatten(-1, (-1, group))


def input_peaks(x: Tensor, format: Format) -> Tensor:
    """float32 [..., groups]: the largest magnitude among this rank's columns of each group."""
    return _grouped(x, format.input_group or 0, format.input_skew).abs().amax(-1).float()


def round_inputs(x: Tensor, format: Format | None, peaks: Tensor | None = None) -> Tensor:
    """The values that a matrix of this format multiplies. `peaks` replace this rank's own."""
    if format is None or format.input_group is None:
        return x
    return rounded_to_fp8(x, peaks, format.input_group, format.input_skew)


# Opaque to the compiler, which may skip a rounding or reorder the arithmetic.
@custom_op(lambda x, *_: x.new_empty(x.shape))
def rounded_to_fp8(x: Tensor, peaks: Tensor | None, group: int, skew: int) -> Tensor:
    groups = _grouped(x.float(), group, skew)
    peaks = groups.abs().amax(-1) if peaks is None else peaks
    scales = (peaks[..., None] / FP8_MAX).clamp(min=MIN_INPUT_SCALE)
    rounded = (groups / scales).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float() * scales
    return rounded.flatten(-2)[..., skew : skew + x.shape[-1]].to(x.dtype).contiguous()
