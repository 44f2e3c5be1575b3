"""Kernels that run outside a capture, as events, with no GPU."""

import pytest

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.detector import Detector
from graphfence.checker.analysis.findings import UNKNOWN, Location
from graphfence.checker.analysis.regions import Region

X, Y, Z = 1000, 2000, 3000


def kernel(stream, name, reads=(), writes=(), thread="main", size=64):
    place = Location(f"{stream} {name}", 1)
    uses = tuple(
        ev.Use("cuda", base, 64, Region(base, base + size, size), written, "a tensor", place)
        for bases, written in ((reads, False), (writes, True))
        for base in bases
    )
    return ev.Op(thread, stream, name, uses)


def findings(*events):
    detector = Detector(0)
    begin = ev.BeginCapture(1, "capture", by_hand=True, thread="main")
    for event in (begin, *events, ev.EndCapture(1, UNKNOWN)):
        detector.feed(event)
    return list(detector.ledger.findings.values())


ESCAPED = kernel("default", "mul", [X], [Y])
READ = kernel("capture", "add", [Y], [Z])
FAULTS = {
    "read afterwards": [ESCAPED, READ],
    "read before, for the next replay": [READ, kernel("default", "add_", [], [Y])],
    "freed after the read": [ESCAPED, READ, ev.Deallocate("cuda", Y)],
    "partly overwritten": [ESCAPED, kernel("capture", "zero_", [], [Y], size=8), READ],
    "random numbers": [kernel("default", "normal_", [], [Y]), READ],
    "an accumulator's reset": [
        kernel("default", "zero_", [], [Y]),
        kernel("capture", "add_", [X], [Y]),
    ],
    "a collective": [
        ev.Launch("main", "default", 7, "all_reduce", ESCAPED.uses[1:], UNKNOWN, None, "nothing"),
        READ,
    ],
}
CLEAN = {
    "a forked stream": [
        *(ev.Release("main", "capture", 5), ev.Acquire("main", "default", 5), ESCAPED),
        *(ev.Release("main", "default", 6), ev.Acquire("main", "capture", 6), READ),
    ],
    "another thread": [ESCAPED._replace(thread="loader"), READ],
    "not read": [ESCAPED, kernel("capture", "add", [X], [Z])],
    "overwritten first": [ESCAPED, kernel("capture", "copy_", [X], [Y]), READ],
    "another tensor at the address": [ESCAPED, ev.Deallocate("cuda", Y), READ],
    "a constant": [kernel("default", "arange", [], [X]), ESCAPED, READ],
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_kernel_outside_the_capture_whose_output_the_graph_reads_is_found(name):
    (finding,) = findings(*FAULTS[name])
    assert finding.rule == "escapes-capture"
    lanes = [(site.role, site.lane) for site in finding.sites]
    assert lanes == [("write", "default"), ("read", "capture")]


@pytest.mark.parametrize("name", CLEAN)
def test_other_work_beside_a_capture_is_clean(name):
    assert findings(*CLEAN[name]) == []
