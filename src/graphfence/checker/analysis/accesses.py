"""What is remembered of an access, and of a collective until it is over."""

from dataclasses import dataclass
from itertools import product

from graphfence.checker.analysis.events import Launch, Use
from graphfence.checker.analysis.findings import Location, Site
from graphfence.checker.analysis.order import Lane


@dataclass(slots=True, eq=False)
class Flight:
    """A collective. `blamed` once it is party to a race: what else hits it has the same cause."""

    launch: Launch
    lane: Lane
    tick: int
    site: Site
    capture: int | None
    wait: Site | None = None
    waited_on_stream: bool = False
    blamed: bool = False
    cause: object = None


@dataclass(slots=True, eq=False)
class Access:
    """`freed` once the allocation is gone; `void` once the allocator vouches that it is over."""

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


def conflict(first: Use, second: Use) -> bool:
    return (first.writes or second.writes) and first.region.overlaps(second.region)


def share_bytes(first: Flight, second: Flight) -> bool:
    pairs = product(first.launch.uses, second.launch.uses)
    return any(one.space == other.space and conflict(one, other) for one, other in pairs)
