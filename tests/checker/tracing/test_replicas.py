"""Replicas that drift are found. Shards, experts and stages that began equal are no replicas."""

from functools import partial

import torch
import torch.distributed as dist
from checker.runs.judging import assert_judged, finds, report_of
from rank_pool import on_ranks
from torch import nn

compared = partial(finds, replicas=True)


def seeded(*layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), *(layer() for layer in layers))


def train(model, before=lambda step: None, after=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 4):
        optimizer.zero_grad()
        model(torch.arange(4.0) ** (1 + dist.get_rank())).cumsum(0).square().sum().backward()
        before(step)
        optimizer.step()
        after()


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= dist.get_world_size()


def late_drift():
    def program():
        net = seeded()
        every = list(net.parameters())
        train(net, lambda step: average(each.grad for each in every[: 4 if step < 2 else 3]))

    return report_of(program, replicas=True), report_of(program)


def test_the_parameter_and_the_first_step_are_named_and_only_when_asked():
    (asked, plain), _ = on_ranks(late_drift)
    assert_judged(asked, ("replica-drift",))
    assert asked.findings[0].message.startswith("model.1.bias began equal on ranks 0-1")
    assert asked.findings[0].message.endswith("after step 2")
    assert_judged(plain, ())


@compared("replica-drift")
def test_a_forward_pass_that_goes_around_ddp_drifts():
    model = nn.parallel.DistributedDataParallel(nn.LayerNorm(4))
    train(model.module)


@compared("replica-drift")
def test_a_replicated_dtensor_with_a_gradient_of_its_own_drifts():
    from torch.distributed.tensor import DTensor

    mesh = dist.init_device_mesh("cpu", (2,))
    dist.barrier()
    gain = nn.Parameter(DTensor.from_local(torch.ones(4), mesh))
    gain.grad = DTensor.from_local(torch.full((4,), float(dist.get_rank())), mesh)
    torch.optim.SGD([gain], lr=0.1).step()  # fault


@compared("replica-drift")
def test_a_constant_whose_gradient_is_reduced_is_a_replica():
    gain = nn.Parameter(torch.zeros(4))
    gain.grad = torch.ones(4)
    dist.all_reduce(gain.grad)
    torch.optim.SGD([gain], lr=0.1 + dist.get_rank()).step()  # fault


@compared()
def test_one_with_nothing_to_show_may_be_a_shard():
    columns = nn.Parameter(torch.zeros(4))
    columns.grad = torch.ones(4) * dist.get_rank()
    dist.all_reduce(torch.ones(1))
    torch.optim.SGD([columns], lr=0.1).step()


def split_model():
    """Column-parallel: weights of its own on each rank, and a bias that starts at zero."""
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4))
    nn.init.zeros_(model[1].bias)
    dist.reduce_scatter_tensor(torch.ones(1), torch.ones(2))
    return model


@compared("replica-drift")
def test_a_norm_under_sequence_parallelism_is_a_replica():
    train(split_model())


@compared()
def test_the_bias_of_a_shard_is_not():
    model = split_model()
    train(model, lambda _: average(each.grad for each in model[0].parameters()))


@compared()
def test_parameters_that_are_averaged_after_each_step_are_clean():
    model = seeded()
    train(model, after=lambda: average(each.data for each in model.parameters()))


@compared()
def test_experts_from_one_seed_are_no_replicas():
    model = seeded()
    model.add_module("expert", nn.Linear(4, 4))
    train(model, lambda _: average(each.grad for each in model[:2].parameters()))


@compared()
def test_nor_are_stages():
    (dist.recv if dist.get_rank() else dist.send)(torch.ones(1), 1 - dist.get_rank())
    train(seeded())


@compared()
def test_an_optimizer_inside_another_steps_only_its_own_part():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.parallel.DistributedDataParallel(seeded())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    for _ in range(2):
        model(torch.arange(4.0) + dist.get_rank()).square().sum().backward()
        optimizer.step()
