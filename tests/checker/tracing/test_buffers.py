"""Buffers that overlap, copies that take a result away, and writes that a schema hides."""

import _thread
import ctypes
import gc
import operator
import queue
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from checker.runs.judging import assert_judged, finds, report_of
from rank_pool import on_ranks

from graphfence.checker.runs.checking import checked_block
from graphfence.checker.runs.settings import Settings
from graphfence.compat import dispatch

OVERLAPS = {
    "a list of one tensor": lambda x, r: dist.all_gather([x[:4]] * 2, torch.ones(4)),
    "windows": lambda x, r: dist.all_gather([x[:4], x[3:7]], torch.ones(4)),
    "the other rank's part": lambda x, r: dist.all_gather_into_tensor(x, x.chunk(2)[1 - r]),
    "always the first part": lambda x, r: dist.reduce_scatter_tensor(x[:4], x),
    "the other rank's item": lambda x, r: dist.all_gather([*x.chunk(2)], x.chunk(2)[1 - r]),
    "an exchange in place": lambda x, r: dist.all_to_all_single(x, x),
    "an expanded output": lambda x, r: dist.all_gather_into_tensor(x[0].expand(2), x[1:2]),
    "the root's list": lambda x, r: dist.gather(torch.ones(8), None if r else [x, x]),
}


def overlapping():
    x, rank = torch.ones(8), dist.get_rank()
    return [report_of(partial(launch, x, rank)) for launch in OVERLAPS.values()]


def test_each_kind_of_overlap_is_found():
    for report in on_ranks(overlapping)[0]:
        assert_judged(report, ("overlapping-buffers",))


@finds()
def test_the_documented_forms_in_place_and_interleaved_outputs_are_clean():
    x, rank = torch.ones(8), dist.get_rank()
    parts = list(x.chunk(2))
    dist.all_gather(parts, parts[rank])
    dist.gather(parts[rank], parts if rank else None, dst=1)
    dist.scatter(x, [x, x] if rank else None, src=1)
    dist.reduce_scatter_tensor(parts[rank], x)
    dist.reduce_scatter(parts[rank], parts)
    dist.all_gather([x[::2], x[1::2]], torch.ones(4))
    dist.all_gather([x[:0]] * 2, x[:0])
    with dist._coalescing_manager():
        for whole in (x, torch.ones(8)):
            dist.all_gather_into_tensor(whole, whole.chunk(2)[rank])


@finds("overlapping-buffers", device="cuda")
def test_a_batch_may_not_receive_into_what_it_sends():
    x, peer = torch.ones(8, device="cuda"), 1 - dist.get_rank()
    batch = [dist.P2POp(dist.isend, x, peer), dist.P2POp(dist.irecv, x, peer)]
    for work in dist.batch_isend_irecv(batch):  # fault
        work.wait()


def in_a_helper(x):
    x = x.t().contiguous()
    dist.all_reduce(x)
    x /= 2


def staged(x):
    dist.all_reduce(torch.empty(4, 4).copy_(x))


LOSSES = {
    "a transpose": lambda x: dist.all_reduce(x.t().contiguous()),
    "a reshape": lambda x: dist.broadcast(x.t().reshape(-1), 0),
    "an index": lambda x: dist.all_reduce(x[[0, 2]], async_op=True).wait(),
    "a bucket": lambda x: dist.all_reduce(torch.cat([x[0], x[1]])),
    "two casts": lambda x: dist.all_reduce(x.half().double()),
    "a gather": lambda x: dist.all_gather_into_tensor(x.double(), torch.ones(2, 4).double()),
    "a message": lambda x: (dist.recv if dist.get_rank() else dist.send)(
        x.half(), 1 - dist.get_rank()
    ),
    "inference": torch.inference_mode()(lambda x: dist.all_reduce(x.double())),
    "a helper": in_a_helper,
    "a staging buffer": staged,
}


def losing():
    def program(lose):
        x = torch.ones(4, 4)
        lose(x)
        x.sum()

    return [report_of(partial(program, lose)) for lose in LOSSES.values()]


def test_each_kind_of_lost_result_is_found():
    for report in on_ranks(losing)[0]:
        assert_judged(report, ("lost-result",))
        assert [site.role for site in report.findings[0].sites] == ["launch", "copy", "read"]


def released_late(holder, steps):
    """Keeps the copy in the state that a late thread, or a late collection, would leave it in."""
    x, reports, addresses, works = torch.ones(4), [], [], []
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    gc.disable()
    with checked_block(reports.append, settings=Settings(steps=steps)):
        copy = x.double()
        works.append(dist.all_reduce(copy, async_op=True))
        works[0].wait()
        if holder == "a thread that waits for the GIL":
            # Gloo's thread has lowered the C++ use count, and not yet Python's reference count.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(copy))
            addresses.append(id(copy))
        elif holder == "a cycle":
            cycle = [copy]
            cycle.append(cycle)
            del cycle
        if holder != "the handle":
            works.clear()
        del copy
        x.sum()
        optimizer.step()
    gc.enable()
    for address in addresses:
        ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(address))
    return reports[0]


@pytest.mark.parametrize("steps", [(0, None), (0, 1)], ids=["at the end", "at a window's edge"])
@pytest.mark.parametrize("holder", ["a thread that waits for the GIL", "the handle", "a cycle"])
def test_a_lost_result_is_found_however_late_its_copy_is_released(holder, steps):
    assert_judged(on_ranks(released_late, holder, steps)[0], ("lost-result",))


KEPT = [[None]]


def kept_in_a_frozen_list():
    def program():
        x = torch.ones(4)
        KEPT[0][0] = x.double()
        dist.all_reduce(KEPT[0][0])
        x.sum()

    # The pool has frozen this module's objects, so the collector does not list them.
    assert not any(each is KEPT[0] for each in gc.get_objects())
    return report_of(program)


def test_a_copy_that_only_a_frozen_object_holds_is_not_lost():
    assert_judged(on_ranks(kept_in_a_frozen_list)[0], ())


def handle_outlives_the_block():
    x = torch.ones(4)

    def program():
        works.append(dist.all_reduce(x.double(), async_op=True))
        works[0].wait()
        kept.append(x.half())
        dist.all_reduce(kept[0])
        x.sum()

    works, kept = [], []
    return report_of(program)


def test_a_copy_that_only_its_handle_holds_is_lost_and_one_that_the_program_holds_is_not():
    report, _ = on_ranks(handle_outlives_the_block)
    assert_judged(report, ("lost-result",))
    assert "float64" in report.findings[0].message


@finds()
def test_copies_that_some_rank_reads_at_some_time_are_clean():
    x, rank = torch.ones(4), dist.get_rank()
    for step in range(3):
        logged = x.clone()
        dist.all_reduce(logged)
        if rank == 0 and step == 2:
            logged.tolist()
        x.sum()
    if rank:
        dist.all_reduce(x.clone())
    else:
        dist.all_reduce(x)
    x.sum()


@finds()
def test_copies_that_are_inputs_or_written_back_or_stand_for_nothing_are_clean():
    x = torch.ones(4, 4)
    dist.all_reduce(torch.ones(1))
    dist.all_reduce(torch.ones(1).half())
    dist.all_gather_into_tensor(torch.empty(8, 4), x.t().contiguous())
    dist.all_reduce(x.contiguous().float())
    x.copy_(funcol.all_reduce(x, "sum", dist.group.WORLD))
    dist.all_reduce(wide := x.double())
    x.sum()
    x.copy_(wide)


@finds()
def test_a_warm_up_on_clones_before_the_real_collective_is_clean():
    x = torch.ones(4)
    for _ in range(2):
        dist.all_reduce(x.clone())
    dist.all_reduce(x)
    x.sum()


@finds()
def test_an_op_may_come_from_a_thread_with_no_python_frame_as_autograds_are():
    done = queue.SimpleQueue()
    steps = [partial(dispatch.push_mode, *dispatch.modes()), torch.ones(2).clone, dispatch.pop_mode]
    _thread.start_new_thread(list, (map(done.put, map(operator.call, steps)),))
    assert [done.get(timeout=30) for _ in steps][1].tolist() == [1, 1]
    dist.barrier()


@finds("reduce-leftover")
def test_a_running_total_may_not_be_reduced_twice():
    total = torch.zeros(4)
    for _ in range(2):
        total += 1
        dist.reduce(total, 0)  # fault


@finds()
def test_a_leftover_that_is_scaled_or_overwritten_is_clean():
    x = torch.ones(2, 4)
    dist.reduce(x[0], 0)
    x[0] /= 2
    x[1].sum()
    dist.broadcast(x[0], 0)
    dist.reduce(x[1], 1)
    x[1].zero_()
    x.sum()


def custom(mutates, body):
    def op(x: torch.Tensor, rest: list[torch.Tensor]) -> None:
        body(x, rest)

    return torch.library.custom_op("check_tests::wrapped", op, mutates_args=mutates)


@finds("hidden-write")
def test_a_custom_op_may_not_fill_a_view_of_a_read_only_argument():
    op = custom(["x"], lambda x, rest: dist.broadcast(rest[1][:2], 0))  # fault
    op(torch.ones(4), [torch.ones(4), torch.ones(4)])  # fault


@finds()
def test_a_custom_op_may_read_any_argument_and_write_those_that_it_declares():
    whole = torch.ones(8)
    op = custom(["x"], lambda x, rest: dist.all_gather_into_tensor(x, rest[0]))
    op(whole, [torch.ones(4)])
    op(whole, [whole.chunk(2)[dist.get_rank()]])


def blocks():
    def program(*reductions):
        with dist._coalescing_manager():
            for reduction in reductions:
                dist.reduce_scatter_tensor(torch.ones(2), torch.ones(4), reduction)

    kinds = dist.ReduceOp
    alike = report_of(lambda: program(kinds.MAX, kinds(kinds.MAX)))
    return alike, report_of(lambda: program(kinds.SUM, kinds.SUM, kinds.MIN))


def test_a_coalesced_block_has_one_reduction():
    (alike, mixed), _ = on_ranks(blocks)
    assert_judged(alike, ())
    assert_judged(mixed, ("rank-mismatch",))
    assert "(sum)" in mixed.findings[0].message and "(min)" in mixed.findings[0].message
