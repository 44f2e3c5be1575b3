"""What the sampler asks of its kernels.

`logits` are float32 [rows, vocabulary], and `slots` has the sequence of each row.
"""

from typing import Protocol

from torch import Tensor

# The columns of `settings`, float32 [slots, columns]. A top-k of 0 turns all three cuts off.
TEMPERATURE, TOP_K, TOP_P, MIN_P, ADJUSTS, REPETITION, PRESENCE, FREQUENCY = range(8)
# The position from which end tokens may follow, and the temperature of processed
# log-probabilities, which is 0 for raw ones.
ENDS_FROM, LOGPROB_TEMPERATURE = 8, 9
# A kernel copies a whole row, so this is a power of two.
SETTINGS = 16


class SamplingOps(Protocol):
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
