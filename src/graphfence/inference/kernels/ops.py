"""The interface between the layers and their kernels. Each folder declares its part in `ops.py`."""

from typing import Protocol

from graphfence.inference.kernels.attention.ops import AttentionOps
from graphfence.inference.kernels.experts.ops import ExpertOps
from graphfence.inference.kernels.latent.ops import LatentOps
from graphfence.inference.kernels.linear.ops import LinearOps
from graphfence.inference.kernels.norm.ops import NormOps
from graphfence.inference.kernels.recurrent.ops import RecurrentOps
from graphfence.inference.kernels.sampling.ops import SamplingOps


class Ops(
    AttentionOps, ExpertOps, LatentOps, LinearOps, NormOps, RecurrentOps, SamplingOps, Protocol
):
    """`reference` defines the ops, and `tuned` gives the same within rounding.

    `hidden`, the residual stream, is float32 [tokens, width] whatever the weights are. With no
    `norm_weight`, an op takes it as it is.
    """
