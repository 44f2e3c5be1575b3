"""Gives a rule, a message and a remedy to each fault that the detector finds within one rank."""

from graphfence.checker.analysis.accesses import Access, Flight
from graphfence.checker.analysis.events import Use
from graphfence.checker.analysis.findings import Finding, Site

_FENCE = 'compile with backend="graphfence"'


def race(earlier: Access, later: Access, rank: int) -> tuple[Finding, Flight | None] | None:
    """The finding for two unordered accesses, and the collective that it blames, if any."""
    if earlier.flight is not None and not earlier.flight.waited_on_stream:
        return _in_flight(earlier.flight, earlier.use, later, rank), earlier.flight
    if earlier.lane.is_stream or later.lane.is_stream:
        return _between_streams(earlier, later, rank), None
    if later.flight is not None:
        return _in_flight(later.flight, later.use, earlier, rank), later.flight
    # Two threads that share a tensor, with no collective near, are not this checker's business.
    return None


def _in_flight(flight: Flight, owned: Use, access: Access, rank: int) -> Finding:
    launch = flight.launch
    sites = (flight.site, *_sites(access, rank))
    if not access.use.writes:
        rule, message = "use-before-wait", f"{launch.name} still owns {owned.label}"
        remedy = "wait for the collective before this read"
        if launch.owed == "wait":
            remedy = f"use the tensor that wait_tensor returns for this output, or {_FENCE}"
    elif access.use.location.scratch and not owned.writes:
        rule = "write-in-flight"
        message = f"the compiler reused {owned.label} while {launch.name} still reads it"
        remedy = (
            "the source is correct, and Inductor's buffer reuse is at fault: wait on the "
            f"collective's own output in the same graph, or {_FENCE}"
        )
    else:
        rule = "write-in-flight"
        verb = "writes" if owned.writes else "reads"
        message = f"{owned.label} is overwritten while {launch.name} still {verb} it"
        remedy = "wait for the collective before this write, or give it a buffer of its own"
        if access.use.location.scratch:
            remedy = f"the compiler reused an output that had no wait yet: add one, or {_FENCE}"
    if access.flight is None and access.lane.name != flight.site.lane and flight.wait is not None:
        remedy = f"the wait is on {flight.wait.lane}: order this access after it"
    return Finding(rule, (rank,), (1,), message, sites, remedy, owned.buffer)


def _between_streams(earlier: Access, later: Access, rank: int) -> Finding:
    first, second = earlier.lane.name, later.lane.name
    verb = "writes" if earlier.use.writes else "reads"
    message = f"nothing orders {second} after {first}, which {verb} {earlier.use.label}"
    remedy = "call wait_stream or wait_event on the second stream before its access"
    if earlier.freed:
        message = f"{second} reuses the memory of {earlier.use.label} while {first} {verb} it"
        remedy = "call record_stream on the tensor before it is freed, or wait for that stream"
    elif not later.lane.is_stream:
        remedy = "synchronize with the stream, or an event on it, before the host's access"
    sites = (*_sites(earlier, rank), *_sites(later, rank))
    return Finding("stream-race", (rank,), (1,), message, sites, remedy, earlier.use.buffer)


def _sites(access: Access, rank: int) -> tuple[Site, ...]:
    role = "write" if access.use.writes else "read"
    lane = access.lane.name
    detail = f"on {lane}" if access.lane.is_stream else ""
    site = Site(role, access.use.location, rank, lane, access.at, detail, access.name)
    if access.replay is None:
        return (site,)
    return site, Site("replay", access.replay, rank, lane, access.at)


def freed(flight: Flight, owned: Use, free: Site) -> Finding:
    return Finding(
        "free-in-flight",
        (free.rank,),
        (1,),
        f"the storage of {owned.label} is released while {flight.launch.name} still uses it",
        (flight.site, free),
        "wait for the collective before its storage is resized or replaced",
        owned.buffer,
    )


def never_waited(launch: Site, owed: str, count: int) -> Finding:
    message = f"nothing waits for this {launch.op}"
    remedy = "keep the handle, and call its wait() before the buffers are used or dropped"
    if owed == "wait":
        remedy = "pass the output to wait_tensor or call its wait(), or drop the collective"
    return Finding("never-waited", (launch.rank,), (count,), message, (launch,), remedy)


def crosses_capture(flight: Flight, *others: Site) -> Finding:
    inside = "is launched inside a CUDA graph capture, and not waited for inside it"
    outside = "is launched outside the CUDA graph capture that waits for it"
    return Finding(
        "crosses-capture",
        (flight.site.rank,),
        (1,),
        f"{flight.launch.name} {outside if flight.capture is None else inside}",
        (flight.site, *others),
        f"put the launch and its wait in one capture, with no graph break between, or {_FENCE}",
    )


def strided(name: str, label: str, launch: Site) -> Finding:
    return Finding(
        "strided-buffer",
        (launch.rank,),
        (1,),
        f"{name} treats {label} as contiguous",
        (launch,),
        "pass tensor.contiguous(), and copy the result back into the view",
    )
