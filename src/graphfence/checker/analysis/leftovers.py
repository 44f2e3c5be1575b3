"""Reads of what Gloo's reduce leaves in the buffers of the ranks that are not its root."""

from graphfence.checker.analysis.accesses import Access, Flight, site_of
from graphfence.checker.analysis.events import Allocation, Use
from graphfence.checker.analysis.findings import Finding


class Leftovers:
    """Watches those buffers. An in-place update, such as a division, does not count as a read."""

    def __init__(self) -> None:
        self.watched: dict[Allocation, list[tuple[Use, Flight]]] = {}

    def leave(self, flight: Flight) -> None:
        for use in flight.launch.uses:
            self.watched.setdefault(use.allocation, []).append((use, flight))

    def touch(self, access: Access) -> Finding | None:
        use = access.use
        reads = not use.writes or (access.flight is not None and access.updates)
        left = self.watched.get(use.allocation, [])
        hit = [each for each in left if each[0].region.overlaps(use.region)]
        if not hit or (access.updates and not reads):
            return None
        left[:] = [each for each in left if each not in hit]
        if not left:
            del self.watched[use.allocation]
        buffer, flight = hit[0]
        # Before the wait it is a race, and reported as one.
        if not reads or not access.lane.knows(flight.lane.slot, flight.tick):
            return None
        rank = flight.site.rank
        return Finding(
            "reduce-leftover",
            (rank,),
            (1,),
            f"{buffer.label} is read off the root of a reduce, where Gloo leaves a partial result",
            (flight.site, site_of("read", access, rank)),
            "reduce a clone to keep this rank's own values, or all_reduce to get the result here",
        )
