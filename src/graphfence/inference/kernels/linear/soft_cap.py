"""The soft cap on logits: `cap * tanh(logit / cap)`."""

import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next

_BLOCK = 2048


@custom_op(lambda logits, _: logits.new_empty(logits.shape))
def soft_cap(logits: Tensor, cap: float) -> Tensor:
    out, (rows, width) = logits.new_empty(logits.shape), logits.shape
    _soft_cap[(rows, triton.cdiv(width, _BLOCK))](
        logits.contiguous(), out, cap, width, _BLOCK, **launch_options(out.device, fused=False)
    )
    return out


@triton.jit
def _soft_cap(
    logits: tl.tensor,
    out: tl.tensor,
    cap: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    await_inputs(PDL)
    x = tl.load(logits + offsets, mask=inside, other=0.0)
    # tanh is odd, and in this form its exponential cannot overflow.
    decay = tl.exp(-2 * tl.abs(x) / cap)
    size = cap * (1 - decay) / (1 + decay)
    tl.store(out + offsets, tl.where(x < 0, -size, size), mask=inside)
