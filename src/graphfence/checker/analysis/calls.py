"""What a rank tells the watcher, so that the ranks of each group can be compared."""

from typing import NamedTuple

from graphfence.checker.analysis.findings import Location

# The name of a Call that makes a group, which blocks like a collective and is not counted as one.
NEW_GROUP = "new_group"


class Call(NamedTuple):
    """One rank's launch of a collective. Ranks are global.

    `form` is the text that all members must agree on, and `layout` the order of the dimensions in
    memory. `peer` is the other end of a send or recv (None: any). `sends` and `recvs` are an
    all-to-all's elements for each member. `after` has the tokens of the rank's earlier calls that
    its stream holds this one behind.
    """

    token: int
    group: str
    members: tuple[int, ...]
    name: str
    form: str
    shown: str
    location: Location
    lane: str
    at: float
    layout: str = ""
    peer: int | None = None
    tag: int = 0
    sends: tuple[int, ...] = ()
    recvs: tuple[int, ...] = ()
    after: tuple[int, ...] = ()


class Captured(NamedTuple):
    """The calls that each replay of a CUDA graph makes. None of them: the graph is gone."""

    graph: int
    calls: tuple[Call, ...]


class Replayed(NamedTuple):
    graph: int
    token: int


class Stuck(NamedTuple):
    """No thread of the rank can go on. Each entry has the calls that one thread is blocked on."""

    threads: tuple[tuple[int, ...], ...]


class Left(NamedTuple):
    """The rank is destroying a group, and will launch nothing more on it."""

    group: str


class Ended(NamedTuple):
    """The program, or the checked block, is over. `error` is empty if it ran to its end."""

    error: str = ""


Record = Call | Captured | Replayed | Stuck | Left | Ended
