"""A sequence as the scheduler knows it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from graphfence.inference.scheduling.request import Request

Owner = TypeVar("Owner", bound=Hashable)


@dataclass(slots=True, eq=False)
class Sequence(Generic[Owner]):
    owner: Owner
    request: Request
    # The prompt, and the new tokens that are confirmed.
    tokens: list[int]
    # The length at which it ends.
    end: int
    # While its prompt's logits are wanted, no page of it comes from the cache.
    unscored: bool
    # Of its full pages, as far as they have been needed.
    names: list[bytes] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class RunningSequence(Generic[Owner]):
    """A sequence from its admission until it ends or is preempted. Then it is not `live`."""

    sequence: Sequence[Owner]
    slot: int
    # Its pages in each table, and 0 for those that a window has passed.
    tables: list[list[int]]
    # The tokens that it found in the cache, and those that are there once all planned steps ran.
    reused: int
    planned: int
    published: int
    decodes: bool = False
    # While drafted steps are in flight, this and `planned` count every draft as kept.
    unconfirmed: int = 0
    live: bool = True
    # The tokens that the draft model is known to have, and whether the seat's last step drafted.
    drafted: int = 0
    drafts: bool = False

    @property
    def pages(self) -> list[int]:
        return self.tables[0]
