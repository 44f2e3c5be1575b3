"""Event streams as files, so that the analysis of a GPU's run can be tested without one.

To record afresh, run the GPU tests with GRAPHFENCE_TEST_RECORDINGS set to a folder.
"""

from contextlib import contextmanager
from typing import get_args
from unittest import mock

from graphfence.checker.analysis.detector import Detector
from graphfence.checker.analysis.events import Event, Use
from graphfence.checker.analysis.findings import Location
from graphfence.checker.analysis.regions import Region
from graphfence.codec import Codec

CODEC = Codec([*get_args(Event), Use, Region, Location])


@contextmanager
def recorded_events():
    events, feed = [], Detector.feed

    def keep(detector, event):
        events.append(event)
        feed(detector, event)

    with mock.patch.object(Detector, "feed", keep):
        yield events


@contextmanager
def recording(path):
    with recorded_events() as events:
        try:
            yield
        finally:
            # Stacks would make the files ten times as large.
            with mock.patch.object(Location, "__match_args__", Location.__match_args__[:5]):
                lines = "".join(CODEC.dumps(event) + "\n" for event in events)
            root = CODEC.dumps(f"{__file__.rpartition('/tests/')[0]}/")[1:-1]
            path.write_text(lines.replace(root, ""))


def load(path):
    return [CODEC.loads(line) for line in path.read_text().splitlines()]
