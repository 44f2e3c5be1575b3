"""Sorts the records of a run into series: one tensor's samples, by rank and by call."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from graphfence.parity.scripts.records import Kind, RankRecording, Record
from graphfence.parity.scripts.samples import Sample, total

_PARAMETER_KINDS = ("initial", "gradient", "parameter")
_TITLES = {
    "initial": "{owner} before its first step",
    "input": "the input of {owner}",
    "layer": "the output of {owner}",
    "output": "the output{path} of {owner}",
    "reduced": "the output{path} of {owner} after its all-reduce",
    "loss": "the loss",
    "gradient": "the gradient of {owner}",
    "parameter": "{owner} after the step",
    "update": "the step's change to {owner}",
}


class Key(NamedTuple):
    kind: Kind
    step: int
    owner: str
    path: str = ""
    with_grad: bool = False

    @property
    def title(self) -> str:
        return _TITLES[self.kind].format(owner=self.owner, path=self.path)

    @property
    def module(self) -> str:
        """The module that returned the tensor, or that holds the parameter."""
        if self.kind in (*_PARAMETER_KINDS, "update"):
            return self.owner.rpartition(".")[0]
        return "" if self.kind == "loss" else self.owner


@dataclass(frozen=True, slots=True)
class Holder:
    """One rank's samples of a tensor, by call. The ranks of a DTensor's shards are one holder."""

    ranks: tuple[int, ...]
    records: tuple[Record, ...]
    samples: tuple[Sample, ...]

    def call(self, index: int) -> "Holder":
        return Holder(self.ranks, (self.records[index],), (self.samples[index],))

    def first_calls(self, count: int) -> "Holder":
        return Holder(self.ranks, self.records[:count], self.samples[:count])

    def equals(self, other: "Holder") -> bool:
        same_calls = len(self.samples) == len(other.samples)
        return same_calls and all(map(Sample.equals, self.samples, other.samples))


def distinct(holders: Sequence[Holder]) -> list[Holder]:
    """Leaves out exact replicas."""
    return [each for at, each in enumerate(holders) if not any(map(each.equals, holders[:at]))]


class RecordedRun:
    """With a `reference`, parameters take the name that it has for the same initial values."""

    def __init__(
        self, ranks: Sequence[RankRecording], reference: "RecordedRun | None" = None
    ) -> None:
        self.summaries = [rank.summary for rank in ranks]
        self._entries: dict[Key, list[tuple[int, Record, Sample]]] = defaultdict(list)
        self._names_by_digest: dict[str, set[str]] = defaultdict(set)
        for rank, recording in enumerate(ranks):
            digests = {
                record.owner: _digest(sample)
                for record, sample in recording.entries
                if record.kind == "initial" and not record.shard_set
            }
            for name, digest in digests.items():
                self._names_by_digest[digest].add(name)
            renamed = _renamed(digests, reference._names_by_digest) if reference else {}
            for record, sample in recording.entries:
                owner = record.owner
                if record.kind in _PARAMETER_KINDS:
                    owner = renamed.get(owner, owner)
                key = Key(record.kind, record.step, owner, record.path, record.with_grad)
                self._entries[key].append((rank, record, sample))

    @property
    def size(self) -> int:
        return len(self.summaries)

    @property
    def steps(self) -> int:
        return max(summary.steps for summary in self.summaries)

    def series(self, *kinds: Kind) -> list[Key]:
        keys = [key for key in self._entries if key.kind in kinds]
        stepped = [key for key in self._entries if key.kind == "parameter" and "update" in kinds]
        return keys + [key._replace(kind="update") for key in stepped]

    def is_truncated(self, key: Key) -> bool:
        """Whether the script made calls in this step that were not recorded."""
        return key.kind not in (*_PARAMETER_KINDS, "update") and any(
            (key.step, key.owner) in each.truncated or (each.stopped and key.step == each.steps)
            for each in self.summaries
        )

    def was_communicated(self, holder: Holder) -> bool:
        times = self.summaries[holder.ranks[0]].communicated
        return all(record.time in times for record in holder.records)

    def holders(self, key: Key) -> list[Holder]:
        if key.kind == "update":
            return self._updates(key)
        # A rank's samples, or a DTensor's, in the order of their calls.
        groups: dict[object, dict[int, dict[object, tuple[Record, Sample]]]] = {}
        for rank, record, sample in self._entries.get(key, ()):
            calls = groups.setdefault(record.shard_set or rank, {}).setdefault(rank, {})
            # Of several all-reduces of one output, the last counts. An inner module may run often.
            calls[record.time if key.kind == "layer" else record.call] = record, sample
        return [_holder(by_rank) for by_rank in groups.values()]

    def _updates(self, key: Key) -> list[Holder]:
        previous = key._replace(kind="parameter", step=key.step - 1)
        before = self.holders(previous if key.step else key._replace(kind="initial"))
        earlier = {holder.ranks: holder.samples[0] for holder in before}
        return [
            replace(holder, samples=(holder.samples[0].combined(old, torch.sub),))
            for holder in self.holders(key._replace(kind="parameter"))
            if (old := earlier.get(holder.ranks)) and old.shape == holder.samples[0].shape
        ]


def _holder(by_rank: Mapping[int, Mapping[object, tuple[Record, Sample]]]) -> Holder:
    calls = [sorted(each.values(), key=lambda pair: pair[0].time) for each in by_rank.values()]
    samples = [_added([sample for _, sample in shards]) for shards in zip(*calls, strict=False)]
    records = [record for record, _ in calls[0][: len(samples)]]
    return Holder(tuple(by_rank), tuple(records), tuple(samples))


def _added(shards: Sequence[Sample]) -> Sample:
    if any(shard.shape != shards[0].shape for shard in shards):
        return shards[0]
    whole, dtype = total(shards), shards[0].parts[0].dtype
    return Sample(whole.shape, tuple(part.to(dtype) for part in whole.parts))


def _digest(sample: Sample) -> str:
    """Empty for a constant tensor, such as a new bias, whose values do not identify it."""
    values = sample.parts[0].flatten()
    if not len(values) or (values == values[0]).all():
        return ""
    return hashlib.sha1(values.double().numpy().tobytes() + repr(sample.shape).encode()).hexdigest()


def _renamed(digests: Mapping[str, str], known: Mapping[str, set[str]]) -> dict[str, str]:
    """A pipeline stage, or a rank with some of the experts, numbers its layers from 0 again."""
    found = {
        name: next(iter(known[digest]))
        for name, digest in digests.items()
        if digest and len(known.get(digest, ())) == 1
    }
    moves = dict(_differing_prefixes(old, new) for old, new in found.items() if old != new)
    for name in (name for name, digest in digests.items() if not digest):
        if prefix := next((old for old in moves if name.startswith(f"{old}.")), None):
            found[name] = moves[prefix] + name.removeprefix(prefix)
        elif any(name.startswith(old.rpartition(".")[0] + ".") for old in moves):
            # Its siblings have moved, and nothing says where to.
            found[name] = f"{name} of a renumbered layer"
    return found


def _differing_prefixes(old: str, new: str) -> tuple[str, str]:
    one, other = old.split("."), new.split(".")
    while min(len(one), len(other)) > 1 and one[-1] == other[-1]:
        del one[-1], other[-1]
    return ".".join(one), ".".join(other)
