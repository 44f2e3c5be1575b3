"""The one RMS norm that is not fused into a product."""

from typing import Protocol

from torch import Tensor


class NormOps(Protocol):
    def add_norm(
        self,
        hidden: Tensor | None,
        x: Tensor,
        norm_weight: Tensor,
        eps: float,
        factor: Tensor | None = None,
    ) -> Tensor:
        """`hidden` plus the norm of a float32 `x`, and that sum times a `factor` of one element."""
