"""The ops in plain PyTorch: their definition, and what runs on a CPU and in float32."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.inference.kernels.attention import reference as reference_attention
from graphfence.inference.kernels.experts import reference as reference_experts
from graphfence.inference.kernels.linear import reference as reference_linear
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.ops import (
    PAGE_TOKENS,
    SILU,
    Activation,
    Batch,
    HeadTable,
    Routing,
)
from graphfence.inference.kernels.sampling import reference as reference_sampling


class Reference:
    """Every sum and every transcendental function is in a small method of its own.

    A CUDA graph needs another `attend` and `expert_linear`, since ours read on the host.
    """

    embed = staticmethod(reference_linear.embed)
    linear = staticmethod(reference_linear.linear)
    adjust = staticmethod(reference_sampling.adjust)
    threshold = staticmethod(reference_sampling.threshold)
    best_token = staticmethod(reference_sampling.best_token)
    advance = staticmethod(reference_sampling.advance)

    def __init__(
        self,
        attend: Callable[..., Tensor] = reference_attention.attend,
        expert_linear: Callable[..., Tensor] = reference_experts.expert_linear,
    ) -> None:
        self.attend, self.expert_linear = attend, expert_linear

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

    def row_sums(self, x: Tensor) -> Tensor:
        return x.sum(-1, keepdim=True)

    def inverse_root(self, x: Tensor) -> Tensor:
        return torch.rsqrt(x)

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def activate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        if activation.kind == "silu":
            return F.silu(gate) * up
        if activation.kind == "gelu":
            return F.gelu(gate, approximate="tanh") * up
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.normed(x.float(), weight, eps).to(weight.dtype)

    def add_norm(self, hidden: Tensor, x: Tensor, norm_weight: Tensor, eps: float) -> Tensor:
        return hidden + self.normed(x, norm_weight, eps)

    def normed(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """`rms_norm` from float32 to float32."""
        return x * self.inverse_root(x.square().mean(-1, keepdim=True) + eps) * weight

    def _projected(
        self, hidden: Tensor, norm_weight: Tensor | None, matrix: Linear, eps: float
    ) -> Tensor:
        if norm_weight is None:
            return self.linear(hidden.to(matrix.packed.dtype), matrix, matrix.bias)
        return self.linear(self.rms_norm(hidden, norm_weight, eps), matrix, matrix.bias)

    def qkv(
        self,
        hidden: Tensor,
        norm_weight: Tensor | None,
        matrix: Linear,
        head_norms: tuple[Tensor, Tensor] | None,
        eps: float,
        rotation: Tensor,
        batch: Batch,
        keys: Tensor,
        values: Tensor,
    ) -> Tensor:
        projected = self._projected(hidden, norm_weight, matrix, eps)
        query, key, value = _heads(projected, keys.shape[1], keys.shape[3])
        if head_norms is not None:
            query, key = (
                self.rms_norm(query, head_norms[0], eps),
                self.rms_norm(key, head_norms[1], eps),
            )
        return _rotate_and_cache(query, key, value, rotation, batch, keys, values)

    def qkv_squares(
        self,
        hidden: Tensor,
        norm_weight: Tensor | None,
        matrix: Linear,
        eps: float,
        table: HeadTable,
    ) -> tuple[Tensor, Tensor]:
        projected = self._projected(hidden, norm_weight, matrix, eps)
        query, key, _ = _heads(projected.float(), table.keys, table.width)

        def placed(heads: Tensor, first: int, count: int) -> Tensor:
            sums = self.row_sums(heads * heads)[..., 0]
            return F.pad(sums, (first, count - first - heads.shape[1]))

        squares = (
            placed(query, table.first_query, table.all_queries),
            placed(key[:, table.shared :], table.first_key + table.shared, table.all_keys),
        )
        return projected, torch.cat(squares, dim=1)

    def qkv_normed(
        self,
        projected: Tensor,
        squares: Tensor,
        table: HeadTable,
        norms: tuple[Tensor, Tensor],
        eps: float,
        rotation: Tensor,
        batch: Batch,
        keys: Tensor,
        values: Tensor,
    ) -> Tensor:
        def normed(heads: Tensor, sums: Tensor, weight: Tensor) -> Tensor:
            factor = self.inverse_root(self.row_sums(sums) / (sums.shape[1] * table.width) + eps)
            return (heads * factor[..., None] * weight.view(-1, table.width)).to(heads.dtype)

        query, key, value = _heads(projected, table.keys, table.width)
        query = normed(query, squares[:, : table.all_queries], norms[0])
        key = normed(key, squares[:, table.all_queries :], norms[1])
        return _rotate_and_cache(query, key, value, rotation, batch, keys, values)

    def gate_up(
        self,
        hidden: Tensor,
        norm_weight: Tensor | None,
        matrix: Linear,
        eps: float,
        activation: Activation = SILU,
    ) -> Tensor:
        gate, up = self._projected(hidden, norm_weight, matrix, eps).chunk(2, dim=-1)
        return self.activate(gate, up, activation)

    def project(self, x: Tensor, matrix: Linear, residual: Tensor | None, scale: float) -> Tensor:
        if residual is None:
            return self.linear(x, matrix, None).float() * scale
        return _add_scaled(residual, self.linear(x, matrix, matrix.bias), scale)

    def project_into(
        self, x: Tensor, matrix: Linear, residual: Tensor | None, scale: float, out: Tensor
    ) -> None:
        out[: len(x)] = self.project(x, matrix, residual, scale)

    def route(
        self,
        hidden: Tensor,
        norm_weight: Tensor,
        router: Linear,
        eps: float,
        chosen: int,
        renormalizes: bool,
    ) -> Routing:
        logits = self._projected(hidden, norm_weight, router, eps).float()
        # `topk` does not say who wins a tie.
        ranked, experts = logits.sort(dim=-1, descending=True, stable=True)
        weights = self.softmax(ranked[:, :chosen] if renormalizes else ranked)[:, :chosen]
        return Routing(router.shape[0], experts[:, :chosen].int(), weights)

    def experts_gate_up(
        self,
        hidden: Tensor,
        norm_weight: Tensor,
        matrix: Linear,
        eps: float,
        activation: Activation,
        routing: Routing,
    ) -> Tensor:
        x = self.rms_norm(hidden, norm_weight, eps)
        projected = self.expert_linear(x[:, None], matrix, routing)
        if matrix.bias is not None:
            projected = projected + matrix.bias.view(routing.count, -1)[routing.experts]
        gate, up = projected.chunk(2, dim=-1)
        return (self.activate(gate, up, activation) * routing.weights[..., None]).to(x.dtype)

    def experts_project(
        self, x: Tensor, matrix: Linear, residual: Tensor | None, scale: float, routing: Routing
    ) -> Tensor:
        terms = self.expert_linear(x, matrix, routing)
        if residual is None:
            return terms.sum(1) * scale
        if matrix.bias is not None:
            biases = matrix.bias.view(routing.count, -1)[routing.experts]
            terms = terms + biases * routing.weights[..., None]
        return _add_scaled(residual, terms.sum(1), scale)

    def experts_project_into(
        self,
        x: Tensor,
        matrix: Linear,
        residual: Tensor | None,
        scale: float,
        routing: Routing,
        out: Tensor,
    ) -> None:
        out[: len(x)] = self.experts_project(x, matrix, residual, scale, routing)

    def total(self, summed: Tensor) -> Tensor:
        return summed

    def head(
        self, hidden: Tensor, norm_weight: Tensor, matrix: Linear, eps: float, scale: float
    ) -> Tensor:
        return self.project(self.rms_norm(hidden, norm_weight, eps), matrix, None, scale)


def _add_scaled(residual: Tensor, x: Tensor, scale: float) -> Tensor:
    # Not `add(..., alpha=scale)`: Inductor folds that and a product into `addmm`, and loses alpha.
    return residual + (x if scale == 1 else x.float() * scale)


def _heads(projected: Tensor, kv_heads: int, width: int) -> list[Tensor]:
    heads = projected.unflatten(-1, (-1, width))
    return list(heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1))


def _rotate_and_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rotation: Tensor,
    batch: Batch,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    cos, sin = rotation[batch.positions][:, None].chunk(2, dim=-1)

    def rotate(x: Tensor) -> Tensor:
        low, high = x.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(keys.dtype)

    page, offset = batch.rows // PAGE_TOKENS, batch.rows % PAGE_TOKENS
    keys[page, :, offset] = rotate(key)
    values[page, :, offset] = value.to(values.dtype)
    return rotate(query)


reference = Reference()
