"""The gated MLP. The ranks divide its inner columns."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.ops import SILU, Activation
from graphfence.inference.layers.base import FeedForward, SublayerModule
from graphfence.inference.layers.linear import RankContext
from graphfence.inference.layers.parameters import Features, Parameters, linear, replicated
from graphfence.inference.layers.shard import ExactChunks, RankLimit, Shard


@dataclass(frozen=True, kw_only=True)
class MLP(FeedForward):
    name: ClassVar[str] = "mlp"
    activation: Activation = SILU
    bias: bool = False
    # The checkpoint's modules for the gate and up projections, or one module that holds both.
    gate_up_modules: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down_module: str = "mlp.down_proj"

    def rank_limit(self, exact: ExactChunks | None) -> RankLimit:
        size = self.intermediate_size
        if exact is None:
            return RankLimit(size, f"this model has {size} MLP columns")
        chunks = -(-size // exact.mlp)
        return RankLimit(chunks, f"--exact cuts this model's MLP into {chunks} parts")

    def sharding(self, shard: Shard) -> dict[str, range]:
        return {"MLP columns": shard.mlp_columns(self.intermediate_size)}

    def parameters(self, shard: Shard, **options: Any) -> Parameters:
        """The `options` are further fields for both matrices' `ParameterSpec`."""
        hidden = replicated(self.hidden_size)
        inner = Features(self.intermediate_size, [shard.mlp_columns(self.intermediate_size)])
        options["bias"], chunk = self.bias, shard.exact.mlp if shard.exact else 0
        gate_up, down = self.gate_up_modules, [self.down_module]
        return {
            **linear("gate_up", modules=gate_up, outputs=[inner, inner], inputs=hidden, **options),
            **linear("down", modules=down, outputs=[hidden], inputs=inner, chunk=chunk, **options),
        }

    def activation_bytes(self, shard: Shard, itemsize: int) -> int:
        return 4 * itemsize * len(shard.mlp_columns(self.intermediate_size))

    def exact_terms(self, exact: ExactChunks) -> int:
        return -(-self.intermediate_size // exact.mlp)

    def build(self, shard: Shard, device: torch.device, dtype: torch.dtype) -> nn.Module:
        return MLPModule(self, shard, device, dtype)


class MLPModule(SublayerModule[MLP]):
    gate_up: Linear
    down: Linear

    def forward(self, rank: RankContext, hidden: Tensor, residual: Tensor | None) -> Tensor:
        inner = rank.ops.gate_up(hidden, self.norm, self.gate_up, self.eps, self.spec.activation)
        return self.add_output(rank, inner, self.down, residual)
