"""Every way to a collective on Gloo: each is seen, and owns just its own buffers."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from checker.runs.judging import assert_judged, finds, report_of
from rank_pool import on_ranks
from torch import nn

from graphfence.checker.tracing.collectives.c10d_ops import SPECS

ops = torch.ops._c10d_functional


def launches(source, target, rank):
    """For each collective: a launch that reads `source` and writes `target` on rank 0."""
    parts, is_root, peer = list(target.chunk(2)), rank == 0, 1 - rank
    half, later = source[:4], {"async_op": True}

    def coalesced():
        with dist._coalescing_manager(async_ops=True) as manager:
            for part in parts:
                dist.all_reduce(part)
        return [manager]

    def batch():
        messages = [dist.P2POp(dist.isend, source, peer), dist.P2POp(dist.irecv, target, peer)]
        return dist.batch_isend_irecv(messages)

    def gather_and(launch):
        return [dist.all_gather_into_tensor(torch.empty(16), source, **later), launch()]

    return {
        "all_reduce": lambda: gather_and(lambda: dist.all_reduce(target, **later)),
        "broadcast": lambda: [
            dist.broadcast(x, i, **later) for i, x in enumerate((source, target))
        ],
        "reduce": lambda: gather_and(lambda: dist.reduce(target, 0, **later)),
        "all_gather": lambda: [dist.all_gather(parts, half, **later)],
        "all_gather_into_tensor": lambda: [dist.all_gather_into_tensor(target, half, **later)],
        "reduce_scatter": lambda: [dist.reduce_scatter(parts[0], list(source.chunk(2)), **later)],
        "reduce_scatter_tensor": lambda: [dist.reduce_scatter_tensor(parts[0], source, **later)],
        "gather": lambda: [dist.gather(half, parts if is_root else None, **later)],
        "scatter": lambda: [dist.scatter(parts[0], [half, half] if is_root else None, **later)],
        "all_to_all_single": lambda: [dist.all_to_all_single(target, source, **later)],
        "messages": lambda: [dist.isend(source, peer), dist.irecv(target, peer)],
        "any_source": lambda: [dist.isend(source, peer), dist.irecv(target)],
        "batch": batch,
        "coalesced": lambda: gather_and(lambda: coalesced()[0]),
        "method": lambda: gather_and(lambda: dist.group.WORLD.allreduce([target])),
    }


TOUCHES = {
    "read the input": (lambda source, target: source.sum(), ()),
    "write the input": (lambda source, target: source.zero_(), ("write-in-flight",)),
    "read the output": (lambda source, target: target.sum(), ("use-before-wait",)),
    "write the output": (lambda source, target: target.zero_(), ("write-in-flight",)),
}


def touch_in_flight(name):
    def program(touch):
        source, target = torch.ones(8), torch.ones(8)
        works = launches(source, target, dist.get_rank())[name]()
        if dist.get_rank() == 0:
            touch(source, target)
        for work in works:
            work.wait()
        source.add_(1)
        target.add_(1)

    return [report_of(lambda touch=touch: program(touch)) for touch, _ in TOUCHES.values()]


@pytest.mark.parametrize("name", launches(torch.ones(8), torch.ones(8), 0))
def test_a_collective_owns_its_buffers_until_its_wait(name):
    reports, _ = on_ranks(touch_in_flight, name)
    for report, (_, rules) in zip(reports, TOUCHES.values(), strict=True):
        assert_judged(report, rules)
        assert all(finding.ranks == (0,) for finding in report.findings)


@pytest.mark.parametrize("name", SPECS)
def test_the_table_names_every_tensor_argument_of_its_op(name):
    """This also covers the ops that only NCCL runs, such as `gather_into_tensor_`."""
    arguments = getattr(torch.ops.c10d, name).default._schema.arguments
    tensors = {argument.name for argument in arguments if "Tensor" in str(argument.type)}
    # A barrier's tensor only names the device, and Python's all_reduce passes no sparse indices.
    expected = set() if "barrier" in name else tensors - {"sparse_indices"}
    assert {SPECS[name].reads, SPECS[name].writes} - {""} == expected


def functional_launches(x, group):
    newer = {
        "reduce": lambda: ops.reduce(x, 0, "sum", group),
        "gather": lambda: ops.gather(x, 0, group),
        "scatter": lambda: ops.scatter(x, 0, group),
    }
    return {
        **{name: launch for name, launch in newer.items() if hasattr(ops, name)},
        "all_reduce": lambda: ops.all_reduce(x, "sum", group),
        "all_reduce_": lambda: ops.all_reduce_(x, "sum", group),
        "all_reduce_coalesced": lambda: ops.all_reduce_coalesced([x, x], "sum", group),
        "all_gather": lambda: ops.all_gather_into_tensor(x, 2, group),
        "all_gather_out": lambda: ops.all_gather_into_tensor_out(x, 2, group, out=torch.ones(16)),
        "all_gather_coalesced": lambda: ops.all_gather_into_tensor_coalesced([x, x], 2, group),
        "reduce_scatter": lambda: ops.reduce_scatter_tensor(x, "sum", 2, group),
        "scatter_coalesced": lambda: ops.reduce_scatter_tensor_coalesced([x, x], "sum", 2, group),
        "all_to_all": lambda: ops.all_to_all_single(x, [4, 4], [4, 4], group),
        "broadcast": lambda: ops.broadcast(x, 0, group),
    }


def read_functional(name):
    def program(early):
        outputs = functional_launches(torch.ones(8), dist.group.WORLD.group_name)[name]()
        outputs = outputs if isinstance(outputs, list) else [outputs]
        if early:
            outputs[-1].sum()
        for output in outputs:
            ops.wait_tensor(output).add_(1)

    return report_of(lambda: program(True)), report_of(lambda: program(False))


@pytest.mark.parametrize("name", functional_launches(None, ""))
def test_a_functional_collective_owns_its_output_until_wait_tensor(name):
    (early, late), _ = on_ranks(read_functional, name)
    assert_judged(early, ("use-before-wait",))
    assert_judged(late, ())


@pytest.mark.skipif(not hasattr(ops, "wait_tensors"), reason="this PyTorch has no wait_tensors")
@finds()
def test_one_wait_for_several_functional_collectives_is_clean():
    outputs = [ops.all_reduce(torch.ones(8), "sum", dist.group.WORLD.group_name) for _ in range(2)]
    assert [total.sum().item() for total in ops.wait_tensors(outputs)] == [16, 16]


@finds()
def test_the_input_of_a_functional_all_reduce_is_copied_and_free_at_once():
    x = torch.ones(8)
    total = funcol.all_reduce(x, "sum", dist.group.WORLD)
    x.zero_()
    assert total.tolist() == [2] * 8


@finds()
def test_object_collectives_of_different_sizes_are_clean():
    rank, mine = dist.get_rank(), "x" * 99 * dist.get_rank()
    dist.all_gather_object([None, None], mine)
    dist.broadcast_object_list([mine, rank])
    dist.gather_object(mine, None if rank else [None, None])
    dist.scatter_object_list([None], None if rank else ["a", "b" * 99])
    (dist.recv_object_list if rank else dist.send_object_list)([mine], 1 - rank)
    dist.monitored_barrier()


@finds()
def test_an_uneven_all_to_all_is_clean():
    rank = dist.get_rank()
    sends, receives = ([1, 3], [1, 0]) if rank == 0 else ([0, 2], [3, 2])
    received = torch.empty(sum(receives), 2)
    dist.all_to_all_single(received, torch.ones(sum(sends), 2), receives, sends)
    received.sum()


@finds()
def test_messages_are_matched_by_tag_and_not_by_order():
    peer, small, large = 1 - dist.get_rank(), torch.ones(2), torch.ones(9)
    if peer:
        works = [dist.isend(small, peer, tag=1), dist.isend(large, peer, tag=2)]
    else:
        works = [dist.irecv(large, peer, tag=2), dist.irecv(small, peer, tag=1)]
    for work in works:
        work.wait()


@finds()
def test_a_sparse_all_reduce_of_different_densities_is_clean():
    x = torch.eye(4)[: dist.get_rank() + 1].sum(0).to_sparse()
    dist.all_reduce(x)


@finds("write-in-flight")
def test_two_collectives_on_one_buffer_race_on_gloo():
    x = torch.ones(8)
    first = dist.all_reduce(x, async_op=True)  # fault
    dist.all_reduce(x)  # fault
    first.wait()


@finds("use-before-wait")
def test_a_collective_may_not_take_an_unfinished_output_as_its_input():
    x = torch.ones(8)
    first = dist.all_reduce(x, async_op=True)
    dist.all_gather_into_tensor(torch.empty(16), x)  # fault
    first.wait()


@finds()
def test_a_gather_into_the_buffer_that_holds_its_input_is_clean():
    whole = torch.ones(8)
    dist.all_gather_into_tensor(whole, whole.chunk(2)[dist.get_rank()], async_op=True).wait()
    whole.sum()


@finds("use-before-wait")
def test_a_subgroup_is_checked_like_any_other():
    x, group = torch.ones(8), dist.new_group([0, 1])
    work = dist.all_reduce(x, group=group, async_op=True)
    x.sum()  # fault
    work.wait()


def reduced_in_hooks():
    layer, works = nn.Linear(4, 4), []
    layer.weight.register_post_accumulate_grad_hook(
        lambda weight: works.append(dist.all_reduce(weight.grad, async_op=True))
    )
    layer(torch.ones(2, 4)).sum().backward()
    return layer, works


@finds("use-before-wait")
def test_an_optimizer_may_not_step_before_a_backward_hooks_collective_ends():
    layer, works = reduced_in_hooks()
    torch.optim.SGD(layer.parameters(), lr=0.1, foreach=True).step()  # fault
    works[0].wait()


@finds("write-in-flight", "use-before-wait")
def test_a_second_backward_pass_may_not_add_to_a_gradient_in_flight():
    layer, works = reduced_in_hooks()
    layer(torch.ones(2, 4)).sum().backward()  # fault
    for work in works:
        work.wait()


@finds()
def test_a_backward_hook_whose_wait_is_queued_on_the_engine_is_clean():
    def reduce(weight):
        work = dist.all_reduce(weight.grad, async_op=True)
        torch.autograd.Variable._execution_engine.queue_callback(work.wait)

    layer = nn.Linear(4, 4)
    layer.weight.register_post_accumulate_grad_hook(reduce)
    for _ in range(2):
        layer(torch.ones(2, 4)).sum().backward()
        layer.weight.grad.sum()


@finds()
def test_collectives_that_autograd_differentiates_are_clean():
    from torch.distributed.nn import functional

    x = torch.ones(4, requires_grad=True)
    functional.all_reduce(torch.cat(functional.all_gather(x))).sum().backward()
    funcol.all_gather_tensor_autograd(x, 0, dist.group.WORLD).square().sum().backward()
    funcol.all_to_all_single_autograd(x, None, None, dist.group.WORLD).square().sum().backward()
    x.grad.sum()


def train_with(hook, state=None, steps=3, **options):
    net = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 16))
    model = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.001, **options)
    if hook is not None:
        model.register_comm_hook(state, hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        model(torch.randn(4, 16)).sum().backward()
        optimizer.step()
    return model


@finds()
def test_ddps_options_and_stock_hooks_are_clean():
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    train_with(None, static_graph=True)
    train_with(default_hooks.allreduce_hook, gradient_as_bucket_view=True)
    train_with(default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook))
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    net = nn.parallel.DistributedDataParallel(nn.Linear(16, 16))
    net.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for _ in range(4):
        net(torch.ones(4, 16)).sum().backward()
    model = train_with(None)
    with model.no_sync():
        model(torch.randn(4, 16)).sum().backward()
    for divide in (True, False):
        with model.join(divide_by_initial_world_size=divide):
            for _ in range(1 + dist.get_rank()):
                model(torch.randn(4, 16)).sum().backward()


@finds("write-in-flight", "use-before-wait")
def test_a_ddp_hook_that_scales_its_bucket_too_early_is_found():
    def hook(state, bucket):
        future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        bucket.buffer().div_(2)  # fault
        return future.then(lambda done: done.value()[0])

    train_with(hook)


@finds("use-before-wait")
def test_a_ddp_hook_whose_future_does_not_follow_its_collective_is_found():
    works = []

    def hook(state, bucket):
        works.append(dist.all_reduce(bucket.buffer(), async_op=True))  # fault
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    train_with(hook, steps=1)
    for work in works:
        work.wait()


@finds("use-before-wait")
def test_a_dtensors_local_shard_is_a_buffer_like_any_other():
    from torch.distributed.tensor import DTensor, Shard

    x = DTensor.from_local(torch.ones(4), dist.init_device_mesh("cpu", (2,)), [Shard(0)])
    work = dist.all_reduce(x.to_local(), async_op=True)
    x * 2  # fault
    work.wait()


@finds("strided-buffer")
def test_a_column_is_not_a_buffer_for_gloo():
    dist.all_reduce(torch.ones(4, 4)[:, 0])  # fault


@finds("strided-buffer")
def test_a_transpose_on_one_rank_sums_the_wrong_elements():
    x = torch.ones(4, 4)
    dist.all_reduce(x.t() if dist.get_rank() else x)  # fault


@finds()
def test_views_that_gloo_takes_for_what_they_are_are_clean():
    x = torch.arange(16.0).view(4, 4)
    dist.all_reduce(x.t())
    dist.all_reduce(x[1])
    parts = [torch.empty(4), torch.empty(4)]
    dist.all_gather(parts, x[:, 0])
    assert torch.equal(parts[0], x[:, 0])


@finds("rank-mismatch")
def test_reductions_that_differ_are_found():
    reduction = dist.ReduceOp.MAX if dist.get_rank() else dist.ReduceOp.SUM
    dist.all_reduce(torch.ones(4), reduction)  # fault


@finds("rank-mismatch")
def test_shapes_that_differ_are_found_also_with_equal_sizes():
    dist.all_reduce(torch.ones((2, 3) if dist.get_rank() else (3, 2)))  # fault
