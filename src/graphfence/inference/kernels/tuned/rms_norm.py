"""RMS norm of the float32 residual stream into the weights' dtype."""

import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.tuned.dependent import await_inputs, launch_options, release_next


def _output(x: Tensor, gain: Tensor, *_: object) -> Tensor:
    return gain.new_empty(x.shape)


@custom_op(_output)
def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    out, width = _output(x, gain), x.shape[-1]
    _rms_norm[(x.numel() // width,)](
        x.contiguous(),
        gain,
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
    gain: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gains = tl.load(gain + columns, mask=inside).to(tl.float32)
    await_inputs(PDL)
    offsets = tl.program_id(0) * WIDTH + columns
    row = tl.load(x + offsets, mask=inside, other=0.0)
    tl.store(out + offsets, row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gains, mask=inside)
