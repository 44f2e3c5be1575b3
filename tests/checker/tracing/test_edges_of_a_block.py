"""What begins before a checked block or step, or ends after it, is no fault."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from checker.runs.judging import assert_judged, finds, report_of
from rank_pool import on_ranks

from graphfence.checker.tracing.taps import tapped
from graphfence.checker.tracing.tracer import Tracer
from graphfence.compat import dispatch


def prefetching():
    x, held = torch.ones(8), []
    launches = [
        lambda: dist.all_reduce(x, async_op=True),
        lambda: dist.all_reduce(x, async_op=True).get_future(),
        lambda: funcol.all_gather_tensor(x, 0, dist.group.WORLD),
    ]
    reports = []
    for launch in launches:
        reports.append(report_of(lambda launch=launch: held.append(launch())))
        held.pop().wait()
    return reports


def test_a_prefetch_may_be_waited_for_after_the_block_which_says_so():
    for report in on_ranks(prefetching)[0]:
        assert_judged(report, ())
        assert "is waited for after the block" in report.coverage.trusted[0]


@finds("never-waited")
def test_a_functional_collective_whose_output_is_dropped_cannot_be():
    funcol.all_reduce(torch.ones(8), "sum", dist.group.WORLD)  # fault
    dist.barrier()


def message_between_blocks():
    x, works = torch.ones(8), []
    posted = report_of(lambda: dist.get_rank() and works.append(dist.irecv(x, 0)))
    return posted, report_of(lambda: works[0].wait() if works else dist.send(x, 1))


def test_a_message_may_have_its_other_end_outside_the_block():
    for report in on_ranks(message_between_blocks)[0]:
        assert_judged(report, ())


def idle_but_for_one_step():
    """Each step races, and waits for what the step before it launched."""
    found, modes = [], []
    tracer = Tracer(dist.get_rank(), lambda _: None, found.append)
    tracer.idle = True
    tracer.after_step.append(lambda _, step: setattr(tracer, "idle", step != 2))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(8)
    with tapped(tracer) as taps:
        work = dist.all_reduce(x, async_op=True)
        for _ in range(5):
            modes.append(dispatch.mode_count())
            work.wait()
            work = dist.all_reduce(x.add_(1), async_op=True)
            x.sum()
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        work.wait()
        taps.finish(False)
        counts = [(each.rule, each.counts) for each in tracer.report().findings]
    return counts, modes, dispatch.mode_count()


def test_idle_steps_run_with_no_dispatch_mode_and_raise_no_alarm():
    for outcome in on_ranks(idle_but_for_one_step):
        assert outcome == ([("use-before-wait", (1,))], [0, 0, 1, 0, 0], 0)
