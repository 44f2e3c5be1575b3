"""Which parameters are replicas of each other, and whether they still agree after a step.

Each rank makes claims for a parameter. Ranks that make the same claim hold replicas. Equal values
alone do not make one, since shards and pipeline stages start from the same zeros, ones or seed.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from zlib import crc32

from graphfence.checker.analysis.calls import Replicas, Stepped
from graphfence.checker.analysis.findings import Finding, Site
from graphfence.checker.analysis.phrases import name_ranks

# How far one rank may be ahead of another, and still be compared with it.
STEPS_KEPT = 256
_NAMED = 3


class Parameter(NamedTuple):
    """A parameter before its first step. `digest` stands for its type, shape and values.

    `declared` names the ranks that DDP or a DTensor replicates it on, and `broadcast` the launch
    that gave it its values, or `reduced` the one that summed its gradient. `is_split` if the
    program says or shows that it is a shard.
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
    """`launched` has the names of the collectives that the rank has used so far."""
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
    """What differs at the earliest step at which anything is known to."""

    stepped: Stepped
    rank: int
    began: Replicas
    names: dict[int, str] = field(default_factory=dict)
    ranks: set[int] = field(default_factory=set)


class Drifts:
    """The watcher's side. Replicas that the program evens out before its next step are sound."""

    def __init__(self) -> None:
        self._began: dict[tuple[int, int], Replicas] = {}
        self._first: dict[tuple[int, str], dict[int, tuple[int, int, int]]] = {}
        self._drifts: dict[int, _Drift] = {}

    def add(self, rank: int, record: Replicas | Stepped) -> None:
        if isinstance(record, Replicas):
            self._began[rank, record.optimizer] = record
            return
        # The optimizer may be older than the job.
        if (began := self._began.get((rank, record.optimizer))) is None:
            return
        for index, (after, later) in enumerate(zip(record.after, record.later, strict=True)):
            for claim in began.claims[index]:
                steps = self._first.setdefault((record.optimizer, claim), {})
                other, *theirs = steps.setdefault(record.step, (rank, after, later))
                if len(steps) > STEPS_KEPT:
                    del steps[next(iter(steps))]
                if other != rank and after != theirs[0] and later != theirs[1]:
                    self._note(rank, other, record, began, index)

    def findings(self) -> list[Finding]:
        return [_drifted(drift) for drift in self._drifts.values()]

    def _note(self, rank: int, other: int, stepped: Stepped, began: Replicas, index: int) -> None:
        drift = self._drifts.get(stepped.optimizer)
        if drift is None or stepped.step < drift.stepped.step:
            drift = self._drifts[stepped.optimizer] = _Drift(stepped, rank, began)
        if stepped.step == drift.stepped.step:
            drift.names[index] = began.names[index]
            drift.ranks |= {rank, other}


def _drifted(drift: _Drift) -> Finding:
    names = [name for _, name in sorted(drift.names.items())]
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    step = replace(drift.stepped.site, detail=f"step {drift.stepped.step}")
    start = drift.began.origins[min(drift.names)] or step.location
    return Finding(
        "replica-drift",
        tuple(sorted(drift.ranks)),
        (1,) * len(drift.ranks),
        f"{', '.join(names[:_NAMED])}{more} began equal on {name_ranks(drift.ranks)}, and "
        f"differ{'s' * (len(names) == 1)} after step {drift.stepped.step}",
        (Site("start", start, drift.rank, step.lane, drift.began.at, "equal"), step),
        "reduce its gradient over these ranks before the step, and give every rank the same "
        "clipping, learning rate and optimizer state",
    )
