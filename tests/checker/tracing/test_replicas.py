"""Replicas that drift are found. Shards, experts and stages that began equal are no replicas."""

from functools import partial

import torch
import torch.distributed as dist
from checker.runs.judging import assert_judged, finds, report_of
from rank_pool import on_ranks
from torch import nn

from graphfence.checker.analysis.outcome import NO_STEPS, Coverage, Report
from graphfence.checker.report.merge import merge
from graphfence.checker.report.text import render_text

compared = partial(finds, replicas=True)


def seeded(*layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), *(layer() for layer in layers))


def train(model, before=lambda step: None, after=lambda: None, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        model(torch.arange(4.0) ** (1 + dist.get_rank())).cumsum(0).square().sum().backward()
        before(step)
        optimizer.step()
        after()


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= dist.get_world_size()


def drift_from(first):
    def program():
        net = seeded()
        every = list(net.parameters())
        train(net, lambda step: average(p.grad for p in every[: 4 if step < first else 3]), steps=5)

    return report_of(program, replicas=True), report_of(program)


def test_drift_in_the_first_steps_is_found_by_default_with_its_parameter_step_and_use():
    for report in on_ranks(drift_from, 2)[0]:
        assert_judged(report, ("replica-drift",))
        (finding,) = report.findings
        assert finding.message.startswith("model.1.bias began equal on ranks 0-1")
        assert finding.message.endswith("after step 2")
        assert finding.sites[1].location.source.startswith("model(torch.arange(4.0)")


def test_later_drift_is_found_when_asked_and_otherwise_said_to_be_unchecked():
    (asked, plain), _ = on_ranks(drift_from, 4)
    assert asked.findings[0].message.endswith("after step 4")
    assert_judged(plain, ())
    assert any("after the first 3 steps" in note for note in plain.coverage.trusted)


@finds()
def test_ranks_that_average_their_parameters_every_few_steps_are_clean_by_default():
    model, steps = seeded(), iter(range(1, 8))
    values = [each.data for each in model.parameters()]
    train(model, after=lambda: next(steps) % 5 or average(values), steps=7)


@finds("replica-drift")
def test_one_flipped_bit_of_a_large_parameter_is_a_drift():
    weight = nn.Parameter(torch.ones(300, 301, dtype=torch.bfloat16))
    dist.broadcast(weight.data, 0)
    weight.grad = torch.zeros_like(weight)
    weight.grad[123, 45] = dist.get_rank() * 2**-8
    torch.optim.SGD([weight], lr=1).step()  # fault


@finds("replica-drift")
def test_a_compiled_optimizer_step_is_compared():
    model = nn.parallel.DistributedDataParallel(nn.LayerNorm(4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.module(torch.arange(4.0) ** (1 + dist.get_rank())).cumsum(0).sum().backward()
    torch.compile(lambda: optimizer.step(), backend="eager")()


@finds()
def test_a_new_optimizer_for_each_round_is_clean_even_if_the_old_one_is_still_alive():
    model, kept = seeded(), []
    for _ in range(2):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        kept += [optimizer] * dist.get_rank()
        model(torch.arange(4.0) ** (1 + dist.get_rank())).cumsum(0).sum().backward()
        optimizer.step()
        average(each.data for each in model.parameters())


def split_and_trained():
    def program():
        model = split_model()
        train(model, lambda _: average(each.grad for each in model[0].parameters()))

    return report_of(program)


def test_the_parameters_that_were_not_compared_are_listed():
    report, _ = on_ranks(split_and_trained)
    assert_judged(report, ())
    assert report.coverage.uncompared == ("model.1.weight", "model.1.bias")
    assert "replica: model.1.weight, model.1.bias\n" in render_text(report)


def test_a_suite_says_that_no_optimizer_stepped_only_if_none_of_its_jobs_did():
    idle = Report(1, coverage=Coverage(collectives=1, trusted=(NO_STEPS,)))
    training = Report(1, coverage=Coverage(collectives=1, optimizer_steps=2))
    assert merge([idle, idle], 2).coverage.trusted == (NO_STEPS,)
    assert merge([idle, training], 2).coverage.trusted == ()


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
