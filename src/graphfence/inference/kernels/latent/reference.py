"""Latent attention in plain PyTorch: see `LatentOps.attend_latents`."""

import torch
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.attention.reference import attend
from graphfence.inference.kernels.batch import PAGE_TOKENS, Batch
from graphfence.inference.kernels.linear import exact_sums
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.norm.exact import normed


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
    (_, heads, width), rank, rotated = queries.shape, up.shape[1], rotation.shape[1]
    plain, dtype = width - rotated, cache.dtype
    by_head = exact_by_head if up.exact else _by_head
    weights = up.weight.unflatten(0, (heads, -1))
    cos, sin = rotation[batch.positions][:, None].chunk(2, dim=-1)

    def rotate(x: Tensor) -> Tensor:
        low, high = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    latent = normed(compressed[:, None, :rank], norm_weight, eps)
    row = torch.cat([latent, rotate(compressed[:, None, rank:])], dim=-1)
    cache[batch.rows // PAGE_TOKENS, :, batch.rows % PAGE_TOKENS] = row.to(dtype)
    absorbed = by_head(queries[..., :plain], weights[:, :plain].mT)
    absorbed = torch.cat([absorbed, rotate(queries[..., plain:])], dim=-1).to(dtype)
    # The cache serves as one head of keys and of values, of which only the latents are kept.
    mixed = attend(absorbed, cache, cache, batch, scale, 0, group=heads, skipped=0, exact=up.exact)
    mixed = mixed.unflatten(1, (heads, -1))[..., :rank]
    return by_head(mixed, weights[:, plain:]).flatten(1).to(dtype)


def _by_head(x: Tensor, weights: Tensor) -> Tensor:
    """float32 [tokens, heads, outputs], from `weights` of [heads, outputs, inputs]."""
    return torch.einsum("thi,hoi->tho", x.to(weights.dtype), weights).float()


def _products_like(x: Tensor, weights: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:2], weights.shape[1]), dtype=torch.float32)


@custom_op(_products_like)
def exact_by_head(x: Tensor, weights: Tensor) -> Tensor:
    products = exact_sums.product(exact_sums.halves(x.transpose(0, 1)), weights)
    return _products_like(x, weights).copy_(products.transpose(0, 1))
