"""Latent attention on Triton: see `LatentOps.attend_latents`. It also takes float32.

All its kernels are ordinary launches, which start only when the kernels before them have ended.
None fuses a multiply-add on its own, so that `--exact` runs the same code.
"""

import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.batch import Batch
from graphfence.inference.kernels.latent.attend import attend
from graphfence.inference.kernels.linear.linear import Linear


def attend_latents(
    queries: Tensor,
    compressed: Tensor,
    norm_weight: Tensor,
    up: Linear,
    rotation: Tensor,
    batch: Batch,
    cache: Tensor,
    *,
    eps: float,
    scale: float,
    interleaved: bool,
) -> Tensor:
    return latent_attention(
        queries,
        up.weight,
        rotation,
        compressed=compressed,
        norm=norm_weight,
        cache=cache,
        slots=batch.slots,
        positions=batch.positions,
        cache_rows=batch.rows,
        layout=batch.layout,
        page_table=batch.page_table,
        eps=eps,
        scale=scale,
        interleaved=interleaved,
        exact=up.exact,
    )


def _output(queries: Tensor, up: Tensor, rotation: Tensor, *_: object) -> Tensor:
    tokens, heads, width = queries.shape
    return up.new_empty((tokens, up.shape[0] - heads * (width - rotation.shape[1])))


@custom_op(_output, mutates=["cache"])
def latent_attention(
    queries: Tensor,
    up: Tensor,
    rotation: Tensor,
    compressed: Tensor,
    norm: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    cache_rows: Tensor,
    layout: Tensor,
    page_table: Tensor,
    eps: float,
    scale: float,
    interleaved: bool,
    exact: bool,
) -> Tensor:
    queries, out = queries.contiguous(), _output(queries, up, rotation)
    (tokens, heads, width), rank, rotated = queries.shape, up.shape[1], rotation.shape[1]
    plain, weights = width - rotated, up.unflatten(0, (heads, -1))
    # Laid out as a row of the cache is: the part for the latent, and then the rotated part.
    absorbed = cache.new_empty((tokens, heads, rank + rotated))
    _rotate_and_cache_latent[(tokens,)](
        queries,
        compressed.contiguous(),
        norm,
        rotation,
        positions,
        cache_rows,
        cache,
        absorbed,
        eps,
        HEADS=heads,
        PLAIN=plain,
        RANK=rank,
        HALF=rotated // 2,
        INTERLEAVED=interleaved,
        enable_fp_fusion=False,
    )
    _multiply_by_head(queries[..., :plain], weights[:, :plain].mT, absorbed[..., :rank])
    mixed = attend(
        absorbed,
        cache,
        slots=slots,
        positions=positions,
        layout=layout,
        page_table=page_table,
        rank=rank,
        scale=scale,
        exact=exact,
    )
    _multiply_by_head(mixed, weights[:, plain:], out.unflatten(1, (heads, -1)))
    return out


def _multiply_by_head(x: Tensor, weights: Tensor, out: Tensor) -> None:
    """`x` and `out` are [tokens, heads, features], and `weights` [heads, outputs, inputs]."""
    (heads, outputs, inputs), tokens = weights.shape, len(x)
    # Every batch has the same tile, and so the same order of addition. With 64 tokens, Hopper would
    # run an asynchronous product on the registers into which the next `x` is converted.
    block = 32
    _by_head[(triton.cdiv(tokens, block), heads, triton.cdiv(outputs, 64))](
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
        TOKENS=block,
        BLOCK=64,
        enable_fp_fusion=False,
    )


@triton.jit
def _rotate_and_cache_latent(
    queries: tl.tensor,
    compressed: tl.tensor,
    norm: tl.tensor,
    rotation: tl.tensor,
    positions: tl.tensor,
    cache_rows: tl.tensor,
    cache: tl.tensor,
    absorbed: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    RANK: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Writes a token's row of the cache, and the rotated part of each of its queries."""
    WIDTH: tl.constexpr = RANK + 2 * HALF
    token = tl.program_id(0).to(tl.int64)
    source, row = (
        compressed + token * WIDTH,
        cache + tl.load(cache_rows + token).to(tl.int64) * WIDTH,
    )
    columns = tl.arange(0, triton.next_power_of_2(RANK))
    latent = tl.load(source + columns, mask=columns < RANK, other=0.0)
    weights = tl.load(norm + columns, mask=columns < RANK, other=0.0).to(tl.float32)
    latent = latent * tl.rsqrt(tl.sum(latent * latent) / RANK + eps) * weights
    tl.store(row + columns, latent, mask=columns < RANK)

    pairs = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    angles = rotation + tl.load(positions + token).to(tl.int64) * (2 * HALF)
    _rotate(source + RANK, row + RANK, angles, pairs, pairs < HALF, HALF, INTERLEAVED)
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    query = queries + (token * HEADS + head) * (PLAIN + 2 * HALF) + PLAIN
    out = absorbed + (token * HEADS + head) * WIDTH + RANK
    _rotate(query, out, angles, pairs, (head < HEADS) & (pairs < HALF), HALF, INTERLEAVED)


@triton.jit
def _rotate(
    source: tl.tensor,
    out: tl.tensor,
    angles: tl.tensor,
    pairs: tl.tensor,
    inside: tl.tensor,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    cos = tl.load(angles + pairs, mask=pairs < HALF, other=0.0)
    sin = tl.load(angles + HALF + pairs, mask=pairs < HALF, other=0.0)
    if INTERLEAVED:
        first, second = 2 * pairs, 2 * pairs + 1
    else:
        first, second = pairs, pairs + HALF
    low = tl.load(source + first, mask=inside, other=0.0)
    high = tl.load(source + second, mask=inside, other=0.0)
    tl.store(out + pairs, low * cos - high * sin, mask=inside)
    tl.store(out + HALF + pairs, high * cos + low * sin, mask=inside)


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
) -> None:
    """`count` is the number of tokens. The first seven constants are strides."""
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    head, output = tl.program_id(1), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    x += token * X_TOKEN + head * X_HEAD
    weights += head * WEIGHT_HEAD + output * WEIGHT_OUTPUT
    total = tl.zeros([TOKENS, BLOCK], tl.float32)
    for start in range(0, INPUTS, BLOCK):
        across, down = start + tl.arange(0, BLOCK)[None, :], start + tl.arange(0, BLOCK)[:, None]
        left = tl.load(x + across, mask=(token < count) & (across < INPUTS), other=0.0)
        inside = (down < INPUTS) & (output < OUTPUTS)
        right = tl.load(weights + down * WEIGHT_INPUT, mask=inside, other=0.0)
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    out += token * OUT_TOKEN + head * OUT_HEAD + output
    tl.store(out, total, mask=(token < count) & (output < OUTPUTS))
