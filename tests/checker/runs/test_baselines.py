"""A baseline accepts the findings of the run that wrote it, and hides no new one."""

import pytest
import torch
import torch.distributed as dist
from checker.runs.judging import judged_with
from rank_pool import on_ranks

from graphfence.checker.report.baseline import entries_of
from graphfence.checker.runs.settings import Settings


def total(x):
    dist.all_reduce(x)


def launch(x):
    return dist.all_reduce(x, async_op=True)


def of_own_dtype():
    return torch.ones(8, dtype=torch.half if dist.get_rank() else torch.bfloat16)


def write_to_the_same_launch(is_new):
    work = dist.all_reduce(x := torch.ones(8), async_op=True)
    x.sum()
    x.mean()
    if is_new:
        x.zero_()
    work.wait()


def wait_that_is_removed(is_new):
    work = dist.all_reduce(x := torch.ones(8), async_op=True)
    x.sum()
    if not is_new:
        work.wait()
    dist.barrier()


def other_caller_of_a_helper(is_new):
    total(of_own_dtype())
    if is_new:
        total(of_own_dtype().neg())


def other_difference_on_one_line(is_new):
    for x in [of_own_dtype(), torch.ones((2, 4) if dist.get_rank() else (4, 2))][: 1 + is_new]:
        total(x)


def other_forgotten_handle(is_new):
    launch(torch.ones(8))
    if is_new:
        launch(torch.zeros(8))
    dist.barrier()


def other_view_through_a_helper(is_new):
    total(torch.ones(4, 2)[:, 0])
    if is_new:
        total(torch.ones(8)[::2])


def other_drifting_parameter(is_new):
    parameters = [torch.nn.Parameter(torch.ones(4)) for _ in range(2)]
    for parameter, drifts in zip(parameters, (True, is_new), strict=True):
        dist.broadcast(parameter.data, 0)
        parameter.grad = torch.ones(4) * (drifts and dist.get_rank())
    torch.optim.SGD(parameters, lr=1).step()


PROGRAMS = [
    *(write_to_the_same_launch, wait_that_is_removed, other_caller_of_a_helper),
    *(other_difference_on_one_line, other_forgotten_handle, other_view_through_a_helper),
    other_drifting_parameter,
]


def reports(name):
    def run(settings, is_new=False):
        return judged_with(settings, globals()[name], is_new)

    def runs():
        """All runs start from one line, because callers are part of some entries."""
        yield Settings(), False
        yield Settings(writes_baseline=True), False
        yield (known := Settings(known=tuple(entries_of(made[1])))), False
        yield known, True
        stored = tuple(finding.fingerprint for finding in made[0].findings)
        yield Settings(known=stored, baseline_version=1), False

    made = []
    for settings, is_new in runs():
        made.append(run(settings, is_new))
    return made


@pytest.mark.parametrize("name", [program.__name__ for program in PROGRAMS])
def test_a_known_finding_hides_no_new_one(name):
    plain, _, unchanged, changed, with_version_1 = on_ranks(reports, name)[0]
    assert len(plain.findings) == 1
    assert unchanged.verdict == "clean" and unchanged.known
    assert len(changed.findings) == 1
    assert (with_version_1.verdict, with_version_1.known) == ("clean", 1)
