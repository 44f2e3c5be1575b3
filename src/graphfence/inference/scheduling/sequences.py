"""The scheduler's record of a request, while it waits and while it runs."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from graphfence.inference.scheduling.request import Request

Owner = TypeVar("Owner", bound=Hashable)


@dataclass(slots=True, eq=False)
class Sequence(Generic[Owner]):
    """The part that survives preemption. `owner` is the caller's own handle for the request."""

    owner: Owner
    request: Request
    # The prompt, and then the new tokens that have reached the host.
    tokens: list[int]
    # The length at which it ends.
    end: int
    # While this is true the whole prompt must be computed, so the prefix cache is not used.
    needs_prompt_logits: bool
    # The hashes of its full pages, computed on demand.
    hashes: list[bytes] = field(default_factory=list)
    # Whether its keys are rotated by longrope's frequencies for long sequences.
    long_rope: bool = False


@dataclass(slots=True, eq=False)
class RecurrentState:
    """A running sequence's entries in the pool of recurrent states: see `StateTables`."""

    entry: int
    # The snapshot from which it starts, until its first chunk is planned. Otherwise 0.
    source: int
    # The numbers of pages after which its prompt should leave a snapshot, the most useful first.
    wanted: list[int]
    # By length: the entries of the snapshots that decodes will write, or have written unconfirmed.
    pending: dict[int, int] = field(default_factory=dict)
    # The number of pages before the latest snapshot that its decodes have published.
    answer_end: int = 0


@dataclass(slots=True, eq=False)
class RunningSequence(Generic[Owner]):
    """A sequence from its admission until it ends or is preempted. Then it is not `live`."""

    sequence: Sequence[Owner]
    slot: int
    # Its pages in each page table, with 0 for those that have left the sliding window.
    tables: list[list[int]]
    # How many of its tokens it found in the prefix cache.
    reused: int
    # How many of its tokens will be in the KV cache once every planned step has run.
    planned: int
    # How many of its pages have been offered to the prefix cache.
    hashed_pages: int
    # Whether its prefill is fully planned.
    decodes: bool = False
    # Tokens that are planned and have not reached the host. This and `planned` count every draft
    # in flight as accepted.
    unconfirmed: int = 0
    live: bool = True
    # How many of its tokens are known to be in the draft model's cache.
    drafted: int = 0
    # Whether its last step drafted.
    drafts: bool = False
    # None unless the model has recurrent layers.
    state: RecurrentState | None = None

    @property
    def pages(self) -> list[int]:
        return self.tables[0]
