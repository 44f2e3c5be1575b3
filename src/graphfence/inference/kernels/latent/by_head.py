"""A product in which each head has its own matrix, as latent attention's up projection does."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.inference.kernels.batch import SMALL_BATCH
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.latent import tiles


class ByHead(NamedTuple):
    """A product as a kernel takes it. Its `x` and `out` are [tokens, heads, features].

    The `weights` are [heads, outputs, inputs]. The first seven constants are strides.
    """

    x: tl.tensor
    weights: tl.tensor
    out: tl.tensor
    X_TOKEN: tl.constexpr
    X_HEAD: tl.constexpr
    OUT_TOKEN: tl.constexpr
    OUT_HEAD: tl.constexpr
    WEIGHT_HEAD: tl.constexpr
    WEIGHT_OUTPUT: tl.constexpr
    WEIGHT_INPUT: tl.constexpr
    HEADS: tl.constexpr
    OUTPUTS: tl.constexpr
    INPUTS: tl.constexpr
    TOKENS: tl.constexpr
    BLOCK: tl.constexpr
    DEPTH: tl.constexpr


class Launch(NamedTuple):
    """What a kernel needs in order to compute a product with `multiply_tile`."""

    product: ByHead | None
    programs: int
    options: dict[str, int]


def start_by_head(x: Tensor, weights: Tensor, out: Tensor, exact: bool) -> Launch:
    """cuBLAS multiplies a large batch right away, and then nothing is left to launch."""
    (heads, outputs, _), tokens = weights.shape, len(x)
    if tokens > SMALL_BATCH and weights.itemsize == 2 and not exact:
        torch.bmm(x.to(weights.dtype).transpose(0, 1), weights.mT, out=out.transpose(0, 1))
        return Launch(product=None, programs=0, options={})
    tile = tiles.by_head(tokens, weights, exact)
    sizes = [tile.pop(name) for name in tiles.BY_HEAD_NAMES[:3]]
    constants = *x.stride()[:2], *out.stride()[:2], *weights.stride(), *weights.shape, *sizes
    return Launch(
        product=ByHead(x, weights, out, *map(tl.constexpr, constants)),
        programs=triton.cdiv(tokens, sizes[0]) * heads * triton.cdiv(outputs, sizes[1]),
        options=tile,
    )


def multiply_by_head(x: Tensor, weights: Tensor, out: Tensor, exact: bool) -> None:
    product, programs, options = start_by_head(x, weights, out, exact)
    if programs:
        options |= launch_options(x.device, fused=not exact)
        _by_head[(programs,)](product, len(x), **options)


@triton.jit(do_not_specialize=["tokens"])
def _by_head(product: ByHead, tokens: int, PDL: tl.constexpr) -> None:
    release_next(PDL)
    multiply_tile(product, tl.program_id(0), tokens, PDL)


@triton.jit
def multiply_tile(product: ByHead, index: tl.tensor, tokens: int, PDL: tl.constexpr) -> None:
    """Computes `BLOCK` outputs of one head for `TOKENS` tokens. It includes the kernel's wait."""
    BLOCKS: tl.constexpr = (product.OUTPUTS + product.BLOCK - 1) // product.BLOCK
    first = index // (BLOCKS * product.HEADS) * product.TOKENS
    head = index // BLOCKS % product.HEADS
    token = (first + tl.arange(0, product.TOKENS)).to(tl.int64)[:, None]
    output = index % BLOCKS * product.BLOCK + tl.arange(0, product.BLOCK)[None, :]
    x = product.x + token * product.X_TOKEN + head * product.X_HEAD
    weights = product.weights + head * product.WEIGHT_HEAD + output * product.WEIGHT_OUTPUT
    if product.TOKENS == 1:
        total = _times_vector(product, x, weights, output < product.OUTPUTS, PDL)
    else:
        total = tl.zeros([product.TOKENS, product.BLOCK], tl.float32)
        for start in range(0, product.INPUTS, product.DEPTH):
            right = _weights(product, weights, start, output < product.OUTPUTS)
            await_inputs(PDL)
            inputs = start + tl.arange(0, product.DEPTH)[None, :]
            left = tl.load(x + inputs, mask=(token < tokens) & (inputs < product.INPUTS), other=0.0)
            total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    out = product.out + token * product.OUT_TOKEN + head * product.OUT_HEAD + output
    tl.store(out, total, mask=(token < tokens) & (output < product.OUTPUTS))


@triton.jit
def _weights(product: ByHead, starts: tl.tensor, first: int, wanted: tl.tensor) -> tl.tensor:
    """[`DEPTH`, `BLOCK`]: the weights of the `wanted` outputs, from the input `first`."""
    inputs = first + tl.arange(0, product.DEPTH)[:, None]
    inside = (inputs < product.INPUTS) & wanted
    return tl.load(starts + inputs * product.WEIGHT_INPUT, mask=inside, other=0.0)


@triton.jit
def _times_vector(
    product: ByHead, x: tl.tensor, weights: tl.tensor, wanted: tl.tensor, PDL: tl.constexpr
) -> tl.tensor:
    """One token needs no tensor cores, so all its weights can wait in registers."""
    STEPS: tl.constexpr = (product.INPUTS + product.DEPTH - 1) // product.DEPTH
    held = ()
    for step in tl.static_range(STEPS):
        held += (_weights(product, weights, step * product.DEPTH, wanted),)  # type: ignore[assignment]
    await_inputs(PDL)
    sums = tl.zeros([product.DEPTH, product.BLOCK], tl.float32)
    for step in tl.static_range(STEPS):
        inputs = step * product.DEPTH + tl.arange(0, product.DEPTH)[:, None]
        vector = tl.load(x + inputs, mask=inputs < product.INPUTS, other=0.0)
        sums += held[step].to(tl.float32) * vector.to(tl.float32)
    return tl.sum(sums, 0)[None, :]
