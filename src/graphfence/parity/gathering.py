"""Exchanges results between ranks as JSON, because `all_gather_object` would unpickle them."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist

from graphfence.codec import Codec
from graphfence.parity.results import NotRun, Outcome, Run

T = TypeVar("T")
CODEC = Codec([Outcome, Run, NotRun])


class Party(Protocol):
    """The ranks that make a comparison together."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather(self, own: bytes) -> list[bytes]: ...


@dataclass(frozen=True, slots=True)
class GroupParty:
    """Gathers through a user's process group, as the rank serving the store may have exited."""

    group: dist.ProcessGroup

    @property
    def rank(self) -> int:
        return self.group.rank()

    @property
    def size(self) -> int:
        return self.group.size()

    def gather(self, own: bytes) -> list[bytes]:
        lengths = [length for (length,) in self._gather([len(own)], torch.int64)]
        padded = self._gather(list(own.ljust(max(lengths))), torch.uint8)
        return [bytes(each[:length]) for each, length in zip(padded, lengths, strict=True)]

    def _gather(self, numbers: list[int], dtype: torch.dtype) -> list[list[int]]:
        device = "cpu" if "cpu" in dist.get_backend_config(self.group) else "cuda"
        own = torch.tensor(numbers, dtype=dtype, device=device)
        everyone = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(everyone, own, self.group)
        return [each.tolist() for each in everyone]


def gathered(own: T, party: Party) -> list[T]:
    """Returns every rank's value of `own`, which may hold numbers, text, tuples and outcomes."""
    if party.size == 1:
        return [own]
    return [CODEC.loads(each) for each in party.gather(CODEC.dumps(own).encode())]
