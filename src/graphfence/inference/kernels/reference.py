"""The ops in plain PyTorch: their definition, and what runs on a CPU and in float32."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.inference.kernels import reference_attention, reference_matrix, reference_sampling
from graphfence.inference.kernels.matrix import Matrix
from graphfence.inference.kernels.ops import PAGE_TOKENS, Batch


class Reference:
    """Every sum and every transcendental function is in a small method of its own.

    A CUDA graph needs another `attend`, since ours reads the batch on the host.
    """

    embed = staticmethod(reference_matrix.embed)
    linear = staticmethod(reference_matrix.linear)
    adjust = staticmethod(reference_sampling.adjust)
    threshold = staticmethod(reference_sampling.threshold)
    best_token = staticmethod(reference_sampling.best_token)
    advance = staticmethod(reference_sampling.advance)

    def __init__(self, attend: Callable[..., Tensor] = reference_attention.attend) -> None:
        self.attend = attend

    def locate(
        self,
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
        columns = torch.arange(len(first_pages), device=slots.device).clamp(
            max=page_table.shape[1] - 1
        )
        first_pages.copy_(page_table[slots[:1], columns])
        pages = page_table[slots, positions // PAGE_TOKENS]
        return tokens, positions, pages * PAGE_TOKENS + positions % PAGE_TOKENS

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x = x.float()
        return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight).to(weight.dtype)

    def qkv(
        self,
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
        projected = self.linear(self.rms_norm(hidden, norm_weight, eps), matrix, matrix.bias)
        heads = projected.unflatten(-1, (-1, width))
        query, key, value = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if head_norms is not None:
            query, key = (
                self.rms_norm(query, head_norms[0], eps),
                self.rms_norm(key, head_norms[1], eps),
            )
        cos, sin = rotation[batch.positions][:, None].chunk(2, dim=-1)

        def rotate(x: Tensor) -> Tensor:
            low, high = x.chunk(2, dim=-1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)

        page, offset = batch.rows // PAGE_TOKENS, batch.rows % PAGE_TOKENS
        keys[page, :, offset] = rotate(key)
        values[page, :, offset] = value
        return rotate(query)

    def gate_up(self, hidden: Tensor, norm_weight: Tensor, matrix: Matrix, eps: float) -> Tensor:
        projected = self.linear(self.rms_norm(hidden, norm_weight, eps), matrix, matrix.bias)
        gate, up = projected.chunk(2, dim=-1)
        return self.activate(gate, up)

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    def project(self, x: Tensor, matrix: Matrix, residual: Tensor | None, scale: float) -> Tensor:
        if residual is None:
            return self.linear(x, matrix, None).float() * scale
        return torch.add(residual, self.linear(x, matrix, matrix.bias), alpha=scale)

    def project_into(
        self, x: Tensor, matrix: Matrix, residual: Tensor | None, scale: float, out: Tensor
    ) -> None:
        out[: len(x)] = self.project(x, matrix, residual, scale)

    def total(self, summed: Tensor) -> Tensor:
        return summed

    def head(
        self, hidden: Tensor, norm_weight: Tensor, matrix: Matrix, eps: float, scale: float
    ) -> Tensor:
        return self.project(self.rms_norm(hidden, norm_weight, eps), matrix, None, scale)


reference = Reference()
