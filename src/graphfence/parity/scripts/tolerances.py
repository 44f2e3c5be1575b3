"""How far each of a script's tensors may be from the reference."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from graphfence.parity.compare import is_half, is_inexact, tolerance_for
from graphfence.parity.scripts.layouts import rank_by_rank
from graphfence.parity.scripts.series import Key, RecordedRun

# With a tolerance this wide, not even a factor of two would show.
TOO_NOISY = 0.5
# A small step hides inside a parameter's tolerance, so the change is compared too. Adam amplifies
# the rounding of gradients near zero, so only a gross difference in it counts.
_UPDATE_TOLERANCE = 0.2


@dataclass(frozen=True, slots=True)
class Tolerances:
    """With no `noise` measured, these are the tightest that the dtype can have."""

    reference: RecordedRun
    noise: Mapping[Key, float] = field(default_factory=dict)
    # The worst noise among outputs, among gradients and among parameters, by step.
    worst: Mapping[tuple[str, int], float] = field(default_factory=dict)
    # The noise could not be measured, so the dtype's tolerance has to leave room for it.
    dtype_alone: bool = False

    @property
    def dtype(self) -> torch.dtype:
        dtypes = (getattr(torch, summary.dtype) for summary in self.reference.summaries)
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)

    def of(self, key: Key) -> float:
        dtype, own = self.dtype, self.noise.get(key, 0.0)
        tolerance = tolerance_for(dtype, None if self.dtype_alone else own, loosest=math.inf)
        # In 16 bits one small tensor is one sample of the rounding, and may be a lucky one.
        if is_half(dtype) or key not in self.noise:
            worst = self.worst.get((_family(key), key.step), 0.0)
            tolerance = max(tolerance, tolerance_for(dtype, worst))
        if key.kind == "update":
            return max(tolerance, _UPDATE_TOLERANCE, self._rounding_of_update(key))
        return tolerance

    def _rounding_of_update(self, key: Key) -> float:
        """A change is only known to within the rounding of the parameter that it was added to."""
        parameters = self.reference.holders(key._replace(kind="parameter"))
        ratios = [0.0]
        for after, change in zip(parameters, self.reference.holders(key), strict=False):
            values, size = after.samples[0].parts[0], change.samples[0].parts[0].norm().item()
            if not size:
                return math.inf
            if is_inexact(values):
                ratios.append(
                    2 * torch.finfo(values.dtype).eps * values.double().norm().item() / size
                )
        return max(ratios)


def measure_noise(reference: RecordedRun, perturbed: RecordedRun) -> Tolerances:
    noise: dict[Key, float] = {}
    worst: dict[tuple[str, int], float] = {}
    dtype = Tolerances(reference).dtype
    for key in reference.series("initial", "output", "loss", "gradient", "parameter", "update"):
        if fit := rank_by_rank(perturbed.holders(key), reference.holders(key), math.inf):
            noise[key] = fit.error
            if tolerance_for(dtype, fit.error, loosest=math.inf) == tolerance_for(dtype, fit.error):
                group = _family(key), key.step
                worst[group] = max(worst.get(group, 0.0), fit.error)
    return Tolerances(reference, noise, worst)


def _family(key: Key) -> str:
    return "output" if key.kind in ("input", "layer", "reduced", "loss") else key.kind
