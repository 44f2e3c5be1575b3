"""How large a step may be. A card with little memory beside the weights takes smaller steps."""

from typing import NamedTuple

from graphfence.inference.scheduling.plan import SLOTS, STEP_TOKENS


class StepLimits(NamedTuple):
    # The most sequences that run at once, and the most tokens in a step.
    slots: int = SLOTS
    tokens: int = STEP_TOKENS

    @property
    def first_spare(self) -> int:
        """In a step with drafts, each row samples in a spare slot of its own. Those start here."""
        return self.slots + 1


# From the largest to the smallest. Every number is a size to which a GPU pads its batches.
STEP_LIMITS = (
    StepLimits(),
    StepLimits(slots=256, tokens=2048),
    StepLimits(slots=128, tokens=1024),
    StepLimits(slots=64, tokens=512),
    StepLimits(slots=32, tokens=512),
)
