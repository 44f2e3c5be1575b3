"""What a gated delta net's ops take beside its projections, and the rules for its state.

For each token and value head, with `q` and `k` of unit length and `S` the head's memory:

    S = decay * S
    update = strength * (v - k @ S)
    S = S + outer(k, update)
    output = q @ S / sqrt(key size)

Adjacent rows of a batch that have the same slot are consecutive tokens of one sequence.

A chunk of a prompt leaves the memory at its own end. Decodes may be drafts that are rejected later,
so they leave the memory as it was before the first of them, and only record their updates. The next
step replays those that lie before its own first position. So nothing ever has to be undone.

If an entry's position does not fit the step's, the output is NaN, so that the request fails.
"""

from typing import NamedTuple

from torch import Tensor

# What is added to the sum of a query's or a key's squares before it is scaled to unit length.
LENGTH_EPS = 1e-6


def ring_width(key_size: int, value_size: int) -> int:
    return 3 * key_size + 2 * value_size + 1


class DeltaNetWeights(NamedTuple):
    # [channels, 1, taps]: for the queries, the keys and the values, as they are projected.
    convolution: Tensor
    # float32 [heads]. The decay is `exp(-exp(log_rates) * softplus(its logit + step_bias))`.
    log_rates: Tensor
    step_bias: Tensor
    # [value size]: the weight of the RMS norm of each head's output.
    head_norm: Tensor


class DeltaNetState(NamedTuple):
    """A pool of entries, each of which is a running sequence's state or a snapshot of one."""

    # float32 [entries, heads, key size, value size]
    memory: Tensor
    # int32 [entries, heads]: how many tokens the memory has taken in.
    lengths: Tensor
    # float32 [entries, heads, ring, `ring_width`]. The row at `position % ring` has a recent
    # token's query, key and value before the convolution. For a decode, its `k`, `update` and
    # `decay` follow. The ring has a row for each tap and for each draft.
    inputs: Tensor
    # int32 [slots, 1 + snapshots, 2]. A slot's first pair is its entry, and the entry from which
    # its chunk starts. Each other pair is a length, and the entry that takes a snapshot when the
    # sequence reaches that length. Snapshots are at the ends of pages, and entry 0 stands for none.
    table: Tensor


class DeltaNetHeads(NamedTuple):
    """Value head `h` uses key head `(h + skipped) // group`: a shard may begin inside a group."""

    group: int
    skipped: int
