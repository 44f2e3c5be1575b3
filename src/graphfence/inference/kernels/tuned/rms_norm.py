"""RMS norm of the float32 residual stream into the weights' dtype."""

import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.tuned.dependent import await_inputs, launch_options, release_next


def _output(x: Tensor, norm: Tensor, *_: object) -> Tensor:
    return norm.new_empty(x.shape)


@custom_op(_output)
def rms_norm(x: Tensor, norm: Tensor, eps: float) -> Tensor:
    out, width = _output(x, norm), x.shape[-1]
    _rms_norm[(x.numel() // width,)](
        x.contiguous(),
        norm,
        out,
        eps,
        width,
        triton.next_power_of_2(width),
        num_warps=8,
        **launch_options(x.device),
    )
    return out


@triton.jit
def _rms_norm(
    x: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    weights = tl.load(norm + columns, mask=inside).to(tl.float32)
    await_inputs(PDL)
    offsets = tl.program_id(0) * WIDTH + columns
    row = tl.load(x + offsets, mask=inside, other=0.0)
    tl.store(out + offsets, row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * weights, mask=inside)
