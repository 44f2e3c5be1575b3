"""Faults in the buffers that a collective is given, which show at its launch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphfence.checker.analysis.events import Launch, Use
from graphfence.checker.analysis.findings import Finding, Site

# For each collective that may work in place, whether the part of a whole that is the rank's own
# is its input, as in a gather, or its output.
_LISTED = {"all_gather": True, "gather": True, "reduce_scatter": False, "scatter": False}
_JOINED = {
    "all_gather_into_tensor": True,
    "gather_into_tensor": True,
    "reduce_scatter_tensor": False,
}


def overlap(launch: Launch, position: int, size: int, site: Site) -> Finding | None:
    """`position` is the rank's place in a group of `size`. Inputs come first in the uses."""
    legal = set(_in_place(launch, position, size))
    for pair in _shared(launch.uses):
        if pair not in legal:
            first, second = (launch.uses[index] for index in pair)
            return _overlapping(launch.name, first, second, (site,))
    return None


def overlap_in_batch(launches: Sequence[Launch], site: Site) -> Finding | None:
    """The operations of one batch run side by side, in a single kernel."""
    owned = [(launch, use) for launch in launches for use in launch.uses]
    for pair in _shared([use for _, use in owned]):
        (one, first), (other, second) = (owned[index] for index in pair)
        if one is not other:
            sites = (replace(site, location=each.location, op=each.name) for each in (one, other))
            name = f"this batch of {one.name} and {other.name}"
            return _overlapping(name, first, second, tuple(sites))
    return None


def expanded(label: str, site: Site) -> Finding:
    message = f"the output {label} of {site.op} is expanded, so its elements share memory"
    remedy = "make the output with torch.empty or repeat, not with expand"
    return Finding("overlapping-buffers", (site.rank,), (1,), message, (site,), remedy)


def hidden_write(launch: Launch, op: str, argument: str, given: Use, site: Site) -> Finding | None:
    """`given` is an argument of the custom op around the launch, and read-only by its schema."""
    if not any(use.writes and _share(use, given) for use in launch.uses):
        return None
    return Finding(
        "hidden-write",
        (site.rank,),
        (1,),
        f"{launch.name} writes {given.label}, the argument `{argument}` of {op}, whose schema "
        "calls it read-only",
        (site, replace(site, role="call", location=given.location, op=op)),
        f'launch on a clone, or declare the write: mutates_args=["{argument}"], which is '
        f"`Tensor(a!) {argument}` in a schema",
    )


def _share(first: Use, second: Use) -> bool:
    return first.space == second.space and first.region.overlaps(second.region)


def _shared(uses: Sequence[Use]) -> Iterator[tuple[int, int]]:
    """The pairs that share a byte which one of them writes, lower index first."""
    reaching: dict[object, list[int]] = {}
    for index, use in sorted(enumerate(uses), key=lambda each: each[1].region.start):
        near = [i for i in reaching.get(use.space, ()) if uses[i].region.end > use.region.start]
        for other in near:
            if (use.writes or uses[other].writes) and _share(use, uses[other]):
                yield min(index, other), max(index, other)
        reaching[use.space] = [*near, index]


def _in_place(launch: Launch, position: int, size: int) -> Iterator[tuple[int, int]]:
    """The pairs of an input and an output where one is exactly the rank's part of the whole."""
    uses, name = launch.uses, launch.name
    reads = [index for index, use in enumerate(uses) if not use.writes]
    writes = [index for index, use in enumerate(uses) if use.writes]
    if name in _JOINED:
        for pair in zip(reads, writes, strict=False):
            part, whole = (uses[i].region for i in (pair if _JOINED[name] else pair[::-1]))
            if not part.steps and part.start == whole.start + position * part.run:
                yield pair
        return
    if name in _LISTED:
        parts, wholes = (reads, writes) if _LISTED[name] else (writes, reads)
        own = wholes[position * len(parts) :] if len(wholes) == size * len(parts) else []
    elif name == "all_to_all":
        parts, own = reads[position : position + 1], writes[position:]
    else:
        return
    for one, other in zip(parts, own, strict=False):
        if uses[one].region == uses[other].region:
            yield min(one, other), max(one, other)
            if name == "scatter":
                # The root's part stays as it is, so the others may be sent the same tensor.
                yield from ((index, one) for index in reads)


def _overlapping(name: str, first: Use, second: Use, sites: tuple[Site, ...]) -> Finding:
    if first.writes and second.writes:
        message = f"two outputs of {name} share memory: {first.label} and {second.label}"
        remedy = "give each output a tensor of its own: `[tensor] * n` is one tensor n times"
    else:
        read, written = (second, first) if first.writes else (first, second)
        message = f"the output {written.label} of {name} overlaps its input {read.label}"
        remedy = "give the output a buffer of its own"
        if name in _LISTED or name in _JOINED:
            remedy += ", or work in place on exactly this rank's part of the whole"
    return Finding("overlapping-buffers", (sites[0].rank,), (1,), message, sites, remedy)
