"""Canaries: what the backend assumes of Inductor's private names."""

import pytest
import torch
from torch.distributed import _functional_collectives as funcol
from torch.fx.experimental.proxy_tensor import make_fx

from graphfence.compat import passes

aten = torch.ops.aten


def traced(function, *tensors):
    return make_fx(function, tracing_mode="fake")(*tensors).graph


@pytest.mark.parametrize(
    "name",
    [
        *("all_reduce", "all_reduce_coalesced", "broadcast", "all_to_all_single"),
        *("all_gather_into_tensor", "reduce_scatter_tensor", "wait_tensor"),
    ],
)
def test_a_functional_op_is_known_by_its_overload_and_its_packet(name):
    graph, op = torch.fx.Graph(), passes.functional_op(name)
    for target in (op, op.overloadpacket):
        assert passes.functional_op_name(graph.call_function(target)) == name
    assert passes.functional_op_name(graph.call_function(funcol.wait_tensor)) == "wait_tensor"
    assert passes.functional_op_name(graph.call_function(aten.add.Tensor)) is None


def test_the_mode_is_expanded_and_the_pass_has_a_cache_identity():
    inductor, runs = passes.inductor_with_pass("reduce-overhead", None, print, [__file__])
    assert runs and inductor.config["triton.cudagraphs"]
    ours = inductor.config["post_grad_custom_post_pass"]
    assert (ours[-1] if isinstance(ours, list) else ours).uuid()


def test_views_are_known_in_dynamos_graph_and_in_atens():
    def program(x):
        return x.t().clone()

    graphs = [traced(program, torch.ones(2, 3))]
    torch.compile(program, backend=lambda module, _: graphs.append(module.graph) or module)(
        torch.ones(2, 3)
    )
    for graph in graphs:
        assert [passes.is_view(node) for node in graph.nodes] == [False, True, False, False]
    source, view, copy, _ = graphs[1].nodes
    assert passes.storages(source) == passes.storages(view) != passes.storages(copy)


@pytest.mark.parametrize(
    ("op", "overwrites"),
    [
        (lambda x, y: x.copy_(y), True),
        (lambda x, y: torch.slice_scatter(x, y), True),
        (lambda x, y: torch.index_put(x, (y.long(),), y), True),
        (lambda x, y: x + y, False),
    ],
)
def test_what_inductor_may_overwrite_is_known(op, overwrites):
    x, *_, last, _ = traced(op, torch.zeros(4), torch.zeros(4)).nodes
    assert passes.overwritten_by(last) == [x] * overwrites


def test_host_work_ends_a_capture_and_device_work_does_not():
    for device, ends in (("cpu", True), ("meta", False)):
        _, node, _ = traced(lambda x: x + 1, torch.ones(2, device=device)).nodes
        assert passes.ends_capture(node) == ends
        with torch._inductor.config.patch({"triton.cudagraphs": True}):
            assert not passes.is_captured(node)
