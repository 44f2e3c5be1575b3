"""What to compare. Apart from the comparison, so that the parent need not import the compiler."""

from dataclasses import dataclass

from graphfence.inference.checkpoints.pretrained import Origin
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.runtime.options import Options


@dataclass(frozen=True, slots=True)
class Experiment:
    """With an `origin`, the one rank is also compared with transformers on that checkpoint."""

    weights: Weights
    options: Options
    modes: tuple[str, ...]
    origin: Origin | None
