"""Finds kernels that the capturing thread runs outside its CUDA graph capture.

CUDA records only what is enqueued on a capturing stream. A kernel that goes to any other stream
runs once, at capture time, and no replay repeats it. That is a fault if the graph reads its output.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graphfence.checker.analysis.accesses import Access, site_of
from graphfence.checker.analysis.events import Allocation
from graphfence.checker.analysis.findings import Finding

# These ops write the same values every time, so running them once is enough for a constant.
_CONSTANTS = frozenset(
    [
        *("fill_", "zero_", "zeros", "ones", "full", "arange", "linspace", "eye", "scalar_tensor"),
        *("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"),
    ]
)


@dataclass(slots=True, eq=False)
class _Escape:
    """One write that ran outside the capture."""

    write: Access
    is_constant: bool
    # The number of captured accesses when its tensor was freed. Later ones are to another tensor.
    freed_at: int | None = None


class Escapes:
    """Collects the escaped writes of one capture, and judges them when the capture ends."""

    def __init__(self) -> None:
        self._escapes: dict[Allocation, list[_Escape]] = {}

    def add(self, kernel: Sequence[Access]) -> None:
        """Records the accesses of one kernel that ran on a stream outside the capture."""
        reads = [access for access in kernel if _reads(access)]
        is_constant = all(map(self._reads_constant, reads)) and (
            bool(reads) or all(access.name in _CONSTANTS for access in kernel)
        )
        for access in kernel:
            if access.use.writes:
                escape = _Escape(access, is_constant=is_constant)
                self._escapes.setdefault(access.use.allocation, []).append(escape)

    def deallocate(self, allocation: Allocation, captured_so_far: int) -> None:
        for escape in self._escapes.get(allocation, ()):
            if escape.freed_at is None:
                escape.freed_at = captured_so_far

    def findings(self, captured: Sequence[Access], rank: int) -> Iterator[Finding]:
        """Yields a finding for each escaped write that the `captured` accesses depend on."""
        by_allocation: dict[Allocation, list[tuple[int, Access]]] = {}
        for index, access in enumerate(captured):
            if access.use.allocation in self._escapes:
                by_allocation.setdefault(access.use.allocation, []).append((index, access))
        for allocation, accesses in by_allocation.items():
            for escape in self._escapes[allocation]:
                if read := _dependent_read(escape, accesses):
                    yield _escaped(escape.write, read, rank)

    def _reads_constant(self, read: Access) -> bool:
        escapes = self._escapes.get(read.use.allocation, ())
        live = [escape for escape in escapes if escape.freed_at is None]
        return bool(live) and all(escape.is_constant for escape in live)


def _reads(access: Access) -> bool:
    return access.updates or not access.use.writes


def _dependent_read(escape: _Escape, captured: Sequence[tuple[int, Access]]) -> Access | None:
    """Returns the first captured read that gets other values than it would in eager."""
    region = escape.write.use.region
    overlapping = [
        access
        for index, access in captured
        if (escape.freed_at is None or index < escape.freed_at)
        and access.use.region.overlaps(region)
    ]
    if escape.is_constant and not any(access.use.writes for access in overlapping):
        return None
    for access in overlapping:
        if _reads(access):
            return access
        if access.use.region.covers(region):
            # The graph fills these bytes itself before it reads them.
            return None
    return None


def _escaped(write: Access, read: Access, rank: int) -> Finding:
    return Finding(
        rule="escapes-capture",
        ranks=(rank,),
        counts=(1,),
        message=f"the graph reads {write.use.label}, which {write.name} wrote on "
        f"{write.lane.name} outside the capture, so no replay computes it again",
        sites=(site_of("write", write, rank), site_of("read", read, rank)),
        help="launch the kernel on torch.cuda.current_stream() as it is at each call, or make its "
        "stream wait for the capturing stream first; compute a constant before the capture",
        buffer=write.use.buffer,
    )
