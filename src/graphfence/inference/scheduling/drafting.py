"""When a step drafts, and how far. It follows from counts alone, so all ranks decide alike."""

from dataclasses import dataclass

# The most rows of a step that verifies: beyond them a row is no longer nearly free.
VERIFIED_ROWS = 64
# A drafted step gives this in place of each token after the first wrong draft.
DROPPED = -2
# While drafting does not pay, this share of the time goes to trying it again.
_TRYING = 0.02
# In drafted steps: what is staked before any has paid, and the most that past gains can stake.
_FIRST_CREDIT, _MOST_CREDIT = 4.0, 16.0
# A draft of which this share is kept goes on, whatever it is thought to cost.
_GOOD_SHARE = 0.5
# About so many tokens of a prompt take as long as a decode.
_PROMPT_TOKENS_A_STEP = 128


@dataclass(frozen=True, slots=True)
class Drafting:
    """Costs are estimates, in plain steps of one sequence."""

    # The most that are drafted for a sequence in a step.
    tokens: int
    # No row may lie beyond it.
    context: int
    # Of each row of a step after the first.
    row_cost: float
    # Of a step of the draft model. 0: there is none, and so no cache to keep up.
    model_cost: float = 0.0


def seats_for(sequences: int) -> int:
    """A batch that drafts counts as a power of 2, which bounds the graphs."""
    return 1 << (sequences - 1).bit_length()


def drafts_for(sequences: int, most: int) -> int:
    """For each sequence of a batch. 0 if that is too large."""
    return max(0, min(most, VERIFIED_ROWS // seats_for(sequences) - 1))


class Backoff:
    """Drafting goes on while the tokens that it gains pay for it.

    When they do not, plain steps save up for one more try. So a draft that is never right costs
    `_FIRST_CREDIT` drafted steps, and then `_TRYING` of the time.
    """

    def __init__(self, drafting: Drafting) -> None:
        self._drafting = drafting
        self._credit, self._saved = _FIRST_CREDIT, 0.0

    def allows(self, sequences: int, drafts: int, lacking: int) -> bool:
        """Is asked once for each step that could draft. The draft model is `lacking` tokens."""
        if self._credit > 0:
            return True
        self._saved += _TRYING
        catching_up = self._drafting.model_cost * -(-lacking // _PROMPT_TOKENS_A_STEP)
        if self._saved < self._cost(sequences, drafts) + catching_up:
            return False
        self._credit, self._saved = 1.0, 0.0
        return True

    def spend(self) -> None:
        self._credit -= 1

    def refund(self) -> None:
        self._credit += 1

    def earn(self, sequences: int, drafts: int, kept: int) -> None:
        """A step drafted so many for each of its sequences, and `kept` some of them in all."""
        price = min(self._cost(sequences, drafts), _GOOD_SHARE * drafts)
        self._credit = min(self._credit + kept / sequences / price, _MOST_CREDIT)

    def _cost(self, sequences: int, drafts: int) -> float:
        """What drafting adds to a plain step of this batch, as a share of that step."""
        row, model = self._drafting.row_cost, self._drafting.model_cost
        return drafts * (model + row * sequences / (1 + row * (sequences - 1)))
