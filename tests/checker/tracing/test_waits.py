"""Every way to wait for a collective, and things that only look like one."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from checker.runs.judging import finds

ops = torch.ops._c10d_functional


def poll(done):
    while not done():
        time.sleep(0.001)


@finds()
def test_each_way_to_wait_for_a_handle_is_an_edge():
    def by_callback(work):
        promise = torch.futures.Future()
        work.get_future().add_done_callback(lambda _: promise.set_result(None))
        promise.wait()

    for wait in (
        lambda work: work.wait(),
        lambda work: work.wait(timedelta(seconds=60)),
        lambda work: work.wait(timeout=timedelta(seconds=60)),
        lambda work: poll(work.is_completed),
        lambda work: work.get_future().wait(),
        lambda work: poll(work.get_future().done),
        lambda work: work.get_future().then(lambda _: 1).then(lambda _: 2).wait(),
        lambda work: torch.futures.wait_all([work.get_future()]),
        lambda work: torch.futures.collect_all([work.get_future()]).wait(),
        lambda work: torch.futures.collect_all([work.get_future()]).then(lambda _: 1).wait(),
        by_callback,
    ):
        x = torch.ones(8)
        wait(dist.all_reduce(x, async_op=True))
        assert x.add_(1).tolist() == [3] * 8


@finds()
def test_a_callback_runs_after_its_collective():
    x = torch.ones(8)
    dist.all_reduce(x, async_op=True).get_future().then(lambda _: x.div_(2)).wait()
    assert x.tolist() == [1] * 8


@finds("use-before-wait")
def test_a_callback_is_no_wait_for_the_thread_that_adds_it():
    x = torch.ones(8)
    work = dist.all_reduce(x, async_op=True)
    time.sleep(0.1)
    future = work.get_future().then(lambda _: None)
    x.sum()  # fault
    future.wait()


@finds("use-before-wait")
def test_a_callback_knows_nothing_of_another_collective():
    x, y = torch.ones(8), torch.ones(8)
    other = dist.all_reduce(y, async_op=True)
    dist.all_reduce(x, async_op=True).get_future().then(lambda _: y.sum()).wait()  # fault
    other.wait()


@finds("use-before-wait")
def test_the_result_of_a_handle_is_not_a_wait():
    x = torch.ones(8)
    work = dist.all_reduce(x, async_op=True)
    time.sleep(0.1)
    work.get_future()
    x.sum()  # fault
    work.wait()


@finds("use-before-wait")
def test_gloo_does_not_run_a_groups_collectives_in_order():
    x = torch.ones(8)
    work = dist.all_reduce(x, async_op=True)
    dist.all_reduce(torch.ones(8))
    x.sum()  # fault
    work.wait()


@finds()
def test_gloos_barrier_does_wait_for_its_groups_collectives():
    x = torch.ones(8)
    work = dist.all_reduce(x, async_op=True)
    dist.barrier()
    assert x.tolist() == [2] * 8
    work.wait()


@finds("use-before-wait")
def test_a_barrier_of_another_group_does_not():
    x, other = torch.ones(8), dist.new_group()
    work = dist.all_reduce(x, async_op=True)
    dist.barrier(other)
    x.sum()  # fault
    work.wait()


@finds("use-before-wait")
def test_a_barrier_does_not_finish_a_reduce_scatter_whose_wait_copies():
    part = torch.zeros(4)
    work = dist.reduce_scatter_tensor(part, torch.ones(8), async_op=True)
    dist.barrier()
    part.sum()  # fault
    work.wait()


@finds()
def test_a_launch_that_is_refused_needs_no_wait():
    with pytest.raises(RuntimeError):
        dist.all_gather_into_tensor(torch.empty(3), torch.ones(8), async_op=True)


@finds("never-waited")
def test_a_dropped_handle_is_never_waited():
    for _ in range(3):
        dist.all_reduce(torch.ones(8), async_op=True)  # fault
    dist.barrier()


@finds("use-before-wait")
def test_a_missing_wait_that_shows_as_a_race_is_one_finding():
    for _ in range(3):
        x = torch.ones(8)
        dist.all_reduce(x, async_op=True)
        x.sum()  # fault
    dist.barrier()


@finds()
def test_wait_tensor_takes_any_view_of_the_output():
    for view in (
        torch.t,
        torch.flatten,
        torch.detach,
        lambda x: x[0],
        lambda x: x.view(torch.int32),
    ):
        total = ops.all_reduce(torch.ones(2, 4), "sum", dist.group.WORLD.group_name)
        ops.wait_tensor(view(total))
        total.add_(1)


@finds("use-before-wait")
def test_wait_tensor_on_the_input_waits_for_nothing():
    x = torch.ones(8)
    total = ops.all_reduce(x, "sum", dist.group.WORLD.group_name)
    ops.wait_tensor(x)
    total.sum()  # fault
    ops.wait_tensor(total)


@finds()
def test_a_lazy_result_waits_on_its_first_use():
    for use in (torch.sum, repr, lambda t: t.tolist(), lambda t: t.numpy(), lambda t: t[1:].sum()):
        use(funcol.all_reduce(torch.ones(8), "sum", dist.group.WORLD))


@finds()
def test_wait_tensor_waits_for_a_handle_that_was_registered():
    with funcol.allow_inflight_collective_as_graph_input_ctx():
        x = torch.ones(8)
        dist.all_reduce(x, async_op=True)
        assert ops.wait_tensor(x).tolist() == [2] * 8


@finds()
def test_a_finding_is_silenced_by_its_rule_on_its_line():
    x = torch.ones(8)
    work = dist.all_reduce(x, async_op=True)
    x.sum()  # graphfence: ignore[stream-race, use-before-wait]
    work.wait()


@finds("use-before-wait")
def test_and_by_no_other_rule_and_on_no_other_line():
    x = torch.ones(8)
    work = dist.all_reduce(x, async_op=True)
    x.sum()  # graphfence: ignore[use-before-wait]
    x.sum()  # fault  # graphfence: ignore[write-in-flight]
    work.wait()
