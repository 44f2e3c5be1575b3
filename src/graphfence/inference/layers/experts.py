"""A mixture of experts: many MLPs, of which a router chooses a few for each token.

Every rank holds some columns of every expert and routes alike, so there is no all-to-all.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.layers.base import SublayerModule
from graphfence.inference.layers.linear import RankContext
from graphfence.inference.layers.mlp import MLP
from graphfence.inference.layers.parameters import Parameters, linear, replicated
from graphfence.inference.layers.shard import ExactChunks, RankLimit, Shard


@dataclass(frozen=True, kw_only=True)
class Experts(MLP):
    """The fields of `MLP` describe one expert. With `bias`, the router has a bias too."""

    name: ClassVar[str] = "experts"
    count: int
    # How many experts each token takes.
    chosen: int
    # Whether the softmax is over the chosen experts alone, or over all of them.
    renormalizes: bool = True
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
        if exact is None:
            return limit._replace(reason=f"this model's experts have {limit.ranks} columns")
        return limit

    def sharding(self, shard: Shard) -> dict[str, range]:
        return {"each expert's columns": shard.mlp_columns(self.intermediate_size)}

    def parameters(self, shard: Shard, **options: Any) -> Parameters:
        router = linear(
            "router",
            modules=[self.router_module],
            outputs=[replicated(self.count)],
            inputs=replicated(self.hidden_size),
            bias=self.bias,
            role="router",
        )
        return router | super().parameters(
            shard, role="experts", experts=self.count, read_probability=self.chosen / self.count
        )

    def activation_bytes(self, shard: Shard, itemsize: int) -> int:
        return self.chosen * (super().activation_bytes(shard, itemsize) + 12 * self.hidden_size)

    def exact_terms(self, exact: ExactChunks) -> int:
        return self.chosen * (super().exact_terms(exact) + self.bias)

    def build(self, shard: Shard, device: torch.device, dtype: torch.dtype) -> nn.Module:
        return ExpertsModule(self, shard, device, dtype)


class ExpertsModule(SublayerModule[Experts]):
    """`gate_up` and `down` hold the rows of the first expert, then of the second, and so on."""

    # The ops of experts always normalize their input.
    norm: Tensor
    router: Linear
    gate_up: Linear
    down: Linear

    def forward(self, rank: RankContext, hidden: Tensor, residual: Tensor) -> Tensor:
        ops, spec, norm, eps = rank.ops, self.spec, self.norm, self.eps
        routing = ops.route(hidden, norm, self.router, eps, spec.chosen, spec.renormalizes)
        inner = ops.experts_gate_up(hidden, norm, self.gate_up, eps, spec.activation, routing)
        return self.add_output(rank, inner, self.down, residual, routing)
