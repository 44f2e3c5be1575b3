"""The shard plan: which heads, MLP columns and vocabulary rows each rank holds."""

from dataclasses import dataclass
from itertools import pairwise

from graphfence.errors import InputError


@dataclass(frozen=True, slots=True)
class Shard:
    """One rank's part. Neighbours may both hold a KV head that they share."""

    query: range
    kv: range
    mlp: range
    vocabulary: range
    # The columns that it holds of every expert.
    experts: range = range(0)


def split(count: int, ranks: int, unit: int = 1) -> list[range]:
    """Consecutive ranges that cover `count` and differ by at most one `unit`."""
    units, extra = divmod(count // unit, ranks)
    starts = [(rank * units + min(rank, extra)) * unit for rank in range(ranks)]
    return [range(start, stop) for start, stop in pairwise([*starts, count])]


def plan_shards(
    heads: int, kv_heads: int, mlp: int, vocabulary: int, ranks: int, chunk: int = 0
) -> list[Shard]:
    if ranks < 1:
        raise InputError(f"{ranks} ranks: use --ranks 1 or more")
    limit, what = min((heads, "attention heads"), (mlp, "MLP columns"), (vocabulary, "tokens"))
    if ranks > limit:
        raise InputError(
            f"{ranks} ranks, but this model has {limit} {what}: use --ranks {limit} or fewer"
        )
    group = heads // kv_heads
    return [
        Shard(query, range(query[0] // group, query[-1] // group + 1), inner, rows)
        for query, inner, rows in zip(
            split(heads, ranks), columns(mlp, ranks, chunk), columns(vocabulary, ranks), strict=True
        )
    ]


def columns(count: int, ranks: int, chunk: int = 0) -> list[range]:
    """With a `chunk`, as exact sums need, every range starts at a multiple of it."""
    if chunk:
        if ranks > (chunks := -(-count // chunk)):
            raise InputError(
                f"{ranks} ranks, but --exact cuts this model's MLP into {chunks} parts: "
                f"use --ranks {chunks} or fewer"
            )
        parts = split(chunks * chunk, ranks, chunk)
        return [range(part.start, min(part.stop, count)) for part in parts]
    # Rows of a multiple of 16 elements are what vector loads and tensor cores need.
    return split(count, ranks, 16 if count >= 16 * ranks else 1)
