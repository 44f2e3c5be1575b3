"""What to compare. Apart from the comparison, so that the parent need not import the compiler."""

from dataclasses import dataclass
from pathlib import Path

from graphfence.engine.options import Options
from graphfence.models.checkpoint import Weights


@dataclass(frozen=True, slots=True)
class Experiment:
    """With a `folder`, the one rank is also compared with transformers on that checkpoint."""

    weights: Weights
    options: Options
    modes: tuple[str, ...]
    folder: Path | None
