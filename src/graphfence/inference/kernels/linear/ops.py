"""The products that all kinds of layer share, the embedding lookup and the output head."""

from typing import NamedTuple, Protocol

from torch import Tensor

from graphfence.inference.kernels.experts.routing import Routing
from graphfence.inference.kernels.linear.linear import Linear

# The most terms of an exact sum on the tuned path.
MAX_TUNED_TERMS = 512


class Activation(NamedTuple):
    """How an MLP joins its gate and up projections.

    | `kind` | Result |
    |---|---|
    | `silu`, `gelu`, `sigmoid` | That function of the gate, times up. GELU is the one with tanh |
    | `clamped` | `g * sigmoid(alpha * g) * (u + 1)`, with `g` and `abs(u)` cut at `limit` |
    """

    kind: str
    alpha: float = 0.0
    limit: float = 0.0


SILU, GELU, SIGMOID = Activation("silu"), Activation("gelu"), Activation("sigmoid")


class LinearOps(Protocol):
    def embed(self, tokens: Tensor, table: Linear, first: int, scale: float) -> Tensor:
        """Rows of a table that starts at token `first`, and zeros for tokens that it lacks."""

    def product(
        self,
        hidden: Tensor,
        norm_weight: Tensor | None,
        matrix: Linear,
        eps: float,
        scale: float = 1.0,
    ) -> Tensor:
        """float32 `(norm(hidden) @ matrix.T + bias) * scale`, where a rank has all the columns."""

    def gate_up(
        self,
        hidden: Tensor,
        norm_weight: Tensor | None,
        matrix: Linear,
        eps: float,
        activation: Activation = SILU,
    ) -> Tensor:
        """The `activation` of the matrix's two halves."""

    def gate(
        self,
        hidden: Tensor,
        norm_weight: Tensor | None,
        matrix: Linear,
        eps: float,
        activation: Activation,
        up: Tensor,
    ) -> Tensor:
        """`gate_up` for a matrix that has only the gate: a row for each column of `up`, or one."""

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
        """float32 `(x @ matrix.T + bias) * scale + residual`. With no residual there is no bias.

        With a `routing` it sums over each token's experts, whose biases count by their weights.
        `peaks` set the scales of fp8 inputs: see `fp8_inputs`. A `partial` result is yet to be
        added to other ranks'. If the sum is in fixed point, it is then [tokens, limbs, width], and
        any order of addition gives the same total. With `out`, it goes into the first rows of that.
        """

    def head(
        self, hidden: Tensor, norm_weight: Tensor, matrix: Linear, eps: float, scale: float
    ) -> Tensor:
        """The logits."""

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """`cap * tanh(logits / cap)`."""
