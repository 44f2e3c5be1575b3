"""What the parent asks of one run. A rank reads this before its script imports torch."""

from dataclasses import dataclass

from graphfence.codec import Codec

# The limit on calls grows by this much with each step to compare. Gradient accumulation makes many
# calls in one step, and in inference all calls belong to step 0.
CALLS_PER_STEP = 16


@dataclass(frozen=True, slots=True)
class RunPlan:
    ranks: int
    mode: str
    steps: int
    # The most calls of one module or function that are recorded within a step.
    call_limit: int
    # Every op and collective finishes before the next starts, so that nothing can race.
    serialized: bool = False
    # Rounding errors are added to products and sums, to see how far they move each tensor.
    perturbed: bool = False
    # Otherwise the ranks take turns at being late for collectives, beginning with this rank.
    first_late_rank: int = 0
    # Dropout masks depend on how the batch is split, so runs are compared without dropout.
    dropout: bool = False
    # Whether the ranks get different seeds, as they would in a script that sets none.
    seeds_differ: bool = False
    # The step, module and call whose inner modules' outputs are recorded too. Call -1 means all.
    layers_of: tuple[int, str, int] | None = None


PLANS = Codec([RunPlan])
