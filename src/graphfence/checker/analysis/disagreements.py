"""Decides whether the calls of several ranks fit together, and words the findings if not."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from graphfence.checker.analysis.calls import NEW_GROUP, Call
from graphfence.checker.analysis.findings import Finding, Site
from graphfence.checker.analysis.phrases import name_ranks

# The remedy for each term of a call. The first term in which the ranks differ is used.
_REMEDIES = {
    "reduction": "pass the same reduction on every rank",
    "root": "name the same root on every rank, by its rank in the whole job",
    "dtype": "cast to the same dtype on every rank",
    "count": "pass the same number of tensors on every rank",
    "shape": "pass the same shape on every rank: exchange the sizes first, and pad to the largest",
    "message": "receive into a tensor of the size that is sent: send the size first if it varies",
    "members": "every rank must call new_group for every group, with the same list of ranks, also "
    "for one that it is not in; or else pass use_local_synchronization=True",
    "backend": "name the same backend for the group on every rank",
}


def differs(rank: int, calls: Mapping[int, Call]) -> bool:
    """Whether the call of `rank`, which came last, contradicts those that are there."""
    mine, first = calls[rank], next(iter(calls.values()))
    if (mine.form, mine.layout) != (first.form, first.layout):
        return True
    if mine.module and len(_modules(calls)) > 1:
        return True
    return bool(mine.sends) and any(
        _split(calls, rank, other) or _split(calls, other, rank) for other in calls
    )


def mismatch(calls: Mapping[int, Call]) -> Finding:
    rule, group = "rank-mismatch", _group(next(iter(calls.values())))
    if len({call.form for call in calls.values()}) > 1:
        message = f"the ranks of {group} disagree: {_who_does_what(calls)}"
        if all(call.name == NEW_GROUP for call in calls.values()):
            message = f"the ranks make different groups at one turn: {_who_does_what(calls)}"
        aspect, remedy = _difference(list(calls.values()))
    elif len(_modules(calls)) > 1:
        message = f"FSDP pairs different modules on the ranks of {group}: {_who_does_what(calls)}"
        aspect = "module"
        remedy = (
            "run the same sharded modules in the same order on every rank: draw a random choice of "
            "layers from one seed, or shard only a module that contains all the choices"
        )
    elif len({call.layout for call in calls.values()}) > 1:
        rule, aspect = "strided-buffer", "layout"
        message = f"the ranks of {group} order the same elements differently in memory"
        remedy = "pass tensor.contiguous() on every rank"
    else:
        message = next(filter(None, (_split(calls, a, b) for a in calls for b in calls)))
        aspect = "splits"
        remedy = "exchange the split sizes first, so that each rank expects what it is sent"
    return replace(_finding(rule, message, _sites(calls), calls, remedy), aspect=aspect)


def coalesced(sites: Sequence[Site]) -> Finding:
    """The finding for two different calls in one coalesced block, described by their sites."""
    first, second = (site.detail for site in sites)
    message = f"a coalesced block has {first} and {second}, and PyTorch runs both as {first}"
    remedy = "give each operation and reduction a block of its own"
    return _finding("rank-mismatch", message, tuple(sites), [sites[0].rank], remedy)


def unanswered(calls: Mapping[int, Call], missing: Collection[int]) -> Finding:
    message = f"{_who_does_what(calls)} had no counterpart on {name_ranks(missing)} by the end"
    remedy = "every rank of a group must launch the same collectives, and receive what it is sent"
    return _finding("rank-mismatch", message, _sites(calls), [*calls, *missing], remedy)


def cancelled(rank: int, call: Call) -> Finding:
    message = (
        f"the handle of this {call.name} is dropped with no wait, which cancels the message, and "
        "the ranks then hang"
    )
    remedy = "keep every handle, also each one of a batch, until its wait() has returned"
    return _finding("never-waited", message, _sites({rank: call}), [rank], remedy)


def deadlock(waits: Mapping[int, tuple[Call, tuple[int, ...]]], finished: set[int]) -> Finding:
    """`waits` has, for each blocked rank, its call and the ranks that have not entered that."""
    alike: dict[tuple[str, tuple[int, ...]], list[int]] = defaultdict(list)
    for rank, (call, missing) in sorted(waits.items()):
        alike[f"{call.name} on {_group(call)}", missing].append(rank)
    clauses = []
    for (what, missing), ranks in alike.items():
        if gone := finished.intersection(missing):
            why = f"which {name_ranks(gone)} ended without entering"
        elif missing:
            why = f"which {name_ranks(missing)} will never enter"
        else:
            why = "which a peer's stream holds behind another group's collective"
        clauses.append(f"{name_ranks(ranks)} blocked in {what}, {why}")
    calls = {rank: call for rank, (call, _) in waits.items()}
    absent = {rank for _, missing in waits.values() for rank in missing}
    remedy = "take the same branches on every rank, and visit groups and peers in the same order"
    if any(call.name == NEW_GROUP for call in calls.values()):
        remedy = "every rank must make every group, in the same order, also one that it is not in"
    return _finding("deadlock", "; ".join(clauses), _sites(calls), absent.union(calls), remedy)


def _difference(calls: Sequence[Call]) -> tuple[str, str]:
    """Returns the terms in which the calls differ, and the remedy for the first of them."""
    if len({call.name for call in calls} - {"send", "recv"}) > 1:
        remedy = "every rank of a group must launch the same collectives, in the same order"
        return "operation", remedy
    terms = [dict(call.terms) for call in calls]
    differing = [term for term in _REMEDIES if len({each.get(term) for each in terms}) > 1]
    remedy = _REMEDIES[differing[0]] if differing else "pass the same arguments on every rank"
    if calls[0].peer is None and len({call.location for call in calls}) > 1:
        remedy += "; if these lines are not meant to meet, a rank has skipped a call before"
    return " ".join(differing), remedy


def _split(calls: Mapping[int, Call], sender: int, receiver: int) -> str:
    members = calls[sender].members
    sent = calls[sender].sends[members.index(receiver)]
    expected = calls[receiver].recvs[members.index(sender)]
    if sent == expected:
        return ""
    return f"rank {sender} sends {sent} elements to rank {receiver}, which expects {expected}"


def _modules(calls: Mapping[int, Call]) -> set[str]:
    return {call.module for call in calls.values() if call.module}


def _group(call: Call) -> str:
    return f"group {call.group.partition('@')[0]}"


def _who_does_what(calls: Mapping[int, Call]) -> str:
    alike: dict[str, list[int]] = defaultdict(list)
    for rank, call in sorted(calls.items()):
        alike[call.described].append(rank)
    return "; ".join(f"{shown} on {name_ranks(ranks)}" for shown, ranks in alike.items())


def _sites(calls: Mapping[int, Call]) -> tuple[Site, ...]:
    alike: dict[object, list[int]] = defaultdict(list)
    for rank, call in sorted(calls.items()):
        alike[call.location, call.described, call.layout].append(rank)
    sites = []
    for ranks in alike.values():
        call = calls[ranks[0]]
        detail = f"{name_ranks(ranks)}: {call.described}{call.layout and f', {call.layout}'}"
        sites.append(Site("launch", call.location, ranks[0], call.lane, call.at, detail, call.name))
    return tuple(sites)


def _finding(
    rule: str, message: str, sites: tuple[Site, ...], ranks: Collection[int], remedy: str
) -> Finding:
    return Finding(rule, tuple(sorted(ranks)), (1,) * len(ranks), message, sites, remedy)
