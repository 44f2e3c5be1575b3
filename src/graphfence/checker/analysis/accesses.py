"""What the detector remembers of an access, and of a collective until it is over."""

from dataclasses import dataclass
from itertools import product

from graphfence.checker.analysis.events import Launch, Use
from graphfence.checker.analysis.findings import Location, Site
from graphfence.checker.analysis.order import Lane

# The in-place ops whose result does not depend on the values that they replace.
_OVERWRITES = frozenset(
    f"{prefix}{name}_"
    for prefix in ("", "_foreach_")
    for name in (
        *("copy", "fill", "zero", "masked_fill", "index_fill", "index_copy", "index_put", "put"),
        *("scatter", "normal", "uniform", "random", "bernoulli", "exponential", "geometric"),
    )
)


@dataclass(slots=True, eq=False)
class Flight:
    """A collective that has been launched.

    It is `blamed` once it is part of a race, and whatever else hits it is then taken to have the
    same cause. `causes` has the keys of the findings that name it, which get its wait added.
    """

    launch: Launch
    lane: Lane
    tick: int
    site: Site
    capture: int | None
    wait: Site | None = None
    waited_on_stream: bool = False
    blamed: bool = False
    is_reported: bool = False
    causes: tuple[object, ...] = ()


@dataclass(slots=True, eq=False)
class Access:
    """One read or write, at a tick of its lane.

    It is `freed` once its allocation is gone, `void` once the allocator guarantees that it is over,
    and `raced` once a later access has been found to race with it.
    """

    use: Use
    name: str
    lane: Lane
    tick: int
    at: float
    flight: Flight | None = None
    guarded: bool = False
    replay: Location | None = None
    freed: bool = False
    void: bool = False
    raced: bool = False

    @property
    def updates(self) -> bool:
        """Whether it is a write that reads the bytes first."""
        if self.flight is not None:
            return self.use.writes and self.name in ("all_reduce", "reduce")
        in_place = self.name.endswith("_") and "::" not in self.name
        return self.use.writes and in_place and self.name not in _OVERWRITES


def site_of(role: str, access: Access, rank: int) -> Site:
    return Site(role, access.use.location, rank, access.lane.name, access.at, op=access.name)


def conflict(first: Use, second: Use) -> bool:
    return (first.writes or second.writes) and first.region.overlaps(second.region)


def share_bytes(first: Flight, second: Flight) -> bool:
    pairs = product(first.launch.uses, second.launch.uses)
    return any(one.space == other.space and conflict(one, other) for one, other in pairs)
