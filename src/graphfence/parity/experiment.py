"""Describes a model's comparison, in a file that the parent can import without the compiler."""

from dataclasses import dataclass

from graphfence.inference.checkpoints.pretrained import Origin
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.runtime.options import Options


@dataclass(frozen=True, slots=True)
class Experiment:
    """With an `origin`, the single-rank reference is also compared with transformers."""

    weights: Weights
    options: Options
    modes: tuple[str, ...]
    origin: Origin | None
    # If `weights` round activations or the KV cache to fp8: the same model without that rounding.
    unrounded: Weights | None = None
