"""`--steps`: only those steps are checked, and what crosses their edges is no fault."""

import pytest
import torch
import torch.distributed as dist
from rank_pool import DEVICES, on_ranks
from torch.distributed import _functional_collectives as functional

from graphfence.checker.runs.checking import checked_block
from graphfence.checker.runs.observer import Window
from graphfence.checker.runs.settings import Settings
from graphfence.checker.tracing.tracer import Tracer


def trained(name, steps, device):
    reports = []
    with checked_block(reports.append, settings=Settings(steps=steps)):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4, device=device))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in globals()[name](torch.ones(8, device=device)):
            model(torch.ones(4, device=device)).sum().backward()
            optimizer.step()
    return reports[0]


def races_in_every_step(x):
    for _ in range(8):
        work = dist.all_reduce(x, async_op=True)
        x.sum()
        work.wait()
        yield


def errs_in_step_three(x):
    for step in range(8):
        work = dist.all_reduce(x, async_op=True)
        if step == 3:
            x.sum()
            dist.all_reduce(x.new_ones(4), async_op=True)
        work.wait()
        yield


def prefetches(x):
    for _ in range(8):
        work = dist.all_reduce(x, async_op=True)
        total = functional.all_reduce(x.new_ones(8), "sum", dist.group.WORLD)
        with functional.allow_inflight_collective_as_graph_input_ctx():
            dist.all_reduce(other := x.new_ones(8), async_op=True)
        yield
        work.wait()
        x.add_(total + functional.wait_tensor(other))


def sends_a_step_ahead(x):
    rank, work = dist.get_rank(), None
    for step in range(8):
        if rank == 0 and step < 7:
            work = dist.isend(x, 1)
        yield
        if work is not None:
            work = work.wait() and None
        if rank == 1 and step < 7:
            dist.recv(x, 0)
        x.add_(1)


def report(program, steps, device="cpu"):
    return on_ranks(trained, program.__name__, steps, device, device=device)[0]


def test_only_the_steps_in_the_window_count():
    whole, part = (report(races_in_every_step, steps) for steps in [(0, None), (2, 4)])
    assert (whole.findings[0].counts, part.findings[0].counts) == ((8, 8), (2, 2))
    assert part.coverage.ops < whole.coverage.ops / 3
    assert "the accesses outside optimizer steps 2:4" in part.coverage.unseen


@pytest.mark.parametrize(
    ("steps", "found"), [((3, 4), 2), ((0, 3), 0), ((4, None), 0), ((1, None), 2)]
)
def test_a_fault_is_found_in_its_own_step_alone(steps, found):
    assert len(report(errs_in_step_three, steps).findings) == found


@pytest.mark.parametrize("device", DEVICES)
def test_a_prefetch_across_the_edges_is_clean(device):
    assert report(prefetches, (2, 4), device).findings == ()


def test_a_message_across_the_edges_is_clean():
    assert report(sends_a_step_ahead, (2, 4)).verdict == "clean"


def test_a_run_that_ends_before_the_window_has_no_verdict():
    tracer = Tracer(0, print, print)
    window = Window(tracer, 5, 7)
    tracer.after_step[0](None, 4)
    window.close()
    assert "a rank took only 4 steps" in tracer.report().incomplete[0]
