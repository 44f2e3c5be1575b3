"""The backend on real process groups, against eager with every collective waited at once."""

import copy

import fenced_programs as programs
import pytest
import torch
import torch.distributed as dist
from rank_pool import DEVICES, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from graphfence import GraphfenceError, checking
from graphfence.backend import fence
from graphfence.backend.compiler import compile_fenced
from graphfence.backend.nodes import is_wait

NAMES = [program.__name__ for program in programs.NEED_REPAIR]


def count_wrong(name, calls, device, settings):
    return programs.wrong_calls(getattr(programs, name), calls, device, **settings)


@pytest.mark.parametrize("name", NAMES)
def test_a_repaired_program_is_clean_and_right_in_every_call(name):
    assert on_ranks(count_wrong, name, 50, "cpu", {}) == [0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*NAMES, "host_work_in_flight"])
def test_a_repaired_program_is_clean_and_right_under_cuda_graphs(name):
    settings = {"mode": "reduce-overhead"}
    assert on_ranks(count_wrong, name, 10, "cuda", settings, device="cuda") == [0, 0]


def faults_of_stock_inductor():
    with pytest.raises(GraphfenceError, match="use-before-wait"):
        programs.wrong_calls(programs.no_wait, 4, backend="inductor")
    return programs.wrong_calls(programs.no_wait, 20, checked_calls=0, backend="inductor")


def test_the_oracle_and_the_checker_catch_stock_inductor():
    assert sum(on_ranks(faults_of_stock_inductor)) > 0


def test_repairs_hold_with_dynamic_shapes():
    assert on_ranks(count_wrong, "wait_on_view", 50, "cpu", {"dynamic": True}) == [0, 0]


def test_repairs_hold_in_the_cpp_wrapper():
    settings = {"options": {"cpp_wrapper": True}, "checked_calls": 0}
    assert on_ranks(count_wrong, "wait_on_copy", 50, "cpu", settings) == [0, 0]


def graph_with_a_joint_wait():
    ops, graphs = torch.ops._c10d_functional, []

    def program(x):
        first, second = ops.wait_tensors([ops.all_reduce(x + n, "sum", "0") for n in (0, 1)])
        return first * second

    def fenced(module, _):
        graphs.append((fence.fence_traced(module.graph), module.graph))
        module.recompile()
        return module

    products = [torch.compile(program, backend=b)(torch.ones(1)) for b in (fenced, compile_fenced)]
    repairs, graph = graphs[0]
    return [each.item() for each in products], len(repairs), sum(map(is_wait, graph.nodes))


@pytest.mark.skipif(
    not hasattr(torch.ops._c10d_functional, "wait_tensors"), reason="this PyTorch lacks the op"
)
def test_one_wait_for_several_collectives_needs_no_repair():
    assert on_ranks(graph_with_a_joint_wait) == [([8, 8], 0, 2)] * 2


class CopyToRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return programs.total(grad) @ grad


def gradients_with_no_waits(device):
    def loss(x, w):
        return (programs.gather(CopyToRanks.apply(x) @ w).t() @ programs.gather(w @ w)).sum()

    def gradients(function, seed):
        torch.manual_seed(seed + dist.get_rank())
        x, w = torch.randint(-1, 2, (2, 16, 16)).to(device, torch.double).unbind()
        return torch.autograd.grad(function(x.requires_grad_(), w.requires_grad_()), (x, w))

    compiled = torch.compile(loss, backend="graphfence", fullgraph=True)
    with programs.Synchronous():
        expected = [gradients(loss, seed) for seed in range(10)]
    with checking():
        actual = [gradients(compiled, seed) for seed in range(10)]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    return True


@pytest.mark.parametrize("device", DEVICES)
def test_the_backward_pass_is_fenced(device):
    assert all(on_ranks(gradients_with_no_waits, device, device=device))


def dtensor_step(device):
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)).to(device)
    mesh = init_device_mesh(device, (2,))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel(output_layouts=Shard(0))}
    sharded = parallelize_module(copy.deepcopy(whole), mesh, plan)

    @torch.compile(backend="graphfence", fullgraph=True)
    def forward(x):
        rows = DTensor.from_local(sharded(x), mesh, [Shard(0)])
        return rows.redistribute(mesh, [Replicate()], async_op=True).to_local()

    x = torch.randn(4, 8, device=device)
    outputs = [whole(x), forward(x)]
    for output in outputs:
        output.square().sum().backward()
    torch.testing.assert_close(*outputs)
    for part, full in zip(sharded.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(part.grad.full_tensor(), full.grad)
    return True


@pytest.mark.parametrize("device", DEVICES)
def test_a_dtensor_step_matches_the_unsharded_model(device):
    assert all(on_ranks(dtensor_step, device, device=device))


def ranks_use_results_differently():
    rank = dist.get_rank()

    def program(x, w):
        unused, first, second = programs.total(x @ x), programs.total(x @ w), programs.total(w @ x)
        return (first @ w) @ second @ unused if rank == 0 else (second @ w) @ first

    return programs.wrong_calls(program, 5)


def test_collectives_keep_their_order_whatever_each_rank_does_with_them():
    assert on_ranks(ranks_use_results_differently) == [0, 0]
