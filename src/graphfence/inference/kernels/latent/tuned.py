"""Latent attention on Triton: see `LatentOps.attend_latents`. It also takes float32."""

import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.batch import PAGE_TOKENS, Batch
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.latent.attend import attend
from graphfence.inference.kernels.latent.by_head import (
    ByHead,
    multiply_by_head,
    multiply_tile,
    start_by_head,
)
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
        first_pages=batch.first_pages,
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
    first_pages: Tensor,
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
    product, programs, options = start_by_head(
        queries[..., :plain], weights[:, :plain].mT, absorbed[..., :rank], exact
    )
    _absorb_and_cache[(tokens + programs,)](
        product,
        tokens,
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
        **options,
        **launch_options(cache.device, fused=not exact),
    )
    mixed = attend(
        absorbed,
        cache,
        slots=slots,
        positions=positions,
        layout=layout,
        page_table=page_table,
        bucket=len(first_pages) * PAGE_TOKENS,
        rank=rank,
        scale=scale,
        exact=exact,
    )
    multiply_by_head(mixed, weights[:, plain:], out.unflatten(1, (heads, -1)), exact)
    return out


@triton.jit(do_not_specialize=["tokens"])
def _absorb_and_cache(
    product: ByHead,
    tokens: int,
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
    PDL: tl.constexpr,
) -> None:
    """A token's program writes its row of the cache, and the rotated part of each of its queries.

    Any further programs compute the `product` that gives the queries' other part.
    """
    release_next(PDL)
    if product is not None and tl.program_id(0) >= tokens:
        multiply_tile(product, tl.program_id(0) - tokens, tokens, PDL)
        return
    WIDTH: tl.constexpr = RANK + 2 * HALF
    token = tl.program_id(0).to(tl.int64)
    row = cache + tl.load(cache_rows + token).to(tl.int64) * WIDTH
    columns = tl.arange(0, triton.next_power_of_2(RANK))
    weights = tl.load(norm + columns, mask=columns < RANK, other=0.0).to(tl.float32)
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    pairs = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    has_key, has_query = pairs < HALF, (head < HEADS) & (pairs < HALF)
    angles = rotation + tl.load(positions + token).to(tl.int64) * (2 * HALF) + pairs
    cos = tl.load(angles, mask=has_key, other=0.0)
    sin = tl.load(angles + HALF, mask=has_key, other=0.0)
    await_inputs(PDL)

    latent = tl.load(compressed + token * WIDTH + columns, mask=columns < RANK, other=0.0)
    key = _load_pairs(compressed + token * WIDTH + RANK, pairs, has_key, HALF, INTERLEAVED)
    queries += (token * HEADS + head) * (PLAIN + 2 * HALF) + PLAIN
    query = _load_pairs(queries, pairs, has_query, HALF, INTERLEAVED)
    latent = latent * tl.rsqrt(tl.sum(latent * latent) / RANK + eps) * weights
    tl.store(row + columns, latent, mask=columns < RANK)
    _store_rotated(row + RANK + pairs, key, cos, sin, has_key, HALF)
    absorbed += (token * HEADS + head) * WIDTH + RANK
    _store_rotated(absorbed + pairs, query, cos, sin, has_query, HALF)


@triton.jit
def _load_pairs(
    source: tl.tensor,
    pairs: tl.tensor,
    inside: tl.tensor,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    if INTERLEAVED:
        first, second = 2 * pairs, 2 * pairs + 1
    else:
        first, second = pairs, pairs + HALF
    low = tl.load(source + first, mask=inside, other=0.0)
    return low, tl.load(source + second, mask=inside, other=0.0)


@triton.jit
def _store_rotated(
    out: tl.tensor,
    pair: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    inside: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    low, high = pair
    tl.store(out, low * cos - high * sin, mask=inside)
    tl.store(out + HALF, high * cos + low * sin, mask=inside)
