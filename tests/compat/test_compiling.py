"""Canaries: a PyTorch that drops a private name of the runtime's fails here."""

import torch
from torch._inductor.cudagraph_trees import ExecutionState

from graphfence.compat import collectives, compiling


def test_a_marked_dimension_compiles_once():
    graphs = []
    double = torch.compile(
        lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False
    )
    for size in (2, 3):
        x = torch.ones(size)
        compiling.mark_dynamic(x, 0)
        double(x)
    assert len(graphs) == 1


def test_the_names_of_cudagraph_trees():
    x = torch.ones(1)
    compiling.mark_static_address(x)
    assert x._dynamo_static_input_type == "unguarded"
    assert {"WARMUP", "RECORDING", "EXECUTION"} <= ExecutionState.__members__.keys()


def test_the_names_of_the_collectives():
    assert {"empty", "rendezvous"} <= vars(collectives.symmetric_memory()).keys()
    for name in ("all_reduce", "all_reduce_", "all_gather_into_tensor", "wait_tensor"):
        assert hasattr(collectives.functional, name)
