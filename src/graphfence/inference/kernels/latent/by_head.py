"""A product in which each head has its own matrix, as latent attention's up projection does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.inference.kernels.batch import SMALL_BATCH
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.latent import tiles


def multiply_by_head(x: Tensor, weights: Tensor, out: Tensor, exact: bool) -> None:
    """`x` and `out` are [tokens, heads, features], and `weights` [heads, outputs, inputs]."""
    (heads, outputs, inputs), tokens = weights.shape, len(x)
    if tokens > SMALL_BATCH and weights.itemsize == 2 and not exact:
        torch.bmm(x.to(weights.dtype).transpose(0, 1), weights.mT, out=out.transpose(0, 1))
        return
    tile = tiles.by_head(weights)
    _by_head[(triton.cdiv(tokens, tile["TOKENS"]), heads, triton.cdiv(outputs, tile["BLOCK"]))](
        x,
        weights,
        out,
        tokens,
        X_TOKEN=x.stride(0),
        X_HEAD=x.stride(1),
        OUT_TOKEN=out.stride(0),
        OUT_HEAD=out.stride(1),
        WEIGHT_HEAD=weights.stride(0),
        WEIGHT_OUTPUT=weights.stride(1),
        WEIGHT_INPUT=weights.stride(2),
        OUTPUTS=outputs,
        INPUTS=inputs,
        **tile,
        num_stages=1,
        **launch_options(x.device, fused=False),
    )


@triton.jit(do_not_specialize=["count"])
def _by_head(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    count: int,
    X_TOKEN: tl.constexpr,
    X_HEAD: tl.constexpr,
    OUT_TOKEN: tl.constexpr,
    OUT_HEAD: tl.constexpr,
    WEIGHT_HEAD: tl.constexpr,
    WEIGHT_OUTPUT: tl.constexpr,
    WEIGHT_INPUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`count` is the number of tokens. The first seven constants are strides."""
    release_next(PDL)
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    head, output = tl.program_id(1), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    x += token * X_TOKEN + head * X_HEAD
    weights += head * WEIGHT_HEAD + output * WEIGHT_OUTPUT
    total = tl.zeros([TOKENS, BLOCK], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        across, down = start + tl.arange(0, DEPTH)[None, :], start + tl.arange(0, DEPTH)[:, None]
        inside = (down < INPUTS) & (output < OUTPUTS)
        right = tl.load(weights + down * WEIGHT_INPUT, mask=inside, other=0.0)
        await_inputs(PDL)
        left = tl.load(x + across, mask=(token < count) & (across < INPUTS), other=0.0)
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    out += token * OUT_TOKEN + head * OUT_HEAD + output
    tl.store(out, total, mask=(token < count) & (output < OUTPUTS))
