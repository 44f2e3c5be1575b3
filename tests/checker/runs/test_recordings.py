"""The analysis, on the events that the GPU's tests produced on an H100 with real NCCL."""

import runpy
from functools import cache
from pathlib import Path

import pytest
from checker.runs.judging import CASES, assert_case_judged, assert_judged
from checker.runs.recordings import load
from checker.runs.test_cases import rules_of

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.detector import Detector
from graphfence.checker.analysis.outcome import Report

RECORDED = Path(__file__).parent / "recorded"
NAMES = sorted(path.stem for path in RECORDED.glob("*.jsonl"))


def analysed(events):
    detector, events = Detector(0), list(events)
    main = next(event.thread for event in events if isinstance(event, ev.Op | ev.Launch))
    for event in events:
        if isinstance(event, ev.BeginCapture) and not event.thread:
            # Some recordings do not name the capturing thread, which was the main one.
            event = event._replace(thread=main)
        detector.feed(event)
    detector.finish()
    return Report(1, tuple(detector.ledger.findings.values()))


@cache
def gpu_tests():
    folder = Path(__file__).parents[1] / "tracing"
    files = (folder / f"test_{name}.py" for name in ("streams", "graphs", "nccl", "stale"))
    return {name: test for file in files for name, test in runpy.run_path(str(file)).items()}


@pytest.mark.parametrize("name", [name for name in NAMES if name.endswith(("_ok", "_bad"))])
def test_a_recorded_case_is_judged_right(name, monkeypatch):
    monkeypatch.chdir(CASES.parents[1])
    (path,) = Path("tests/cases").glob(f"*/{name}.py")
    assert_case_judged(analysed(load(RECORDED / f"{name}.jsonl")), path, rules_of(path))


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("test_")])
def test_a_recorded_test_is_judged_right(name):
    assert_judged(analysed(load(RECORDED / f"{name}.jsonl")), gpu_tests()[name].rules)


def test_the_founding_defect_is_the_loss_of_one_edge():
    events = load(RECORDED / "trees_warmup_ok.jsonl")
    edges = [
        event
        for event in events
        if isinstance(event, ev.Acquire) and event.stream == "cuda:0 default stream"
    ]
    (finding,) = analysed(event for event in events if event is not edges[-1]).findings
    assert finding.rule == "stream-race"
    assert "logits * 2" in finding.sites[-1].location.source


def test_our_runtime_is_clean_and_would_not_be_if_it_dropped_what_its_graph_reads():
    """The recording is cut to begin at the capture, after the weights were loaded."""
    events = load(RECORDED / "runtime_graph_nccl.jsonl")
    assert_judged(analysed(events), ())
    read = next(event for event in events if isinstance(event, ev.Op)).uses[0]
    replay = max(index for index, event in enumerate(events) if isinstance(event, ev.Replay))
    events.insert(replay, ev.Deallocate(*read.allocation))
    assert_judged(analysed(events), ("stale-graph",))
