"""How a router chooses experts, and its choice for a batch."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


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
    # The same by expert, for the tuned ops: see `route.group`.
    groups: Tensor | None = None
