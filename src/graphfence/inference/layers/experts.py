"""A mixture of experts: many MLPs, of which a router chooses a few for each token.

Every rank holds some columns of every expert and routes alike, so there is no all-to-all.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from graphfence.inference.kernels.experts.routing import SigmoidRouting
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.ops import SIGMOID
from graphfence.inference.layers.base import SublayerModule
from graphfence.inference.layers.linear import Product, RankContext
from graphfence.inference.layers.mlp import MLP
from graphfence.inference.layers.parameters import Parameters, linear, replicated, vector
from graphfence.inference.layers.shard import ExactChunks, RankLimit, Shard


@dataclass(frozen=True, slots=True, kw_only=True)
class SharedExpert:
    """An MLP with no biases that every token takes, beside the experts that the router chooses."""

    intermediate_size: int
    # The checkpoint's module that holds its `gate_proj`, `up_proj` and `down_proj`.
    module: str
    # If its output is multiplied by a sigmoid gate: the checkpoint's module for that gate's logit.
    gate_module: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ScaledRouter:
    """Gemma 4's softmax router, which has a norm of its own and a learned scale for each expert."""

    # The checkpoint's tensor for the weight of the norm before the router.
    norm_weight: str
    logit_scale: float
    # The checkpoint's tensor of factors on the chosen experts' weights.
    expert_scales: str


@dataclass(frozen=True, kw_only=True)
class Experts(MLP):
    """The fields of `MLP` describe one expert. With `bias`, the router has a bias too."""

    name: ClassVar[str] = "experts"
    count: int
    # How many experts each token takes.
    chosen: int
    # Whether the weights of the chosen experts are scaled to add up to 1.
    renormalizes: bool = True
    # If it is set, the router's scores are sigmoids. Otherwise they are a softmax over all experts.
    sigmoid: SigmoidRouting | None = None
    # The checkpoint's tensor that is added to sigmoid scores to choose the experts.
    correction_bias: str | None = None
    scaled_router: ScaledRouter | None = None
    shared: SharedExpert | None = None
    router_module: str = "mlp.gate"
    gate_up_modules: tuple[str, ...] = (
        "mlp.experts.{expert}.gate_proj",
        "mlp.experts.{expert}.up_proj",
    )
    down_module: str = "mlp.experts.{expert}.down_proj"
    # A checkpoint may fuse all experts into one tensor, usually [experts, outputs, inputs] with the
    # gate above the up projection. If interleaved, it is transposed, and the two alternate.
    interleaved: bool = False

    def rank_limit(self, exact: ExactChunks | None) -> RankLimit:
        limit = super().rank_limit(exact)
        if (shared := self._shared_mlp()) is not None:
            limit = min(limit, shared.rank_limit(exact))
        if exact is None:
            return limit._replace(reason=f"this model's experts have {limit.ranks} columns")
        return limit

    def sharding(self, shard: Shard) -> dict[str, range]:
        held = {"each expert's columns": shard.mlp_columns(self.intermediate_size)}
        if self.shared is not None:
            held["shared expert's columns"] = shard.mlp_columns(self.shared.intermediate_size)
        return held

    def parameters(self, shard: Shard, **options: Any) -> Parameters:
        found = self._router("router", self.router_module, self.count, self.bias)
        found |= super().parameters(
            shard, role="experts", experts=self.count, read_probability=self.chosen / self.count
        )
        found |= dict.fromkeys(("correction_bias", "router_norm", "expert_scales"))
        if (scaled := self.scaled_router) is not None:
            found["router_norm"] = vector(scaled.norm_weight, replicated(self.hidden_size))
            found["expert_scales"] = vector(scaled.expert_scales, replicated(self.count))
        if self.correction_bias is not None:
            # Trained biases differ from each other by less than 16 bits can tell apart.
            bias = vector(self.correction_bias, replicated(self.count))
            found["correction_bias"] = replace(bias, dtype=torch.float32)
        if (shared := self._shared_mlp()) is not None:
            found |= {f"shared_{name}": each for name, each in shared.parameters(shard).items()}
        if self.shared is not None and self.shared.gate_module is not None:
            found |= self._router("shared_router", self.shared.gate_module, count=1, bias=False)
        return found

    def activation_bytes(self, shard: Shard, itemsize: int) -> int:
        total = self.chosen * (super().activation_bytes(shard, itemsize) + 12 * self.hidden_size)
        if (shared := self._shared_mlp()) is not None:
            total += shared.activation_bytes(shard, itemsize) + 24 * self.hidden_size
        return total

    def exact_terms(self, exact: ExactChunks) -> int:
        routed, shared = self.chosen * (super().exact_terms(exact) + self.bias), self._shared_mlp()
        return routed if shared is None else routed + shared.exact_terms(exact)

    def build(self, shard: Shard, device: torch.device, dtype: torch.dtype) -> nn.Module:
        return ExpertsModule(self, shard, device, dtype)

    def _router(self, name: str, module: str, count: int, bias: bool) -> Parameters:
        return linear(
            name,
            modules=[module],
            outputs=[replicated(count)],
            inputs=replicated(self.hidden_size),
            bias=bias,
            role="router",
        )

    def _shared_mlp(self) -> MLP | None:
        if self.shared is None:
            return None
        return MLP(
            hidden_size=self.hidden_size,
            norms=self.norms,
            intermediate_size=self.shared.intermediate_size,
            gate_up_modules=(f"{self.shared.module}.gate_proj", f"{self.shared.module}.up_proj"),
            down_module=f"{self.shared.module}.down_proj",
        )


class ExpertsModule(SublayerModule[Experts]):
    """`gate_up` and `down` hold the rows of the first expert, then of the second, and so on."""

    # The ops of experts always normalize their input.
    norm: Tensor
    router: Linear
    gate_up: Linear
    down: Linear
    correction_bias: Tensor | None
    router_norm: Tensor | None
    expert_scales: Tensor | None
    # These exist only with a shared expert.
    shared_gate_up: Linear
    shared_down: Linear
    shared_router: Linear

    def forward(self, rank: RankContext, hidden: Tensor, residual: Tensor | None) -> Tensor:
        ops, spec, norm, eps = rank.ops, self.spec, self.norm, self.eps
        routing = ops.route(
            hidden,
            norm if self.router_norm is None else self.router_norm,
            self.router,
            eps,
            spec.chosen,
            spec.renormalizes,
            sigmoid=spec.sigmoid,
            correction_bias=self.correction_bias,
            logit_scale=spec.scaled_router.logit_scale if spec.scaled_router else 1.0,
            expert_scales=self.expert_scales,
        )
        shared = self._shared(rank, hidden)
        inner = ops.experts_gate_up(hidden, norm, self.gate_up, eps, spec.activation, routing)
        return self.add_output(rank, inner, self.down, residual, routing, beside=shared)

    def _shared(self, rank: RankContext, hidden: Tensor) -> Product | None:
        """The shared expert, up to its down projection."""
        ops, spec, norm, eps = rank.ops, self.spec, self.norm, self.eps
        if spec.shared is None:
            return None
        inner = ops.gate_up(hidden, norm, self.shared_gate_up, eps, spec.activation)
        if spec.shared.gate_module is not None:
            inner = ops.gate(hidden, norm, self.shared_router, eps, SIGMOID, up=inner)
        return Product(inner, self.shared_down)
