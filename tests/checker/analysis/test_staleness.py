"""Stale graphs, against a model that keeps the contents of every byte."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.detector import Detector
from graphfence.checker.analysis.findings import Location
from graphfence.checker.analysis.regions import Region

HERE = Location("run", 1)
OUTSIDE, POOL = range(100, 106), range(8)


class Tensor:
    def __init__(self, base, size, graph=None):
        self.bytes, self.graph, self.is_freed = range(base, base + size), graph, False

    def op(self, writes):
        start, size = self.bytes.start, len(self.bytes)
        use = ev.Use("cuda", start, size, Region(start, start + size, size), writes, "x", HERE)
        return ev.Op("main", "stream", "op", (use,))


class Machine:
    """Graphs of one pool, and for each byte the tensor whose values it has."""

    def __init__(self, choose):
        self.choose, self.found = choose, []
        self.feed = Detector(0, self.found.append).feed
        self.alive, self.graphs, self.contents, self.filled = [], [], {}, set()
        self.is_wrong = False

    def allocate(self, addresses, graph=None):
        taken = {byte for tensor in self.alive for byte in tensor.bytes}
        size = self.choose.randint(1, 2)
        if free := [at for at in addresses[:-1] if taken.isdisjoint(range(at, at + size))]:
            self.alive.append(tensor := Tensor(self.choose.choice(free), size, graph))
            self.feed(ev.Allocate("cuda", tensor.bytes.start, "stream"))
            return [tensor]
        return []

    def free(self, tensor):
        self.alive.remove(tensor)
        tensor.is_freed = True
        self.feed(ev.Deallocate("cuda", tensor.bytes.start, "main", HERE))

    def capture(self):
        number, steps = len(self.graphs), []
        self.feed(ev.BeginCapture(number, "stream", by_hand=True))
        for _ in range(self.choose.randint(1, 4)):
            read = self.choose.sample(self.alive, min(1, len(self.alive)))
            made = self.allocate(POOL, number)
            for tensor, writes in [*((each, False) for each in read), *((m, True) for m in made)]:
                steps.append((tensor, writes))
                self.feed(tensor.op(writes))
            for tensor in read:
                if tensor.graph is not None and self.choose.random() < 0.6:
                    self.free(tensor)
        self.feed(ev.EndCapture(number, HERE))
        self.graphs.append(steps)

    def access(self, tensor, writes):
        if tensor.graph is None:
            self.is_wrong |= tensor.is_freed
        elif writes:
            self.contents.update(dict.fromkeys(tensor.bytes, tensor))
            self.filled.add(tensor)
        elif tensor in self.filled:
            self.is_wrong |= any(self.contents[byte] is not tensor for byte in tensor.bytes)

    def step(self):
        choose = self.choose
        match choose.choice(["allocate", "capture", "free", *["replay", "read", "write"] * 4]):
            case "allocate":
                self.allocate(OUTSIDE)
            case "capture" if len(self.graphs) < 4:
                self.capture()
            case "free" if self.alive:
                self.free(choose.choice(self.alive))
            case "replay" if self.graphs:
                number = choose.randrange(len(self.graphs))
                self.feed(ev.Replay("main", "stream", number, 0, HERE))
                for tensor, writes in self.graphs[number]:
                    self.access(tensor, writes)
            case "read" | "write" as kind if self.alive:
                tensor = choose.choice(self.alive)
                # The rule is about what graphs overwrite, so no eager op hits another's input.
                writes = kind == "write" and not self.covers_an_input(tensor)
                self.feed(tensor.op(writes))
                self.access(tensor, writes)

    def covers_an_input(self, tensor):
        inputs = (
            each
            for number, steps in enumerate(self.graphs)
            for each, _ in steps
            if each.graph != number and each is not tensor
        )
        return any(set(each.bytes) & set(tensor.bytes) for each in inputs)


@settings(max_examples=500)
@given(st.integers(0, 2**32))
def test_a_finding_comes_exactly_when_an_access_first_meets_another_tensors_bytes(seed):
    machine = Machine(random.Random(seed))
    for _ in range(150):
        machine.step()
        assert bool(machine.found) == machine.is_wrong
        if machine.found:
            assert machine.found[0].rule == "stale-graph"
            assert {"capture", "replay"} < {site.role for site in machine.found[0].sites}
            break
