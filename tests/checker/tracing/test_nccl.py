"""What is particular to NCCL: its stream, its order, and the tensors that it keeps alive."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from checker.runs.judging import assert_judged, finds

from graphfence.checker.runs.job import check_program

on_nccl = partial(finds, device="cuda")


def ones(size=1024):
    return torch.ones(size, device="cuda")


@on_nccl("use-before-wait")
def test_a_read_before_the_wait_is_found():
    x = ones()
    work = dist.all_reduce(x, async_op=True)
    x.sum()  # fault
    work.wait()


@on_nccl("stream-race", "use-before-wait")
def test_a_wait_orders_only_the_stream_that_it_is_called_on():
    x, side = ones(), torch.cuda.Stream()
    work = dist.all_reduce(x, async_op=True)  # fault
    with torch.cuda.stream(side):
        work.wait()
    x.sum()  # fault


@on_nccl("stream-race")
def test_a_synchronous_collective_runs_on_the_current_stream():
    x, side = ones(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        dist.all_reduce(x)  # fault
    x.sum()  # fault


@on_nccl()
def test_a_later_collective_of_the_group_or_a_synchronize_is_as_good_as_a_wait():
    for order in (dist.barrier, lambda: dist.all_reduce(ones()), torch.cuda.synchronize):
        x = ones()
        dist.all_reduce(x, async_op=True)
        order()
        assert x.mean().item() == 2


@on_nccl("use-before-wait")
def test_a_collective_of_another_group_is_not():
    x, other = ones(), dist.new_group()
    dist.all_reduce(x.clone(), group=other)
    work = dist.all_reduce(x, async_op=True)
    dist.all_reduce(ones(), group=other)
    x.sum()  # fault
    work.wait()


@on_nccl()
def test_an_input_may_be_dropped_in_flight():
    out = ones(2 << 16)
    work = dist.all_gather_into_tensor(out, ones(1 << 16), async_op=True)
    ones(1 << 16)
    work.wait()
    ones(1 << 16)


@on_nccl("free-in-flight")
def test_its_storage_may_not_be_resized_in_flight():
    out, shard = ones(2 << 16), ones(1 << 16)
    work = dist.all_gather_into_tensor(out, shard, async_op=True)
    shard.untyped_storage().resize_(0)  # fault
    work.wait()


@on_nccl()
def test_futures_polling_and_the_other_collectives_are_clean():
    x, rank = ones(), dist.get_rank()
    future = dist.all_reduce(x, async_op=True).get_future()
    future.then(lambda done: done.value()[0].div_(2)).wait()
    x.add_(1)
    work = dist.all_reduce(x, async_op=True)
    while not work.is_completed():
        pass
    x.add_(1)
    parts = [ones(), ones()]
    dist.all_gather(parts, x, async_op=True).wait()
    dist.reduce_scatter(x, parts)
    dist.all_to_all(parts, [x + 1, x + 2])
    dist.gather(x, parts if rank == 0 else None)
    dist.all_gather([ones(1), ones(2)], ones(rank + 1), async_op=True).wait()
    dist.all_gather_object([None, None], "x" * rank)
    dist.barrier(async_op=True).wait()
    for async_ops in (False, True):
        with dist._coalescing_manager(device=x.device, async_ops=async_ops) as manager:
            for part in parts:
                dist.all_reduce(part)
        manager.wait()
        torch.stack(parts).sum()


def exchange(sent, received):
    peer = 1 - dist.get_rank()
    return dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, received, peer)]
    )


@on_nccl()
def test_messages_that_are_waited_for_are_clean():
    sent, received = ones(), ones()
    for work in exchange(sent, received):
        work.wait()
    sent.add_(received)
    (dist.recv if dist.get_rank() else dist.send)(sent, 1 - dist.get_rank())
    sent.zero_()


@on_nccl("use-before-wait")
def test_a_batched_receive_that_is_read_early_is_found():
    received = ones()
    works = exchange(ones(), received)
    received.sum()  # fault
    for work in works:
        work.wait()


def symmetric_ones():
    from torch.distributed import _symmetric_memory

    buffer = _symmetric_memory.empty(1024, device="cuda")
    _symmetric_memory.rendezvous(buffer, dist.group.WORLD)
    return buffer.fill_(1)


@on_nccl("stream-race")
def test_a_symmetric_all_reduce_is_a_kernel_of_its_stream():
    buffer, side = symmetric_ones(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.ops.symm_mem.one_shot_all_reduce(buffer, "sum", dist.group.WORLD.group_name)  # fault
    buffer.zero_()  # fault
    torch.cuda.synchronize()


@on_nccl("rank-mismatch")
def test_dtypes_that_differ_are_found_in_a_replay():
    x = ones().to(torch.float16 if dist.get_rank() else torch.bfloat16)
    dist.all_reduce(ones())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        dist.all_reduce(x)  # fault
    graph.replay()
    torch.cuda.synchronize()


@on_nccl()
def test_gloo_on_cuda_tensors_is_clean_when_waited_for():
    x = ones()
    dist.all_reduce(x, group=dist.new_group(backend="gloo"), async_op=True).wait()
    assert x.mean().item() == 2


@on_nccl("free-in-flight")
def test_a_parameter_may_not_be_given_other_data_in_flight():
    out, shard = ones(2 << 16), ones(1 << 16)
    work = dist.all_gather_into_tensor(out, shard, async_op=True)
    shard.data = ones(0)  # fault
    work.wait()


@on_nccl()
def test_a_communication_stream_with_both_its_edges_is_clean():
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    for _ in range(3):
        x = ones() * 2
        side.wait_stream(main)
        with torch.cuda.stream(side):
            out = ones(2048)
            dist.all_gather_into_tensor(out, x)
        ones().sum()
        main.wait_stream(side)
        out.sum()


@on_nccl("use-before-wait", "stream-race")
def test_the_host_may_not_copy_out_a_result_before_its_wait():
    x = ones()
    work = dist.all_reduce(x, async_op=True)
    x.cpu()  # fault
    work.wait()


@on_nccl("never-waited")
def test_a_collective_that_nothing_orders_is_never_waited():
    dist.all_reduce(ones(), async_op=True)  # fault


START = """\
import torch, torch.distributed as dist
torch.set_default_device("cuda")
dist.init_process_group("nccl")
rank, x, groups = dist.get_rank(), torch.ones(8), [dist.new_group(), dist.new_group()]
for group in (None, *groups):
    dist.all_reduce(x, group=group)
x.sum().item()
"""
FATAL = {
    "waited after the capture": (
        "crosses-capture",
        "with torch.cuda.graph(torch.cuda.CUDAGraph()):\n"
        "    work = dist.all_reduce(x, async_op=True)\nwork.wait()",
    ),
    "launched before the capture": (
        "crosses-capture",
        "work = dist.all_reduce(x, async_op=True)\n"
        "with torch.cuda.graph(torch.cuda.CUDAGraph()):\n    work.wait()\n    x.sum()",
    ),
    "groups in opposite orders": (
        "deadlock",
        "for group in groups[:: 1 if rank else -1]:\n    dist.all_reduce(x, group=group)\nx.cpu()",
    ),
    "both receive first": ("deadlock", "dist.recv(x, 1 - rank)\ndist.send(x, 1 - rank)\nx.cpu()"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", FATAL)
def test_a_fault_that_would_crash_or_hang_is_named_and_the_run_ends(name, tmp_path):
    rule, body = FATAL[name]
    (tmp_path / "job.py").write_text(START + body)
    report = check_program([str(tmp_path / "job.py")], 2)
    assert_judged(report, (rule,))
    assert min(site.location.line for site in report.findings[0].sites) > START.count("\n")
