"""The ops in plain PyTorch: their definition, and what runs on a CPU and in float32."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.inference.kernels.attention import reference as reference_attention
from graphfence.inference.kernels.attention.ops import UNSCALED, CacheScales, HeadTable
from graphfence.inference.kernels.batch import PAGE_TOKENS, Batch
from graphfence.inference.kernels.experts import reference as reference_experts
from graphfence.inference.kernels.experts.routing import Routing, SigmoidRouting
from graphfence.inference.kernels.latent import reference as reference_latent
from graphfence.inference.kernels.linear import reference as reference_linear
from graphfence.inference.kernels.linear.fp8_inputs import round_inputs
from graphfence.inference.kernels.linear.linear import Linear, add_limbs
from graphfence.inference.kernels.linear.ops import SILU, Activation
from graphfence.inference.kernels.recurrent import reference as reference_recurrent
from graphfence.inference.kernels.recurrent.arguments import (
    DeltaNetHeads,
    DeltaNetState,
    DeltaNetWeights,
)
from graphfence.inference.kernels.sampling import reference as reference_sampling


class Reference:
    """Every sum and every transcendental function is in a small method of its own.

    A CUDA graph needs other ops for the arguments of `__init__`, since ours read on the host.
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
        delta_rule: Callable[..., Tensor] = reference_recurrent.delta_rule_in_turn,
        attend_latents: Callable[..., Tensor] = reference_latent.attend_latents,
    ) -> None:
        self.attend_latents = attend_latents
        self.attend, self.expert_linear, self.delta_rule = attend, expert_linear, delta_rule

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
        if activation.kind == "sigmoid":
            return torch.sigmoid(gate) * up
        if activation.kind == "gelu":
            return F.gelu(gate, approximate="tanh") * up
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.normed(x.float(), weight, eps).to(weight.dtype)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return cap * torch.tanh(logits / cap)

    def add_norm(
        self,
        hidden: Tensor | None,
        x: Tensor,
        norm_weight: Tensor,
        eps: float,
        factor: Tensor | None = None,
    ) -> Tensor:
        normed = self.normed(x, norm_weight, eps)
        summed = normed if hidden is None else hidden + normed
        return summed if factor is None else summed * factor

    def normed(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """`rms_norm` from float32 to float32."""
        return x * self.inverse_root(x.square().mean(-1, keepdim=True) + eps) * weight

    def _projected(
        self, hidden: Tensor, norm_weight: Tensor | None, matrix: Linear, eps: float
    ) -> Tensor:
        dtype = matrix.packed.dtype
        x = hidden.to(dtype) if norm_weight is None else self.rms_norm(hidden, norm_weight, eps)
        return self.linear(round_inputs(x, matrix.format), matrix, matrix.bias)

    def product(
        self,
        hidden: Tensor,
        norm_weight: Tensor | None,
        matrix: Linear,
        eps: float,
        scale: float = 1.0,
    ) -> Tensor:
        projected = self._projected(hidden, norm_weight, matrix, eps).float()
        return projected if scale == 1 else projected * scale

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
        cache_scales: CacheScales = UNSCALED,
        value_norm: bool = False,
    ) -> Tensor:
        projected = self._projected(hidden, norm_weight, matrix, eps)
        query, key, value = _heads(projected, keys.shape[1], keys.shape[3])
        if value_norm:
            value = self.rms_norm(value, value.new_ones(value.shape[-1]), eps)
        if head_norms is not None:
            query, key = (
                self.rms_norm(query, head_norms[0], eps),
                self.rms_norm(key, head_norms[1], eps),
            )
        return _rotate_and_cache(
            query, key, value, rotation, batch, keys, values, cache_scales, matrix.packed.dtype
        )

    def queries(
        self,
        hidden: Tensor,
        norm_weight: Tensor | None,
        matrix: Linear,
        head_norm: Tensor,
        eps: float,
        rotation: Tensor,
        batch: Batch,
    ) -> Tensor:
        projected = self._projected(hidden, norm_weight, matrix, eps)
        query = self.rms_norm(projected.unflatten(-1, (-1, len(head_norm))), head_norm, eps)
        return _rotated(query, rotation, batch).to(head_norm.dtype)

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
        cache_scales: CacheScales = UNSCALED,
    ) -> Tensor:
        def normed(heads: Tensor, sums: Tensor, weight: Tensor) -> Tensor:
            factor = self.inverse_root(self.row_sums(sums) / (sums.shape[1] * table.width) + eps)
            return (heads * factor[..., None] * weight.view(-1, table.width)).to(heads.dtype)

        query, key, value = _heads(projected, table.keys, table.width)
        query = normed(query, squares[:, : table.all_queries], norms[0])
        key = normed(key, squares[:, table.all_queries :], norms[1])
        return _rotate_and_cache(
            query, key, value, rotation, batch, keys, values, cache_scales, norms[0].dtype
        )

    def delta_net(
        self,
        hidden: Tensor,
        norm_weight: Tensor | None,
        qkvz: Linear,
        gates: Linear,
        eps: float,
        weights: DeltaNetWeights,
        heads: DeltaNetHeads,
        batch: Batch,
        state: DeltaNetState,
    ) -> Tensor:
        projected, logits = (self._projected(hidden, norm_weight, m, eps) for m in (qkvz, gates))
        places = batch.slots, batch.positions, batch.layout
        mixed = self.delta_rule(
            projected, logits, *state, list(weights), *places, *heads, eps=eps, exact=qkvz.exact
        )
        return mixed.to(projected.dtype)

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

    def gate(
        self,
        hidden: Tensor,
        norm_weight: Tensor | None,
        matrix: Linear,
        eps: float,
        activation: Activation,
        up: Tensor,
    ) -> Tensor:
        gates = self._projected(hidden, norm_weight, matrix, eps)
        return self.activate(gates.expand(up.shape), up, activation)

    def project(
        self,
        x: Tensor,
        matrix: Linear,
        residual: Tensor | None,
        scale: float,
        *,
        routing: Routing | None = None,
        peaks: Tensor | None = None,
        partial: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        x, bias = round_inputs(x, matrix.format, peaks), None if residual is None else matrix.bias
        result = self.summed(x, matrix, bias, residual, scale, routing)
        if matrix.chunk and not partial:
            result = add_limbs(result)
        return result if out is None else out[: len(x)].copy_(result)

    def summed(
        self,
        x: Tensor,
        matrix: Linear,
        bias: Tensor | None,
        residual: Tensor | None,
        scale: float,
        routing: Routing | None,
    ) -> Tensor:
        """The arithmetic of `project`."""
        if routing is None:
            product = self.linear(x, matrix, bias)
        else:
            terms = self.expert_linear(x, matrix, routing)
            if bias is not None:
                biases = bias.view(routing.count, -1)[routing.experts]
                terms = terms + biases * routing.weights[..., None]
            product = terms.sum(1)
        if residual is None:
            return product.float() * scale
        # Not `add(..., alpha=scale)`: Inductor folds that into `addmm`, and loses the alpha.
        return residual + (product if scale == 1 else product.float() * scale)

    def route(
        self,
        hidden: Tensor,
        norm_weight: Tensor,
        router: Linear,
        eps: float,
        chosen: int,
        renormalizes: bool,
        *,
        sigmoid: SigmoidRouting | None = None,
        correction_bias: Tensor | None = None,
        logit_scale: float = 1.0,
        expert_scales: Tensor | None = None,
    ) -> Routing:
        logits = self.product(hidden, norm_weight, router, eps, logit_scale)
        if sigmoid is not None:
            found = reference_experts.routed_by_sigmoid(
                logits, correction_bias, chosen, renormalizes, *sigmoid
            )
            return Routing(router.shape[0], *found)
        # `topk` does not say who wins a tie.
        ranked, experts = logits.sort(dim=-1, descending=True, stable=True)
        weights = self.softmax(ranked[:, :chosen] if renormalizes else ranked)[:, :chosen]
        if expert_scales is not None:
            weights = weights * expert_scales[experts[:, :chosen]]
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
        projected = self.expert_linear(round_inputs(x, matrix.format)[:, None], matrix, routing)
        if matrix.bias is not None:
            projected = projected + matrix.bias.view(routing.count, -1)[routing.experts]
        gate, up = projected.chunk(2, dim=-1)
        return (self.activate(gate, up, activation) * routing.weights[..., None]).to(x.dtype)

    def head(
        self, hidden: Tensor, norm_weight: Tensor, matrix: Linear, eps: float, scale: float
    ) -> Tensor:
        return self.project(self.rms_norm(hidden, norm_weight, eps), matrix, None, scale)


def _heads(projected: Tensor, kv_heads: int, width: int) -> list[Tensor]:
    heads = projected.unflatten(-1, (-1, width))
    return list(heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1))


def _rotated(heads: Tensor, rotation: Tensor, batch: Batch) -> Tensor:
    cos, sin = rotation[batch.rope_rows][:, None].chunk(2, dim=-1)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _rotate_and_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rotation: Tensor,
    batch: Batch,
    keys: Tensor,
    values: Tensor,
    cache_scales: CacheScales,
    dtype: torch.dtype,
) -> Tensor:
    query, key = _rotated(query, rotation, batch), _rotated(key, rotation, batch)
    page, offset = batch.rows // PAGE_TOKENS, batch.rows % PAGE_TOKENS
    if keys.dtype == torch.float8_e4m3fn:
        reference_attention.store_fp8(keys, key, page, offset, cache_scales.keys)
        reference_attention.store_fp8(values, value, page, offset, cache_scales.values)
    else:
        keys[page, :, offset] = key.to(keys.dtype)
        values[page, :, offset] = value.to(values.dtype)
    return query.to(dtype)


reference = Reference()
