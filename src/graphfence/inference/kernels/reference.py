"""The ops in plain PyTorch: their definition, and what runs on a CPU and in float32."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.inference.kernels.ops import PAGE_TOKENS, Batch, Matrix, Ops
from graphfence.inference.kernels.reference_attention import attend
from graphfence.inference.kernels.reference_sampling import adjust, advance, best_token, threshold
from graphfence.parallel.lookup import lookup

__all__ = [
    "adjust",
    "advance",
    "attend",
    "best_token",
    "embed",
    "gate_up",
    "head",
    "locate",
    "project",
    "project_into",
    "qkv",
    "threshold",
]


def with_attention(other: Callable[..., Tensor]) -> Ops:
    """These ops for a CUDA graph: our attention reads the batch on the host, so `other` does it."""
    ops = {name: globals()[name] for name in __all__}
    return cast(Ops, SimpleNamespace(**{**ops, "attend": other}))


def locate(
    tokens: Tensor,
    positions: Tensor,
    slots: Tensor,
    last_tokens: Tensor,
    last_positions: Tensor,
    page_table: Tensor,
    first_pages: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    tokens = torch.where(positions < 0, last_tokens[slots], tokens)
    positions = torch.where(positions < 0, last_positions[slots], positions)
    columns = torch.arange(len(first_pages), device=slots.device).clamp(max=page_table.shape[1] - 1)
    first_pages.copy_(page_table[slots[:1], columns])
    pages = page_table[slots, positions // PAGE_TOKENS]
    return tokens, positions, pages * PAGE_TOKENS + positions % PAGE_TOKENS


def embed(tokens: Tensor, table: Matrix, first: int, scale: float) -> Tensor:
    return lookup(tokens, table.weight, first).float() * scale


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.float()
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight).to(weight.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, columns = weight.shape
    if not x.is_cpu or x.dtype != torch.float32 or x.numel() != columns:
        return F.linear(x, weight, bias)
    # On some CPUs MKL gives a matrix-vector product one thread, and a batch of them all.
    # Its fast path needs the strides that transposing gives the vector.
    blocks = weight.view(math.gcd(rows, 16), -1, columns)
    out = torch.bmm(blocks, x.view(1, columns).T.expand(len(blocks), -1, -1)).view(1, rows)
    return out if bias is None else out + bias


def qkv(
    hidden: Tensor,
    norm_weight: Tensor,
    matrix: Matrix,
    head_norms: tuple[Tensor, Tensor] | None,
    eps: float,
    rotation: Tensor,
    batch: Batch,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    _, kv_heads, _, width = keys.shape
    projected = linear(rms_norm(hidden, norm_weight, eps), matrix.weight, matrix.bias)
    heads = projected.unflatten(-1, (-1, width))
    query, key, value = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if head_norms is not None:
        query, key = rms_norm(query, head_norms[0], eps), rms_norm(key, head_norms[1], eps)
    cos, sin = rotation[batch.positions][:, None].chunk(2, dim=-1)

    def rotate(x: Tensor) -> Tensor:
        low, high = x.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)

    page, offset = batch.rows // PAGE_TOKENS, batch.rows % PAGE_TOKENS
    keys[page, :, offset] = rotate(key)
    values[page, :, offset] = value
    return rotate(query)


def gate_up(hidden: Tensor, norm_weight: Tensor, matrix: Matrix, eps: float) -> Tensor:
    projected = linear(rms_norm(hidden, norm_weight, eps), matrix.weight, matrix.bias)
    gate, up = projected.chunk(2, dim=-1)
    return F.silu(gate) * up


def project(x: Tensor, matrix: Matrix, residual: Tensor | None, scale: float) -> Tensor:
    if residual is None:
        return linear(x, matrix.weight, None).float() * scale
    return torch.add(residual, linear(x, matrix.weight, matrix.bias), alpha=scale)


def project_into(
    x: Tensor, matrix: Matrix, residual: Tensor | None, scale: float, out: Tensor
) -> None:
    out[: len(x)] = project(x, matrix, residual, scale)


def head(hidden: Tensor, norm_weight: Tensor, matrix: Matrix, eps: float, scale: float) -> Tensor:
    return project(rms_norm(hidden, norm_weight, eps), matrix, None, scale)
