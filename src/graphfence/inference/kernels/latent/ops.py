"""What latent attention asks of its kernels."""

from typing import Protocol

from torch import Tensor

from graphfence.inference.kernels.batch import Batch
from graphfence.inference.kernels.linear.linear import Linear


class LatentOps(Protocol):
    def attend_latents(
        self,
        queries: Tensor,
        compressed: Tensor,
        norm_weight: Tensor,
        up: Linear,
        rotation: Tensor,
        batch: Batch,
        cache: Tensor,
        *,
        eps: float,
        scale: float,
        interleaved: bool,
    ) -> Tensor:
        """Caches each token's latent, and returns causal attention as [tokens, heads * value size].

        `queries` are float32 [tokens, heads, unrotated + rotated], and `compressed` is float32
        [tokens, latent + rotated]. A row of the `cache` is the RMS norm of that latent, and then
        the rest after RoPE, which pairs neighbours if it is `interleaved`. For each head, the plain
        matrix `up` has rows that turn a latent into the unrotated part of a key, and then rows that
        turn it into a value. The result for padding is undefined.
        """
