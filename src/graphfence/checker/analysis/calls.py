"""The records that a rank sends to the watcher, which compares the ranks of each group."""

from typing import NamedTuple

from graphfence.checker.analysis.findings import Finding, Location, Site

# The name of a Call that makes a group, which blocks like a collective and is not counted as one.
NEW_GROUP = "new_group"


class Call(NamedTuple):
    """One rank's launch of a collective. All ranks are numbered in the whole job.

    `form` is the text that all members must agree on, `terms` has its parts by name, and `layout`
    is the order of the dimensions in memory. `peer` is the other end of a send or recv, or None for
    any. `sends` and `recvs` are an all-to-all's element counts for each member. `after` has the
    tokens of this rank's earlier calls that are ahead of it on its stream. `module` is the module
    that FSDP launches it for.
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
    terms: tuple[tuple[str, str], ...] = ()
    module: str = ""

    @property
    def described(self) -> str:
        return f"{self.shown} for {self.module}" if self.module else self.shown


class Made(NamedTuple):
    """The rank calls new_group, whether or not it is a member of the new group.

    `group` is the default group, and the call's `members` are that group's ranks.
    """

    group: str
    call: Call


class Captured(NamedTuple):
    """The calls that each replay of a CUDA graph makes. No calls means that the graph is gone."""

    graph: int
    calls: tuple[Call, ...]


class Replayed(NamedTuple):
    graph: int
    token: int


class Stuck(NamedTuple):
    """No thread of the rank can go on. Each entry has the calls that one thread is blocked on."""

    threads: tuple[tuple[int, ...], ...]


class Dropped(NamedTuple):
    """The handle of this send or recv was dropped with no wait, which cancels it on Gloo."""

    token: int


class Left(NamedTuple):
    """The rank is destroying a group, and will launch nothing more on it."""

    group: str


class Ended(NamedTuple):
    """The program, or the checked block, is over. `error` is empty if it ran to its end."""

    error: str = ""


class Outlasting(NamedTuple):
    """The program goes on after the checked block, where these calls may find their peers."""

    tokens: tuple[int, ...]


class Used(NamedTuple):
    """New values in a copy were read. `path` stands for the call stack that wrote them."""

    path: int


class Unused(NamedTuple):
    """Such a copy was dropped unread. The finding stands unless a rank says `Used` for its path."""

    path: int | None
    finding: Finding


class Replicas(NamedTuple):
    """An optimizer's parameters before its first step, with the lines that broadcast them."""

    optimizer: int
    names: tuple[str, ...]
    claims: tuple[tuple[str, ...], ...]
    origins: tuple[Location | None, ...]
    at: float


class Stepped(NamedTuple):
    """Digests of those parameters right `after` a step, and `later`, before the next or at the end.

    `forwards` has the lines that used them before the step, and `forward_indices` each one's own.
    """

    optimizer: int
    step: int
    after: tuple[int, ...]
    later: tuple[int, ...]
    site: Site
    forwards: tuple[Location, ...] = ()
    forward_indices: tuple[int | None, ...] = ()


class Probed(NamedTuple):
    """The digest of the parameter with this index, between the given step and the next."""

    optimizer: int
    step: int
    parameter: int
    digest: int


Record = (
    Call
    | Made
    | Captured
    | Replayed
    | Stuck
    | Dropped
    | Left
    | Ended
    | Outlasting
    | Used
    | Unused
    | Replicas
    | Stepped
    | Probed
)
