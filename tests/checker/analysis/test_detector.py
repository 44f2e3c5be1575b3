"""The detector against a brute-force closure of happens-before, on random runs."""

import cProfile
import gc
import pstats
import random
import tracemalloc
from dataclasses import dataclass
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.detector import Detector
from graphfence.checker.analysis.findings import Location
from graphfence.checker.analysis.regions import Region
from graphfence.checker.tracing.tracer import Tracer

SIZE = 8
STREAMS = ["s0", "s1", "s2"]
KINDS = ["op", "wait", "acquire"] * 2 + ["launch", "release", "sync", "start", "exit"]


def use(space, start, end, writes, line=0):
    region = Region(start, end, end - start)
    return ev.Use(space, 0, SIZE, region, writes, "bytes", Location("run", line))


@dataclass
class Step:
    """A node of the graph. `watched`: it is on a stream, or is a collective."""

    past: frozenset
    uses: tuple = ()
    watched: bool = False


class Run:
    """Makes random events, and beside them the whole graph of what comes before what."""

    def __init__(self, choose):
        self.choose, self.events, self.steps = choose, [], []
        self.last = {"main": frozenset(), **dict.fromkeys(STREAMS, frozenset())}
        self.threads, self.tokens, self.flights, self.queues = ["main"], {}, [], {}

    def step(self, lane, *pasts, uses=(), watched=False):
        past = self.last.get(lane, frozenset()).union(*pasts)
        self.steps.append(Step(past, uses, watched))
        self.last[lane] = past | {len(self.steps) - 1}
        return self.last[lane]

    def grow(self):
        choose, number = self.choose, len(self.steps)
        thread, stream = choose.choice(self.threads), choose.choice([None, None, *STREAMS])
        lane, host = stream or thread, self.last[thread]
        start = choose.randrange(SIZE)
        end = choose.choice([SIZE, choose.randint(start + 1, SIZE)])
        start = choose.choice([start, start, 0])
        uses = (use(choose.randrange(3), start, end, choose.random() < 0.4, number),)
        place = uses[0].location
        match choose.choice(KINDS):
            case "op":
                self.events.append(ev.Op(thread, stream, "op", uses))
                self.step(lane, host, uses=uses, watched=stream is not None)
            case "launch":
                backend, queue = (None, "nccl") if stream else ("gloo", "gloo")
                drains = stream is not None or choose.random() < 0.2
                self.events.append(
                    ev.Launch(
                        thread, stream, number, "all_reduce", uses, place, backend,
                        queue=queue, drains=drains,
                    )
                )  # fmt: skip
                queued = self.queues.setdefault(queue, [])
                own = stream or f"gloo#{number}"
                past = self.step(own, host, *queued * drains, uses=uses, watched=True)
                queued.append(past)
                self.flights.append((number, past))
            case "wait" if self.flights:
                token, past = choose.choice(self.flights)
                self.events.append(ev.Wait(thread, stream, token, place))
                self.step(lane, host, past)
            case "release":
                # Tokens of streams are CUDA events, which hold only their latest record.
                token = -choose.randint(1, 2) - 2 * (stream is not None)
                self.events.append(ev.Release(thread, stream, token))
                kept = frozenset() if stream else self.tokens.get(token, frozenset())
                self.tokens[token] = kept | self.step(lane, host)
            case "acquire" if self.tokens:
                token = choose.choice(sorted(self.tokens))
                self.events.append(ev.Acquire(thread, stream, token))
                self.step(lane, host, self.tokens[token])
            case "sync" if stream:
                self.events.append(ev.Synchronize(thread, (stream,)))
                self.step(thread, self.last[stream])
            case "start":
                child = f"thread#{number}"
                self.events += [ev.Release(thread, None, number), ev.Start(child, number)]
                self.threads.append(child)
                self.step(child, host)
            case "exit" if thread != "main":
                self.events += [ev.Release(thread, None, number), ev.Exit(thread)]
                self.threads.remove(thread)
                self.tokens[number] = self.step(thread)

    def unordered_conflicts(self):
        accesses = [(number, step) for number, step in enumerate(self.steps) if step.uses]
        for (first, earlier), (second, later) in combinations(accesses, 2):
            (a,), (b,) = earlier.uses, later.uses
            shared = set(range(*a.region[:2])) & set(range(*b.region[:2]))
            if a.space == b.space and shared and (a.writes or b.writes) and first not in later.past:
                yield first, second, earlier.watched or later.watched


@settings(max_examples=600)
@given(st.integers(0, 2**32))
def test_the_first_race_is_found_at_once_and_nothing_before_it(seed):
    """A step that two plain threads race on is left out, and so is a race until late in the run."""
    run, found = Run(random.Random(seed)), []
    detector, length = Detector(0, found.append), seed % 120
    while not found and len(run.steps) < 200:
        fed, before = len(run.events), _snapshot(run)
        run.grow()
        conflicts = list(run.unordered_conflicts())
        races = {(first, second) for first, second, watched in conflicts if watched}
        if conflicts and (not races or len(run.steps) < length):
            vars(run).update(before)
            continue
        for event in run.events[fed:]:
            detector.feed(event)
        assert bool(found) == bool(races)
    for finding in found:
        lines = [site.location.line for site in finding.sites if site.role != "wait"]
        assert tuple(sorted(lines)) in races


def _snapshot(run):
    queues = {name: list(queued) for name, queued in run.queues.items()}
    flat = {name: value.copy() for name, value in vars(run).items() if name != "choose"}
    return flat | {"queues": queues}


def steady_work(detector, first, steps):
    """Each step has a collective, a short thread, a CUDA event and a host buffer of its own."""
    place = Location("run", 1)
    for step in range(first, first + steps):
        token, thread, fresh = 4 * step, f"thread#{step}", (use(step, 0, SIZE, True),)
        for event in (
            ev.Launch("main", None, token, "sum", fresh, place, "gloo", queue="0", drains=False),
            ev.Release("main", None, token + 1),
            ev.Start(thread, token + 1),
            ev.Wait(thread, None, token, place),
            ev.Op(thread, None, "op", (*fresh, use(-1, 0, 4, True))),
            ev.Release(thread, None, token + 2),
            ev.Exit(thread),
            ev.Acquire("main", None, token + 2),
            ev.Op("main", "s0", "op", (use("cuda", 0, 4, True),)),
            ev.Release("main", "s0", token + 3),
            ev.Acquire("main", None, token + 3),
            ev.Deallocate(step, 0),
            *(ev.Forget(token + offset) for offset in range(4)),
        ):  # fmt: skip
            detector.feed(event)


def test_memory_is_flat_in_the_length_of_the_run():
    detector, sizes = Detector(0), []
    tracemalloc.start()
    try:
        for first, steps in ((0, 9000), (9000, 3000)):
            steady_work(detector, first, steps)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert not detector.ledger.findings
    assert sizes[1] - sizes[0] < 20_000


def test_a_device_is_synchronized_without_its_neighbour():
    detector = Detector(0)
    for device in ("cuda:0", "cuda:1"):
        detector.feed(ev.Op("main", f"{device} side", "fill", (use(device, 0, 4, True),)))
    detector.feed(ev.Synchronize("main", ("cuda:0 side",)))
    for device in ("cuda:0", "cuda:1"):
        detector.feed(ev.Op("main", f"{device} default", "sum", (use(device, 0, 4, False, 1),)))
    (finding,) = detector.ledger.findings.values()
    assert [site.lane for site in finding.sites] == ["cuda:1 side", "cuda:1 default"]


def test_history_that_is_dropped_for_its_size_is_owned_up_to():
    detector = Detector(0)
    for start in range(2000):
        region = Region(start, start + 1, 1)
        access = ev.Use("cuda", 0, 2000, region, True, "a byte", Location("run", 1))
        detector.feed(ev.Op("main", "s0", "fill", (access,)))
    assert not detector.lost_history
    detector.feed(ev.Op("main", "s1", "fill", (access._replace(region=Region(0, 1, 1)),)))
    assert detector.lost_history


def launches_on_rows(detector, rows, wait=False):
    place = Location("run", 1)
    for token, row in enumerate(rows):
        region = Region(row, row + 1, 1)
        uses = (ev.Use(1, 0, 100_000, region, True, "a row", place),)
        detector.feed(ev.Launch("main", None, token, "sum", uses, place, "gloo"))
        if wait:
            detector.feed(ev.Wait("main", None, token, place))
        yield uses[0]._replace(writes=False, location=Location("run", 2))


def test_the_oldest_of_many_collectives_in_flight_on_one_buffer_is_remembered():
    detector = Detector(0)
    first, *_ = launches_on_rows(detector, range(5000))
    detector.feed(ev.Op("main", None, "mul", (first,)))
    assert [finding.rule for finding in detector.ledger.findings.values()] == ["use-before-wait"]
    assert not detector.lost_history


def test_dropped_history_that_could_hide_a_race_leaves_no_verdict():
    tracer = Tracer(0, print, print)
    first, *_ = launches_on_rows(tracer.detector, range(5000), wait=True)
    tracer.emit(ev.Op("main", None, "mul", (first,)))
    assert tracer.report().verdict == "clean"
    tracer.emit(ev.Op("other thread", None, "mul", (first,)))
    assert tracer.report().verdict == "incomplete"


@pytest.mark.parametrize("distinct", [False, True], ids=["one view", "a view each"])
def test_the_work_for_unwaited_collectives_is_linear(distinct):
    def calls(count):
        detector, profile = Detector(0), cProfile.Profile()
        with profile:
            for read in launches_on_rows(detector, range(count) if distinct else [0] * count):
                detector.feed(ev.Op("main", None, "add", (read,)))
            detector.finish()
        return pstats.Stats(profile).total_calls

    assert calls(400) < 11 * calls(40)


def test_with_a_baseline_a_missing_edge_hides_no_other_race():
    detector = Detector(0)
    detector.ledger.keeps_followers = True
    for stream, start, line in (("s0", 0, 1), ("s0", 4, 2), ("s1", 0, 3), ("s1", 4, 4)):
        detector.feed(ev.Op("main", stream, "fill", (use("cuda", start, start + 4, True, line),)))
    assert [finding.follows for finding in detector.ledger.findings.values()] == [False, True]
