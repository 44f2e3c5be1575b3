"""Everything that a rank does, as far as the analysis is concerned.

An event happens on a thread. Where it names a stream, the thread only enqueued it there. Threads
and streams are named by strings, unique up to their end; what follows a `#` is never shown.
"""

from typing import NamedTuple

from graphfence.checker.analysis.findings import UNKNOWN, Buffer, Location
from graphfence.checker.analysis.regions import Region

# A device, whose memory is known by address, or one storage in host memory.
Space = str | int
# One allocation, by where it starts.
Allocation = tuple[Space, int]


def shown(lane: str) -> str:
    return lane.partition("#")[0]


class Use(NamedTuple):
    """A read or write of `region`, which lies in the allocation [base, base + size)."""

    space: Space
    base: int
    size: int
    region: Region
    writes: bool
    label: str
    location: Location

    @property
    def allocation(self) -> Allocation:
        return self.space, self.base

    @property
    def whole(self) -> Region:
        return Region(self.base, self.base + self.size, self.size)

    @property
    def buffer(self) -> Buffer:
        return Buffer(self.space, self.region.start, self.region.end, self.label)


class Op(NamedTuple):
    """An op or kernel. `guarded`: PyTorch itself tells the allocator of this stream."""

    thread: str
    stream: str | None
    name: str
    uses: tuple[Use, ...]
    guarded: bool = False


class Launch(NamedTuple):
    """A collective, whose end releases `token`.

    With a `backend` it runs on a lane of its own, which starts where the thread or stream stands.
    Without, it runs in order on `stream`. `owed` says what the program owes it: nothing, any
    order after it, or a wait on this very collective. A launch that `drains` its `queue` runs
    after all the earlier ones that name it, whatever their lanes. Launches on one `channel` are
    paired with other ranks' by count. One that `spoils` its buffers leaves them undefined.
    """

    thread: str
    stream: str | None
    token: int
    name: str
    uses: tuple[Use, ...]
    location: Location
    backend: str | None
    owed: str = "order"
    guarded: bool = False
    queue: str | None = None
    drains: bool = True
    channel: str | None = None
    spoils: bool = False


class Copied(NamedTuple):
    """The next launch fills a copy, which `op` made of other memory at the use's location."""

    op: str
    copy: Use
    originals: tuple[Allocation, ...]


class Gathering(NamedTuple):
    """DTensor begins to redistribute this shard, for a view or an in-place op."""

    shard: Allocation


class Gathered(NamedTuple):
    """The redistribution is over. `op` gets `copy` in place of the shard, if a copy was made."""

    thread: str
    op: str
    shard: Allocation
    copy: Use | None


class Wait(NamedTuple):
    thread: str
    stream: str | None
    token: int
    location: Location


class Release(NamedTuple):
    """Leaves the lane's past in a token. A CUDA event holds only the latest; a lock, all."""

    thread: str
    stream: str | None
    token: int


class Acquire(NamedTuple):
    """`is_lock`: the token is a plain lock's, which the thread holds until it releases it."""

    thread: str
    stream: str | None
    token: int
    is_lock: bool = False


class Forget(NamedTuple):
    """Nothing can acquire or wait for this token any more."""

    token: int


class Start(NamedTuple):
    """A thread or a callback begins, after the past that is in `token`."""

    thread: str
    token: int


class Exit(NamedTuple):
    thread: str


class Synchronize(NamedTuple):
    """The thread blocks until these streams are idle."""

    thread: str
    streams: tuple[str, ...]


class Allocate(NamedTuple):
    """The caching allocator hands out `base` from the pool of `stream`."""

    space: Space
    base: int
    stream: str


class Deallocate(NamedTuple):
    """Who frees it is only known for memory that a CUDA graph uses."""

    space: Space
    base: int
    thread: str = ""
    location: Location = UNKNOWN


class RecordStream(NamedTuple):
    """The allocator will not reuse the block until `stream` has passed the point of its free."""

    use: Use
    stream: str


class Resize(NamedTuple):
    """A storage gives up its memory, whoever still holds a tensor of it."""

    thread: str
    stream: str | None
    use: Use


class Rebind(NamedTuple):
    """A parameter whose memory a CUDA graph uses is given other memory of the same shape."""

    thread: str
    old: Use
    new: Use


class BeginCapture(NamedTuple):
    """`thread` begins to capture a CUDA graph on `stream`.

    `by_hand` is false for CUDA graph trees, which keep track of their graphs' addresses themselves.
    """

    graph: int
    stream: str
    by_hand: bool = False
    thread: str = ""


class Frozen(NamedTuple):
    """A capture has taken the value of this host tensor."""

    space: Space


class Outdated(NamedTuple):
    """A value that `op` took from the host, or from a tensor there, is no longer the host's."""

    graph: int
    op: str
    what: str
    location: Location
    space: Space | None = None


class EndCapture(NamedTuple):
    graph: int
    location: Location


class Replay(NamedTuple):
    thread: str
    stream: str
    graph: int
    token: int
    location: Location


class DropGraph(NamedTuple):
    graph: int


class Gap(NamedTuple):
    """Accesses go unreported from here on, or have until now."""


Event = (
    Op
    | Launch
    | Wait
    | Release
    | Acquire
    | Forget
    | Start
    | Exit
    | Synchronize
    | Allocate
    | Deallocate
    | RecordStream
    | Resize
    | BeginCapture
    | EndCapture
    | Replay
    | DropGraph
    | Copied
    | Gathering
    | Gathered
    | Rebind
    | Frozen
    | Outdated
    | Gap
)
