"""When a step drafts, and how many tokens. No clock is involved, so all ranks decide alike."""

from dataclasses import dataclass

# The most tokens that one step verifies. Beyond this, a further token is no longer nearly free.
VERIFIED_ROWS = 64
# A step with drafts returns this in place of each token after the first rejected draft.
DROPPED = -2
# While drafting does not pay, this share of the time goes to trying it again.
_TRYING = 0.02
# Credit is counted in steps with drafts. This is the credit at the start, and the most there is.
_FIRST_CREDIT, _MOST_CREDIT = 4.0, 16.0
# If this share of the drafts is accepted, drafting goes on whatever its estimated cost.
_GOOD_SHARE = 0.5
# Prefilling about this many tokens takes as long as one decode step.
_PROMPT_TOKENS_A_STEP = 128


@dataclass(frozen=True, slots=True)
class Drafting:
    """The scheduler's settings for drafts. Costs are estimates, in units of a batch-1 step."""

    # The most tokens to draft for a sequence in one step.
    tokens: int
    # The shorter of the two models' contexts. No draft may lie beyond it.
    context: int
    # The cost of each further token in a step of the target model.
    row_cost: float
    # The cost of a step of the draft model, or 0 if there is no such model.
    model_cost: float = 0.0
    # Whether the draft model has recurrent layers. It keeps no snapshots of their state.
    recurrent: bool = False


def padded_batch(sequences: int) -> int:
    """A batch that drafts is padded to a power of 2, which limits the number of CUDA graphs."""
    return 1 << (sequences - 1).bit_length()


def drafts_for(sequences: int, most: int) -> int:
    """How many tokens each sequence of a batch may draft, or 0 if the batch is too large."""
    return max(0, min(most, VERIFIED_ROWS // padded_batch(sequences) - 1))


class Backoff:
    """Drafting goes on while the tokens that it gains pay for it.

    When they do not, plain steps save up for one more try. So a draft that is never right costs
    `_FIRST_CREDIT` drafted steps, and then `_TRYING` of the time.
    """

    def __init__(self, drafting: Drafting) -> None:
        self._drafting = drafting
        self._credit, self._saved = _FIRST_CREDIT, 0.0

    def allows(self, sequences: int, drafts: int, lag: int) -> bool:
        """Called once for each step that could draft. The draft model is `lag` tokens behind."""
        if self._credit > 0:
            return True
        self._saved += _TRYING
        catching_up = self._drafting.model_cost * -(-lag // _PROMPT_TOKENS_A_STEP)
        if self._saved < self._cost(sequences, drafts) + catching_up:
            return False
        self._credit, self._saved = 1.0, 0.0
        return True

    def spend(self) -> None:
        self._credit -= 1

    def refund(self) -> None:
        self._credit += 1

    def earn(self, sequences: int, drafts: int, kept: int) -> None:
        """Credits a step that had `drafts` for each sequence, and `kept` this many in total."""
        price = min(self._cost(sequences, drafts), _GOOD_SHARE * drafts)
        self._credit = min(self._credit + kept / sequences / price, _MOST_CREDIT)

    def _cost(self, sequences: int, drafts: int) -> float:
        """What drafting adds to a plain step of this batch, as a share of that step."""
        row, model = self._drafting.row_cost, self._drafting.model_cost
        return drafts * (model + row * sequences / (1 + row * (sequences - 1)))
