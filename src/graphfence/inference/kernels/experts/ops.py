"""What experts ask of their kernels, apart from `LinearOps.project` for their down projection.

A matrix of experts has all the rows of the first, then those of the second, and so on.
"""

from typing import Protocol

from torch import Tensor

from graphfence.inference.kernels.experts.routing import Routing, SigmoidRouting
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.ops import Activation


class ExpertOps(Protocol):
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
        """The scores are a softmax or a `sigmoid`. If it `renormalizes`, the chosen add up to 1.

        The lower expert wins a tie. A token's experts exist and differ, even if its logits are NaN.
        After a softmax, the weights are multiplied by their experts' `expert_scales`.
        """

    def experts_gate_up(
        self,
        hidden: Tensor,
        norm_weight: Tensor,
        matrix: Linear,
        eps: float,
        activation: Activation,
        routing: Routing,
    ) -> Tensor:
        """[tokens, chosen, columns]: `gate_up` of each of a token's experts, times its weight."""
