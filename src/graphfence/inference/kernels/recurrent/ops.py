"""What the gated delta net asks of its kernels."""

from typing import Protocol

from torch import Tensor

from graphfence.inference.kernels.batch import Batch
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.recurrent.arguments import (
    DeltaNetHeads,
    DeltaNetState,
    DeltaNetWeights,
)


class RecurrentOps(Protocol):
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
        """Advances the `state`, and returns [tokens, heads * value size]: see `recurrent`.

        `qkvz` gives queries, keys, values and output gates, and `gates` the logits of strengths and
        then of decays. The first three pass through the convolution and SiLU. A head's output gets
        an RMS norm, and is multiplied by the SiLU of its gate. The result for padding is undefined.
        """
