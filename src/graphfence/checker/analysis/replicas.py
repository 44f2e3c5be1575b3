"""Decides which parameters are replicas of each other, and whether they agree after a step.

Each rank makes claims about a parameter, such as the DDP module or the broadcast that it belongs
to. Ranks that make the same claim hold replicas. Equal values alone are not enough, because shards
and pipeline stages may start from the same zeros, ones or seed.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple
from zlib import crc32

from graphfence.checker.analysis.calls import Probed, Replicas, Stepped
from graphfence.checker.analysis.findings import Finding, Site
from graphfence.checker.analysis.phrases import name_ranks

# How many steps are kept once all ranks have taken them, and how many for a rank that is behind.
STEPS_KEPT = 256
_STEPS_AWAITED = 4096
_NAMED = 3


class Parameter(NamedTuple):
    """A parameter before its first step. `digest` is a checksum of its dtype, shape and values.

    `declared` names the ranks that DDP or a DTensor replicates it on. `broadcast` names the launch
    that gave it its values, and `reduced` the one that summed its gradient. `is_split` means that
    the program marks it as a shard, or uses it as one.
    """

    name: str
    digest: int
    is_constant: bool = False
    in_norm: bool = False
    is_split: bool = False
    is_expert: bool = False
    declared: str = ""
    broadcast: str = ""
    reduced: str = ""


def claims(parameters: Sequence[Parameter], launched: Collection[str]) -> list[tuple[str, ...]]:
    """Returns each parameter's claims. `launched` names the collectives that the rank has used."""
    staged = "send" in launched or "recv" in launched
    routed = any(name.startswith("all_to_all") for name in launched)
    hides_experts = routed and not any(each.is_expert for each in parameters)
    # Tensor parallelism splits a model's matrices, and not its layer norms.
    cooperates = any(name.startswith(("all_", "reduce")) for name in launched)
    varied = [each.digest for each in parameters if not (each.is_constant or each.is_expert)]
    whole_model = crc32(repr(varied).encode())
    made = []
    for index, each in enumerate(parameters):
        grounds = [each.declared, each.reduced, "" if each.is_expert else each.broadcast]
        if not (staged or hides_experts or each.is_split or each.is_expert):
            if not each.is_constant or (each.in_norm and (cooperates or not varied)):
                grounds.append(f"{index} {each.name}")
            elif varied:
                # A constant is taken for a replica where all else in the model is one.
                grounds.append(f"{index} {each.name} of {whole_model}")
        made.append(tuple(f"{ground} = {each.digest}" for ground in grounds if ground))
    return made


@dataclass(slots=True)
class _Drift:
    """The parameters, by index, that differ at the earliest step at which any is known to."""

    stepped: Stepped
    rank: int
    began: Replicas
    names: dict[int, str] = field(default_factory=dict)
    ranks: set[int] = field(default_factory=set)


@dataclass(slots=True)
class _Claim:
    """The ranks that hold one replica, and for each recent step the ranks by their digests."""

    ranks: set[int] = field(default_factory=set)
    steps: dict[int, dict[tuple[int, int], set[int]]] = field(default_factory=dict)
    dropped_step: int = 0

    def trim(self) -> None:
        if len(self.steps) > STEPS_KEPT:
            oldest = next(iter(self.steps))
            is_complete = sum(map(len, self.steps[oldest].values())) >= len(self.ranks)
            if is_complete or len(self.steps) > _STEPS_AWAITED:
                del self.steps[oldest]
                self.dropped_step = oldest


class Drifts:
    """The watcher's side. Replicas that the program evens out before its next step are correct."""

    def __init__(self) -> None:
        self.lost_history = False
        self._began: dict[tuple[int, int], Replicas] = {}
        self._claims: dict[tuple[int, str], _Claim] = defaultdict(_Claim)
        self._drifts: dict[int, _Drift] = {}
        self._ever_drifted: dict[int, set[str]] = defaultdict(set)
        # For each optimizer and step, the index and digest of the parameter that each rank probed.
        self._probes: dict[int, dict[int, dict[int, tuple[int, int]]]] = defaultdict(dict)

    def add(self, rank: int, record: Replicas | Stepped | Probed) -> None:
        if isinstance(record, Replicas):
            self._began[rank, record.optimizer] = record
            for claim in chain.from_iterable(record.claims):
                self._claims[record.optimizer, claim].ranks.add(rank)
        elif isinstance(record, Probed):
            probes = self._probes[record.optimizer].setdefault(record.step, {})
            probes[rank] = record.parameter, record.digest
        # The optimizer may be older than the job.
        elif (began := self._began.get((rank, record.optimizer))) is not None:
            self._compare(rank, record, began)

    def findings(self) -> list[Finding]:
        return [
            replace(_drifted(drift), aspect=" ".join(sorted(self._ever_drifted[optimizer])))
            for optimizer, drift in self._drifts.items()
            if not self._is_evened_out(drift)
        ]

    def uncompared(self) -> tuple[str, ...]:
        """The names of the parameters that no other rank is known to hold a replica of."""
        names = (
            name
            for (_, optimizer), began in sorted(self._began.items(), key=lambda item: item[0])
            for name, claims in zip(began.names, began.claims, strict=True)
            if all(len(self._claims[optimizer, claim].ranks) < 2 for claim in claims)
        )
        return tuple(dict.fromkeys(names))

    def _compare(self, rank: int, stepped: Stepped, began: Replicas) -> None:
        for index, (after, later) in enumerate(zip(stepped.after, stepped.later, strict=True)):
            for name in began.claims[index]:
                claim = self._claims[stepped.optimizer, name]
                if stepped.step <= claim.dropped_step:
                    self.lost_history = True
                    continue
                by_digests = claim.steps.setdefault(stepped.step, {})
                alike = by_digests.setdefault((after, later), set())
                alike.add(rank)
                for (their_after, their_later), others in by_digests.items():
                    if after != their_after and later != their_later and others != {rank}:
                        self._note(rank, alike | others, stepped, index)
                claim.trim()

    def _note(self, rank: int, ranks: set[int], stepped: Stepped, index: int) -> None:
        began, drift = self._began[rank, stepped.optimizer], self._drifts.get(stepped.optimizer)
        self._ever_drifted[stepped.optimizer].add(began.names[index])
        if drift is None or stepped.step < drift.stepped.step:
            drift = self._drifts[stepped.optimizer] = _Drift(stepped, rank, began)
        if stepped.step == drift.stepped.step:
            drift.names[index] = began.names[index]
            drift.ranks |= ranks

    def _is_evened_out(self, drift: _Drift) -> bool:
        """Whether the ranks drift on purpose and come together again later, as in local SGD."""
        for step, probes in self._probes[drift.stepped.optimizer].items():
            if step > drift.stepped.step and drift.ranks <= probes.keys():
                (index, _), *others = {probes[rank] for rank in drift.ranks}
                if index in drift.names and not others:
                    return True
        return False


def _drifted(drift: _Drift) -> Finding:
    names = [name for _, name in sorted(drift.names.items())]
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    step = replace(drift.stepped.site, detail=f"step {drift.stepped.step}")
    start = drift.began.origins[min(drift.names)] or step.location
    sites = [Site("start", start, drift.rank, step.lane, drift.began.at, "equal"), step]
    indices = drift.stepped.forward_indices
    if indices and (index := indices[min(drift.names)]) is not None:
        line = drift.stepped.forwards[index]
        sites.insert(1, replace(step, role="use", location=line, detail=names[0], op=""))
    return Finding(
        "replica-drift",
        tuple(sorted(drift.ranks)),
        (1,) * len(drift.ranks),
        f"{', '.join(names[:_NAMED])}{more} began equal on {name_ranks(drift.ranks)}, and "
        f"differ{'s' * (len(names) == 1)} after step {drift.stepped.step}",
        tuple(sites),
        "reduce its gradient over these ranks before the step (under DDP, by calling the wrapper "
        "and not its .module), and give every rank the same clipping, learning rate and state",
    )
