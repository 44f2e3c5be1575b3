"""The events that describe what a rank does. The analysis sees nothing else.

Every event happens on a thread. If it also names a stream, the thread only enqueued the work there.
Threads and streams are named by strings, and the part after a `#` only makes a name unique.
"""

from typing import NamedTuple

from graphfence.checker.analysis.findings import UNKNOWN, Buffer, Location
from graphfence.checker.analysis.regions import Region

# A device, whose memory is known by address, or one storage in host memory.
Space = str | int
# One allocation, by where it starts.
Allocation = tuple[Space, int]


def shown(lane: str) -> str:
    """Returns the name of a thread or stream as reports show it."""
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
    """An op or a kernel. It is `guarded` if PyTorch itself calls record_stream for its tensors."""

    thread: str
    stream: str | None
    name: str
    uses: tuple[Use, ...]
    guarded: bool = False


class Launch(NamedTuple):
    """The launch of a collective. A later `Wait` refers to it by `token`.

    With a `backend` it runs on a lane of its own, which starts after what the thread or stream has
    done so far. Without one it runs in order on `stream`.

    `owed` is what the program must do afterwards: `nothing`, `order` something after it, or `wait`
    for this very collective. A launch that `drains` its `queue` runs after all earlier launches in
    that queue, whatever their lanes. Ranks pair the launches on one `channel` by their count. A
    launch that `spoils` its buffers leaves undefined values in them.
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
    """The next launch fills a copy, which `op` made from `originals` at the copy's location."""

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
    """The thread, or the stream, waits for the launch with this token."""

    thread: str
    stream: str | None
    token: int
    location: Location


class Release(NamedTuple):
    """Stores what the lane has done so far in a token, for a later `Acquire`.

    A CUDA event keeps only its latest record, and a lock accumulates all of them.
    """

    thread: str
    stream: str | None
    token: int


class Acquire(NamedTuple):
    """Orders the lane after the token's releases. With `is_lock`, the thread now holds a lock."""

    thread: str
    stream: str | None
    token: int
    is_lock: bool = False


class Forget(NamedTuple):
    """Nothing can acquire or wait for this token any more."""

    token: int


class Start(NamedTuple):
    """A thread or a callback begins, after everything that was released into `token`."""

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
    """An allocation is freed. The thread and line are known only if a CUDA graph uses it."""

    space: Space
    base: int
    thread: str = ""
    location: Location = UNKNOWN


class RecordStream(NamedTuple):
    """The allocator will not reuse the block until `stream` has passed the point of its free."""

    use: Use
    stream: str


class Resize(NamedTuple):
    """A storage releases its memory, even though tensors may still refer to it."""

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
    """A host value that `op` used during a capture has changed since."""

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
    """Accesses have gone unseen until now, or will from here on."""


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
