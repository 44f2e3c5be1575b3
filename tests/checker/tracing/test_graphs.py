"""CUDA graphs captured by hand, and our happens-before against the driver's own edges."""

import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
from checker.runs.judging import finds, report_of
from checker.runs.recordings import recorded_events
from rank_pool import on_ranks

from graphfence.checker.analysis.detector import Detector

on_gpu = partial(finds, ranks=1, device="cuda")


def doubling(pool=None):
    x, graph = torch.ones(1024, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        y = (x + 1) * 2
    return x, y, graph


@on_gpu()
def test_replays_between_their_inputs_and_outputs_are_clean():
    x, y, graph = doubling()
    for step in range(4):
        x.fill_(step)
        graph.replay()
        y.sum()


@on_gpu("stream-race")
def test_a_replay_races_with_an_input_filled_on_another_stream():
    x, _, graph = doubling()
    with torch.cuda.stream(torch.cuda.Stream()):
        x.fill_(3)  # fault
    graph.replay()  # fault


@on_gpu("stream-race")
def test_an_output_read_on_another_stream_races_with_the_replay():
    _, y, graph = doubling()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.replay()  # fault
    y.sum()  # fault


@on_gpu("stream-race")
def test_the_next_replay_races_with_a_reader_that_is_left_behind():
    _, y, graph = doubling()
    side = torch.cuda.Stream()
    graph.replay()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        y.sum()  # fault
    graph.replay()  # fault


@on_gpu("stream-race")
def test_graphs_that_share_a_pool_may_not_run_side_by_side():
    *kept, first = doubling()
    *more, second = doubling(first.pool())
    first.replay()  # fault
    with torch.cuda.stream(torch.cuda.Stream()):
        second.replay()  # fault
    del kept, more


@on_gpu()
def test_graphs_with_pools_of_their_own_may():
    graphs = [doubling(), doubling()]
    for *_, graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()


@on_gpu("stream-race")
def test_branches_of_one_capture_race():
    x, side = torch.ones(8, device="cuda"), torch.cuda.Stream()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)  # fault
        x.sum()  # fault
        torch.cuda.current_stream().wait_stream(side)


@on_gpu()
def test_graphed_training_is_clean():
    layer = torch.nn.Linear(16, 16, device="cuda")
    x = torch.ones(4, 16, device="cuda", requires_grad=True)
    model = torch.cuda.make_graphed_callables(torch.nn.Sequential(layer, torch.nn.Dropout()), (x,))
    for _ in range(3):
        model(x * 2).sum().backward()
        torch.optim.SGD(layer.parameters(), lr=0.1).step()


class Clocks(Detector):
    """Keeps the clock of each captured op and launch."""

    def __init__(self):
        super().__init__(0)
        self.steps = {}

    def _touch(self, scope, access):
        if scope.graph is not None:
            self.steps[access.lane.slot, access.tick] = dict(access.lane.clock)
        super()._touch(scope, access)


def drivers_graph(stream):
    """The kernel nodes of the capture so far, and each node's direct dependencies."""
    from cuda.bindings import driver

    graph = driver.cuStreamGetCaptureInfo(stream.cuda_stream)[3]
    nodes = driver.cuGraphGetNodes(graph, driver.cuGraphGetNodes(graph)[-1])[1]
    kernel = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL
    kernels = {int(node) for node in nodes if driver.cuGraphNodeGetType(node)[1] == kernel}
    parents = {}
    for node in nodes:
        count = driver.cuGraphNodeGetDependencies(node)[-1]
        found = driver.cuGraphNodeGetDependencies(node, count)[1] if count else []
        parents[int(node)] = [int(parent) for parent in found]
    return kernels, parents


def both_relations(seed):
    """Captures a random program. Returns the ordered pairs of its steps: ours, and the driver's."""
    choose, buffers = random.Random(seed), [torch.ones(8, device="cuda") for _ in range(24)]
    dist.all_reduce(buffers[0].add_(1))
    nodes, parents = [], {}

    def capture():
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            origin, works = torch.cuda.current_stream(), []
            streams = [origin, torch.cuda.Stream(), torch.cuda.Stream()]
            events = [origin.record_event()]
            for stream in streams[1:]:
                stream.wait_stream(origin)
            for buffer in buffers:
                with torch.cuda.stream(stream := choose.choice(streams)):
                    if choose.random() < 0.4:
                        choose.choice(events + works).wait()
                    kind = choose.choice(["op", "op", "op", "async", "sync"])
                    if kind == "op":
                        buffer.add_(1)
                    elif work := dist.all_reduce(buffer, async_op=kind == "async"):
                        works.append(work)
                    events.append(stream.record_event())
                kernels, found = drivers_graph(origin)
                (node,) = kernels.difference(nodes)
                nodes.append(node)
                parents.update(found)
            for pending in events + works:
                pending.wait()

    with recorded_events() as events:
        assert report_of(capture, device="cuda").verdict == "clean"
    clocks = Clocks()
    for event in events:
        clocks.feed(event)
    steps = list(clocks.steps.items())
    ours = {
        (i, j)
        for j, (_, clock) in enumerate(steps)
        for i, ((slot, tick), _) in enumerate(steps[:j])
        if clock.get(slot, 0) >= tick
    }

    def ancestors(node):
        seen, stack = set(), [node]
        while stack:
            new = set(parents[stack.pop()]) - seen
            seen |= new
            stack += new
        return seen

    past = [ancestors(node) for node in nodes]
    return ours, {(i, j) for j in range(len(nodes)) for i in range(j) if nodes[i] in past[j]}


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8))
def test_happens_before_equals_the_paths_in_the_drivers_graph(seed):
    for ours, drivers in on_ranks(both_relations, seed, device="cuda"):
        assert 0 < len(drivers) < 24 * 23 // 2
        assert ours == drivers


@finds("use-before-wait", device="cuda")
def test_a_replay_may_not_read_what_a_collective_outside_it_still_owns():
    x, _, graph = doubling()
    work = dist.all_reduce(x, async_op=True)
    graph.replay()  # fault
    work.wait()


@finds(device="cuda")
def test_a_trees_training_step_with_collectives_in_both_passes_is_clean():
    import torch.distributed._functional_collectives as funcol

    layer, mesh = torch.nn.Linear(16, 16, device="cuda"), dist.group.WORLD

    @torch.compile(mode="reduce-overhead")
    def forward(x):
        return funcol.all_gather_tensor_autograd(layer(x).relu(), 0, mesh).square().sum()

    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        forward(torch.randn(4, 16, device="cuda")).backward()
        torch.optim.SGD(layer.parameters(), lr=0.1).step()
        layer.zero_grad()


@on_gpu()
def test_a_graph_that_is_warmed_up_on_a_side_stream_dropped_and_captured_again_is_clean():
    layer, side = torch.nn.Linear(16, 16, device="cuda"), torch.cuda.Stream()
    optimizer = torch.optim.Adam(layer.parameters(), capturable=True)
    x = torch.ones(4, 16, device="cuda")

    def step():
        optimizer.zero_grad()
        layer(x).sum().backward()
        optimizer.step()

    for _ in range(2):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        for _ in range(2):
            x.normal_()
            graph.replay()
        graph.reset()
        torch.cuda.empty_cache()
