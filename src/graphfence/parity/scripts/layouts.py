"""Lines the pieces that the ranks hold up with the reference's, without being told their layout.

Each function tries the layouts that the shapes allow, and returns the one that fits best. It
returns None if the shapes allow none, which is not the same as a difference.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from graphfence.parity.compare import relative_error
from graphfence.parity.scripts.samples import Sample, total
from graphfence.parity.scripts.series import Holder, distinct

# Where row `i` of the `n` that holder `h` has in call `c` goes, as keys to sort by.
_ORDERS: dict[str, Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, ...]]] = {
    "by call": lambda h, c, i, n: (c, h, i),
    "by rank": lambda h, c, i, n: (h, c, i),
    # As DistributedSampler deals out a batch.
    "interleaved": lambda h, c, i, n: (c, i, h),
    # A shard of a fused projection has its part of each section: gate and up, or Q, K and V.
    "two sections": lambda h, c, i, n: (c, 2 * i // n, h, i),
    "three sections": lambda h, c, i, n: (c, 3 * i // n, h, i),
}
# Rows in any other order are paired by distance, which takes time quadratic in their number.
_MAX_UNORDERED_ROWS = 16_384
_UNORDERED_COLUMNS = 64


@dataclass(frozen=True, slots=True)
class Piece:
    """What some ranks hold, beside the same part of the reference."""

    ranks: tuple[int, ...]
    actual: Tensor
    expected: Tensor


@dataclass(frozen=True, slots=True)
class Fit:
    """`order` and `dim` say how a split tensor was joined, and `call` which call this is about.

    `call` is -1 where the two runs number that call differently.
    """

    error: float
    pieces: tuple[Piece, ...]
    call: int = 0
    order: str | None = None
    dim: int | None = None
    unmatched_calls: tuple[int, ...] = ()


def best(*fits: Fit | None) -> Fit | None:
    return min(filter(None, fits), key=lambda fit: fit.error, default=None)


def first_beyond(fits: Sequence[Fit], tolerance: float) -> Fit:
    """The first that differs, or else the worst."""
    return next((f for f in fits if f.error > tolerance), None) or max(fits, key=lambda f: f.error)


def rank_by_rank(
    actual: Sequence[Holder], expected: Sequence[Holder], tolerance: float
) -> Fit | None:
    """For two runs on the same number of ranks, where each rank is compared with itself."""
    others = {holder.ranks: holder for holder in expected}
    pairs = [(holder, others[holder.ranks]) for holder in actual if holder.ranks in others]
    calls = max((min(len(one.samples), len(two.samples)) for one, two in pairs), default=0)
    fits = [
        _whole(
            [
                (one.ranks, one.samples[call], two.samples[call])
                for one, two in pairs
                if call < min(len(one.samples), len(two.samples))
            ],
            call,
        )
        for call in range(calls)
    ]
    return first_beyond(fits, tolerance) if fits else None


def whole_or_split(
    actual: Sequence[Holder],
    expected: Sequence[Holder],
    tolerance: float,
    only: Fit | None = None,
) -> Fit | None:
    """Each holder has the whole tensor, or a slice along one dimension.

    Calls are compared one by one where their numbers agree. Otherwise, and as a second try, a
    step's calls are joined too, as gradient accumulation splits a batch. With `only`, a tensor
    that is split along the same dimension as that fit must be in the same order.
    """
    expected = distinct(expected)
    counts = {len(holder.samples) for holder in (*actual, *expected)}
    by_call = None
    if len(counts) == 1:
        fits = []
        for call in range(min(counts)):
            ours, theirs = ([each.call(call) for each in side] for side in (actual, expected))
            if fit := _joined(ours, theirs, tolerance, only):
                fits.append(replace(fit, call=call))
        left_out = tuple(sorted(set(range(min(counts))) - {fit.call for fit in fits}))
        by_call = replace(first_beyond(fits, tolerance), unmatched_calls=left_out) if fits else None
        if counts == {1} or (by_call and (by_call.error <= tolerance or by_call.dim is None)):
            return by_call
    pooled = _joined(actual, expected, tolerance, only)
    return pooled if pooled and pooled.error <= tolerance else by_call or pooled


def partial_sums(holders: Sequence[Holder], mean: bool) -> Iterator[list[Holder]]:
    """Each way in which groups of holders could add up: all of them, or along a mesh's axis."""
    for count in range(1, len(holders)):
        for groups in _groupings(holders, count):
            if all(len({tuple(s.shape for s in each.samples) for each in g}) == 1 for g in groups):
                yield [_summed(group, 1 / len(group) if mean else 1) for group in groups]


def mean_or_sum(
    actual: Sequence[Holder], expected: Sequence[Holder], tolerance: float, replicas_add_up: bool
) -> Fit:
    """For scalars, such as a loss: a mean or a sum over the ranks, and over a step's calls."""
    ranks = tuple(rank for holder in actual for rank in holder.ranks)
    equal_calls = len({len(holder.samples) for holder in (*actual, *expected)}) == 1
    are_replicas = len(distinct(actual)) == 1
    if equal_calls and are_replicas and not replicas_add_up:
        readings = [(_mean, _by_call)]
    else:
        over_calls = [_by_call] * equal_calls + [_sum_of_calls, _mean_of_calls]
        readings = [(ranks, calls) for calls in over_calls for ranks in (_mean, _sum, _sum_once)]
    fits = []
    for over_ranks, over_calls_ in readings:
        ours, theirs = (over_ranks(side, over_calls_) for side in (actual, expected))
        # Rounding is in proportion to the terms, however much of them cancels.
        size = over_ranks([_absolute(holder) for holder in actual], over_calls_)
        size = torch.maximum(size.nan_to_num(posinf=0), theirs.abs())
        errors = torch.where(ours == theirs, 0, (ours - theirs).abs() / size).nan_to_num(math.inf)
        calls = [
            Fit(error.item(), (Piece(ranks, ours[call], theirs[call]),), call)
            for call, error in enumerate(errors)
        ]
        fits.append(first_beyond(calls, tolerance))
    # Where none fits, the plainest reading is the one to report.
    return next((fit for fit in fits if fit.error <= tolerance), fits[0])


def scalars(holder: Holder) -> Tensor:
    return torch.stack([sample.parts[0].double().reshape(()) for sample in holder.samples])


def _by_call(values: Tensor) -> Tensor:
    return values


def _sum_of_calls(values: Tensor) -> Tensor:
    return values.sum(0, keepdim=True)


def _mean_of_calls(values: Tensor) -> Tensor:
    return values.mean(0, keepdim=True)


def _sum(holders: Sequence[Holder], over_calls: Callable[[Tensor], Tensor]) -> Tensor:
    return torch.stack([over_calls(scalars(holder)) for holder in holders]).sum(0)


def _mean(holders: Sequence[Holder], over_calls: Callable[[Tensor], Tensor]) -> Tensor:
    return _sum(holders, over_calls) / len(holders)


def _sum_once(holders: Sequence[Holder], over_calls: Callable[[Tensor], Tensor]) -> Tensor:
    """The ranks of a tensor-parallel group hold replicas of one term."""
    return _sum(distinct(holders), over_calls)


def _absolute(holder: Holder) -> Holder:
    samples = (Sample(each.shape, (each.parts[0].double().abs(),)) for each in holder.samples)
    return replace(holder, samples=tuple(samples))


def _summed(group: Sequence[Holder], factor: float) -> Holder:
    calls = zip(*(holder.samples for holder in group), strict=True)
    ranks = tuple(rank for holder in group for rank in holder.ranks)
    return Holder(ranks, group[0].records, tuple(total(call).scaled(factor) for call in calls))


def _groupings(holders: Sequence[Holder], count: int) -> Iterator[list[Sequence[Holder]]]:
    """`count` equal groups, of neighbours or of every nth: the two axes of a device mesh."""
    size, rest = divmod(len(holders), count)
    if not rest:
        yield [holders[start : start + size] for start in range(0, len(holders), size)]
        if 1 < count < len(holders):
            yield [holders[start::count] for start in range(count)]


def _whole(pairs: Sequence[tuple[tuple[int, ...], Sample, Sample]], call: int = 0) -> Fit:
    pieces = (
        Piece(ranks, ours, theirs)
        for ranks, actual, expected in pairs
        for ours, theirs in zip(actual.parts, expected.parts, strict=False)
    )
    return Fit(max(ours.error(theirs) for _, ours, theirs in pairs), tuple(pieces), call)


def _joined(
    actual: Sequence[Holder], expected: Sequence[Holder], tolerance: float, only: Fit | None
) -> Fit | None:
    ours = [sample for holder in actual for sample in holder.samples]
    theirs = [sample for holder in expected for sample in holder.samples]
    shapes = {sample.shape for sample in (*ours, *theirs)}
    if len(shapes) == 1 and len(theirs) == 1 and len(ours) == len(actual):
        return _whole([(holder.ranks, holder.samples[0], theirs[0]) for holder in actual])
    if len(theirs) == 1 and theirs[0].is_whole and all(len(each.shape) == 1 for each in ours):
        # FSDP1 and ZeRO cut their shards from the flattened tensor.
        flat = Sample((math.prod(theirs[0].shape),), (theirs[0].parts[0].flatten(),))
        expected, theirs = [replace(expected[0], samples=(flat,))], [flat]
        shapes = {sample.shape for sample in (*ours, flat)}
    if len({len(shape) for shape in shapes}) > 1:
        return None
    found = None
    for dim in range(len(ours[0].shape)):
        others = {(*shape[:dim], *shape[dim + 1 :]) for shape in shapes}
        if len(others) == 1 and all(sample.has_every_row(dim) for sample in (*ours, *theirs)):
            order = only.order if only and only.dim == dim else None
            found = best(found, _split(actual, expected, dim, tolerance, order))
            if found and found.error <= tolerance:
                break
    return found


def _split(
    actual: Sequence[Holder],
    expected: Sequence[Holder],
    dim: int,
    tolerance: float,
    order: str | None,
) -> Fit | None:
    def length(holders: Sequence[Holder]) -> int:
        return sum(sample.shape[dim] for holder in holders for sample in holder.samples)

    rows = length(expected)
    if not rows or not length(actual) or length(actual) % rows:
        return None
    widths = (s.columns(dim) for holder in (*actual, *expected) for s in holder.samples)
    columns = min(filter(None, widths), default=None)
    shape = expected[0].samples[0].shape

    def shaped(matrix: Tensor) -> Tensor:
        """The error weighs rows, which must be the same rows as when the noise was measured."""
        if columns is not None:
            return matrix.squeeze(1)
        return matrix.reshape(rows, *shape[:dim], *shape[dim + 1 :]).movedim(0, dim)

    found = None
    for replicas in _groupings(actual, count=length(actual) // rows):
        if any(length(replica) != rows for replica in replicas):
            continue
        for name in [order] if order else _ORDERS:
            whole, _ = _in_order(expected, dim, columns, name)
            joined = [(replica, *_in_order(replica, dim, columns, name)) for replica in replicas]
            error = max(relative_error(shaped(matrix), shaped(whole)) for _, matrix, _ in joined)
            pieces = tuple(
                Piece(holder.ranks, matrix[held == index], whole[held == index])
                for replica, matrix, held in joined
                for index, holder in enumerate(replica)
            )
            found = best(found, Fit(error, pieces, order=name, dim=dim))
            if error <= tolerance:
                return found
        if not order and len(replicas[0]) > 1:
            error = max(_unordered_error(matrix, whole, tolerance) for _, matrix, _ in joined)
            if error <= tolerance:
                return Fit(error, (), dim=dim)
    return found


def _in_order(
    holders: Sequence[Holder], dim: int, columns: int | None, order: str
) -> tuple[Tensor, Tensor]:
    """All rows as one matrix, and for each row the index of its holder."""
    matrices, places = [], []
    for index, holder in enumerate(holders):
        for call, sample in enumerate(holder.samples):
            matrices.append(sample.matrix(dim, columns))
            row = torch.arange(sample.shape[dim])
            places.append(torch.stack([row * 0 + index, row * 0 + call, row, row * 0 + len(row)]))
    place = torch.cat(places, dim=1)
    permutation = torch.arange(place.shape[1])
    for key in reversed(_ORDERS[order](*place)):
        permutation = permutation[key[permutation].argsort(stable=True)]
    return torch.cat(matrices)[permutation], place[0][permutation]


def _unordered_error(actual: Tensor, expected: Tensor, tolerance: float) -> float:
    """The error when each row is paired with the nearest of the other side, both ways round."""
    rows, columns = expected.shape
    # Among many short rows, a wrong one would find a close neighbour by chance.
    is_telling = columns >= 4 or (rows <= 256 and tolerance <= 1e-3)
    if rows > _MAX_UNORDERED_ROWS or not is_telling:
        return math.inf

    def nearest(queries: Tensor, candidates: Tensor) -> Tensor:
        stride = math.ceil(columns / _UNORDERED_COLUMNS)
        ours, theirs = (
            each[:, ::stride].double().nan_to_num(0, 0, 0).clamp(-1e30, 1e30)
            for each in (queries, candidates)
        )
        return candidates[torch.cat([torch.cdist(c, theirs).argmin(1) for c in ours.split(1024)])]

    return max(
        relative_error(actual, nearest(actual, expected)),
        relative_error(nearest(expected, actual), expected),
    )
