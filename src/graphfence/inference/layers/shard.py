"""One rank's place in a tensor-parallel model, from which each layer works out its own share."""

from dataclasses import dataclass
from typing import NamedTuple

from graphfence.distributed.plan import split


class ExactChunks(NamedTuple):
    """How `--exact` cuts the sums that span ranks. The cuts never depend on the rank count.

    A chunk of columns is summed in floating point, and the chunks are then added as integers.
    """

    # The columns in a chunk of an MLP or an expert.
    mlp: int
    # The most columns in a chunk of a head, or None if a whole head is one chunk.
    head_limit: int | None

    def of_head(self, head_dim: int) -> int:
        """The longest chunk that divides a head evenly, so that none spans two ranks."""
        longest = min(head_dim, self.head_limit or head_dim)
        return next(chunk for chunk in range(longest, 0, -1) if head_dim % chunk == 0)


class RankLimit(NamedTuple):
    """The most ranks that can share a layer, and the reason to give a user who asks for more."""

    ranks: int
    reason: str


@dataclass(frozen=True, slots=True)
class Shard:
    """Rank `rank` of `ranks`. No size has to be divisible by the number of ranks."""

    rank: int
    ranks: int
    # This rank's rows of the embedding and of the output head.
    vocabulary: range
    exact: ExactChunks | None = None

    def heads(self, count: int) -> range:
        """This rank's share of `count` heads."""
        return split(count, self.ranks)[self.rank]

    def mlp_columns(self, count: int) -> range:
        """This rank's share of an MLP's `count` inner columns. With `--exact`, whole chunks."""
        if self.exact is None:
            return aligned_split(count, self.ranks)[self.rank]
        chunk = self.exact.mlp
        part = split(-(-count // chunk) * chunk, self.ranks, unit=chunk)[self.rank]
        return range(part.start, min(part.stop, count))


def aligned_split(count: int, ranks: int) -> list[range]:
    """Splits at multiples of 16 elements where it can, as vector loads and tensor cores need."""
    return split(count, ranks, unit=16 if count >= 16 * ranks else 1)
