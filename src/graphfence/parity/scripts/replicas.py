"""Finds copies that drift apart once the ranks draw their own random numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphfence.parity.scripts import layouts
from graphfence.parity.scripts.matching import Comparison, result_of
from graphfence.parity.scripts.series import Holder, Key, RecordedRun
from graphfence.parity.scripts.tolerances import TOO_NOISY, Tolerances


def drifting_replicas(
    run: RecordedRun, controlled: RecordedRun, tolerances: Tolerances
) -> Comparison:
    """Ranks whose copies of a parameter stay identical in `controlled` must agree in `run` too."""
    keys = controlled.series("initial", "gradient", "parameter")
    apart = _apart(controlled, keys)
    # Ranks that hold shards of one model also have to agree on the outputs that they all hold.
    if apart:
        keys += (outputs := controlled.series("output"))
        apart |= _apart(controlled, outputs)
    comparison = Comparison()
    for key in keys:
        tolerance = tolerances.of(key)
        for one, other in _pairs(run.holders(key)):
            if (key.owner, one.ranks, other.ranks) not in apart and tolerance < TOO_NOISY:
                fit = layouts.rank_by_rank([other], [replace(one, ranks=other.ranks)], tolerance)
                if fit and not one.equals(other):
                    comparison.results.append(result_of(key, [other], fit, tolerance))
    return comparison


def _apart(run: RecordedRun, keys: Sequence[Key]) -> set[tuple[object, ...]]:
    """Each owner, with each two holders whose values of it are not identical throughout."""
    return {
        (key.owner, one.ranks, other.ranks)
        for key in keys
        for one, other in _pairs(run.holders(key))
        if not one.equals(other)
    }


def _pairs(holders: Sequence[Holder]) -> Iterator[tuple[Holder, Holder]]:
    return ((one, other) for at, other in enumerate(holders) for one in holders[:at])
