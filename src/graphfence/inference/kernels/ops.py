"""The interface between the layers and their kernels, and the data that passes through it.

`hidden`, the residual stream, is float32 [tokens, width] whatever the weights are.
`keys` and `values` are one layer's cache, [pages, KV heads, `PAGE_TOKENS`, head width].
`logits` are float32 [rows, vocabulary], and `slots` has the sequence of each row.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.recurrent.arguments import (
    DeltaNetHeads,
    DeltaNetState,
    DeltaNetWeights,
)

PAGE_TOKENS = 16
# On a GPU, a batch up to this size holds only decodes, and its 16-bit weights use mat-vec kernels.
SMALL_BATCH = 64
# Attention takes a prompt's chunk in blocks of at most this many queries.
QUERY_BLOCK_TOKENS = 128
# Context-length buckets for batch-1 decode. The last bucket covers every longer context.
CONTEXT_BUCKETS = (256, 512, 1024, 1536, 2048, 2064)
# The most parts into which attention divides the decodes of a batch.
MAX_SPLITS = 128
# The most terms of an exact sum on the tuned path.
MAX_TUNED_TERMS = 512
# The columns of `settings`, float32 [slots, columns]. A top-k of 0 turns all three cuts off.
TEMPERATURE, TOP_K, TOP_P, MIN_P, ADJUSTS, REPETITION, PRESENCE, FREQUENCY = range(8)
# The position from which end tokens may follow, and the temperature of processed
# log-probabilities, which is 0 for raw ones.
ENDS_FROM, LOGPROB_TEMPERATURE = 8, 9
# A kernel copies a whole row, so this is a power of two.
SETTINGS = 16


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's tokens in a row: the decodes, then the chunks of prompts, then padding.

    All are int32. Padding belongs to slot 0 and writes to page 0, which no sequence has.
    """

    # [tokens] each. A row of the cache is page * `PAGE_TOKENS` + offset.
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    rows: Tensor
    # The number of decodes and of query blocks, then each block's first token and its length.
    layout: Tensor
    # [slots, pages of a sequence]
    page_table: Tensor
    # [`MAX_SPLITS` * heads] of zeros, on which attention counts its finished splits.
    arrivals: Tensor
    # The first token's pages, up to its context bucket. They save batch-1 decode a lookup.
    first_pages: Tensor
    # [tokens]: their rows in RoPE's table, where those are not their positions: see `long_rope`.
    long_rope_rows: Tensor | None = None

    @property
    def rope_rows(self) -> Tensor:
        return self.positions if self.long_rope_rows is None else self.long_rope_rows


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


class CacheScales(NamedTuple):
    """A cache in fp8 holds its keys and values divided by these, and clamped to e4m3's range."""

    keys: float
    values: float


UNSCALED = CacheScales(1.0, 1.0)


class HeadTable(NamedTuple):
    """Where a rank's heads are in a table of the model's query heads and then its key heads."""

    width: int
    all_queries: int
    all_keys: int
    first_query: int
    queries: int
    first_key: int
    keys: int
    # 1 if the rank before has the first key head too, and fills its place. Otherwise 0.
    shared: int


class SigmoidRouting(NamedTuple):
    """Routing in which each expert's score is the sigmoid of its logit, as in DeepSeek-V3.

    Experts are chosen by their scores plus a correction bias. They form `groups` of equal size,
    and only the `chosen_groups` whose two best experts add up to the most can be chosen from. The
    weights are the scores without that bias, times `scale`.
    """

    groups: int = 1
    chosen_groups: int = 1
    scale: float = 1.0


@dataclass(frozen=True, slots=True)
class Routing:
    """Which of `count` experts each token takes, best first."""

    count: int
    # int32 and float32 [tokens, chosen]
    experts: Tensor
    weights: Tensor
    # The same by expert, for the tuned ops: see `tuned.route.group`.
    groups: Tensor | None = None


class Ops(Protocol):
    """`reference` defines them, and `tuned` gives the same within rounding.

    With no `norm_weight`, an op takes `hidden` as it is. A matrix of experts has all the rows of
    the first, then those of the second, and so on.
    """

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
        """A batch's tokens, positions and rows. It also fills `first_pages`.

        A position of -1 stands for the slot's last.
        """

    def embed(self, tokens: Tensor, table: Linear, first: int, scale: float) -> Tensor:
        """Rows of a table that starts at token `first`, and zeros for tokens that it lacks."""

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
        """Caches the keys and values, and returns the queries as [tokens, heads, head width].

        A row of `rotation` holds the cosines of one position, then the sines. With `value_norm`,
        each head's values get an RMS norm that has no weight.
        """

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
        """`qkv` for a matrix that holds only queries. It caches nothing."""

    def qkv_squares(
        self,
        hidden: Tensor,
        norm_weight: Tensor | None,
        matrix: Linear,
        eps: float,
        table: HeadTable,
    ) -> tuple[Tensor, Tensor]:
        """The start of `qkv` for a norm across all heads: the projection, and its squares.

        Those are float32 [tokens, heads of the `table`]: each head's sum, and zeros for the heads
        that other ranks fill in. So adding the ranks' tables rounds nothing.
        """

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
        """The rest of `qkv`, given the sum of the ranks' `squares`."""

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        batch: Batch,
        scale: float,
        window: int,
        group: int,
        skipped: int,
        sinks: Tensor | None = None,
        exact: bool = False,
        cache_scales: CacheScales = UNSCALED,
    ) -> Tensor:
        """Causal attention over the last `window` tokens (0: all), as [tokens, heads * width].

        Query head `h` uses KV head `(h + skipped) // group`: a shard may begin inside a group.
        A head's sink is one more score in its softmax. The result for padding is undefined.
        """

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
        """`gate_up` for a matrix that holds only the gate. `up` is [tokens, the matrix's rows]."""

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

    def add_norm(
        self,
        hidden: Tensor | None,
        x: Tensor,
        norm_weight: Tensor,
        eps: float,
        factor: Tensor | None = None,
    ) -> Tensor:
        """`hidden` plus the norm of a float32 `x`, and that sum times a `factor` of one element."""

    def head(
        self, hidden: Tensor, norm_weight: Tensor, matrix: Linear, eps: float, scale: float
    ) -> Tensor:
        """The logits."""

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """`cap * tanh(logits / cap)`."""

    def adjust(
        self,
        logits: Tensor,
        first: int,
        slots: Tensor,
        settings: Tensor,
        counts: Tensor,
        bias: Tensor,
        allowed: Tensor,
        ends: Tensor,
        last_positions: Tensor,
    ) -> Tensor:
        """Penalties, bias and a grammar's mask, on logits that start at token `first`.

        By slot, `counts` has twice a token's uses as a new token, plus one if the prompt has it.
        `allowed` has a bit for each token of the whole vocabulary. So has `ends`, whose tokens are
        banned while the slot's last position is below its setting `ENDS_FROM`.
        """

    def threshold(self, logits: Tensor, slots: Tensor, settings: Tensor) -> Tensor:
        """The least logit of each row that top-k, top-p and min-p let through. Ties all pass."""

    def best_token(
        self,
        logits: Tensor,
        first: int,
        floor: Tensor | None,
        slots: Tensor,
        settings: Tensor,
        noise_keys: Tensor | None,
        last_positions: Tensor,
    ) -> Tensor:
        """float32 [rows, (score, token)]: the winner among logits that start at token `first`.

        With `noise_keys` the scores carry Gumbel noise, so that the winner of all shards is a draw
        from the softmax of the logits that reach `floor`.
        """

    def advance(
        self,
        candidates: Tensor,
        slots: Tensor,
        last_tokens: Tensor,
        last_positions: Tensor,
        chosen: Tensor,
    ) -> None:
        """Makes the best of [ranks, rows, (score, token)] each slot's last token, and `chosen`.

        The lowest rank wins a tie. Where the scores are not finite the token is -1.
        """
