"""What the checker cannot follow is named, and leaves the run with no verdict."""

import pytest
import torch
import torch.distributed as dist
from checker.runs.judging import report_of
from rank_pool import on_ranks

from graphfence.checker.tracing.collectives.c10d_ops import SPECS
from graphfence.checker.tracing.collectives.namespaces import KINDS, kind_of_op
from graphfence.checker.tracing.ops.schemas import roles
from graphfence.compat import groups


def every_op():
    import torch.distributed._functional_collectives
    import torch.distributed._symmetric_memory
    import torch.distributed.tensor

    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.partition(".")
        namespace, _, short = name.partition("::")
        op = getattr(getattr(getattr(torch.ops, namespace), short), overload or "default")
        # Ours are registered once another test has imported them, and call PyTorch's.
        if namespace != "graphfence":
            yield name, op


def test_every_collective_op_of_pytorch_is_modelled_or_reported():
    handled = {
        "launch": {"nothing"},
        "body": {"open", "special"},
        "kernel": {"symmetric"},
        "local": {"nothing", "plain", "open"},
        "unseen": {"unseen"},
    }
    walked = 0
    for name, op in every_op():
        arguments = [argument.name for argument in op._schema.arguments]
        if kind_of_op(name) or {"group_name", "process_group"}.intersection(arguments):
            walked += 1
            assert name in KINDS, f"decide what the checker makes of {op._schema}"
            assert roles(op).kind in handled[KINDS[name]], name
            assert (KINDS[name] == "launch") == (name.removeprefix("c10d::") in SPECS)
            assert KINDS[name] != "kernel" or "group_name" in arguments
    assert walked > 70


def unknown_op():
    with torch.library._scoped_library("_c10d_functional", "FRAGMENT") as library:
        library.define("gossip(Tensor x) -> Tensor")
        library.impl("gossip", torch.clone, "CPU")
        torch.ops._c10d_functional.gossip(torch.ones(2))


def group_in_python():
    class Lonely(dist.ProcessGroup):
        def allreduce(self, tensors, options=None):
            return None

    Lonely(0, 2).allreduce([torch.ones(2)])


def group_by_hand():
    store = dist.PrefixStore("by hand", dist.distributed_c10d._get_default_store())
    rank, kind = dist.get_rank(), dist.ProcessGroup.BackendType.GLOO
    group = dist.ProcessGroup(store, rank, 2)
    group._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(store, rank, 2))
    group.allreduce([torch.ones(2)]).wait()


def backend_of_a_group():
    dist.group.WORLD._get_backend(torch.device("cpu")).allreduce([torch.ones(2)]).wait()


def sparse_in_flight():
    dist.all_reduce(torch.ones(2).to_sparse(), async_op=True).wait()


def without_a_gpu(call):
    """The tap speaks before the call, which can only fail here."""
    with pytest.raises((TypeError, AttributeError, RuntimeError)):
        call()


BYPASSES = {
    "sparse": sparse_in_flight,
    "nccl.all_reduce": lambda: without_a_gpu(lambda: torch.cuda.nccl.all_reduce(0, comms=[0])),
    "symmetric memory": lambda: without_a_gpu(lambda: groups.SymmetricMemory.get_buffer()),
    "_c10d_functional::gossip": unknown_op,
    "Lonely.allreduce": group_in_python,
    "did not make": group_by_hand,
    "ProcessGroupGloo.allreduce": backend_of_a_group,
}


def bypassing(name):
    return report_of(lambda: (dist.barrier(), BYPASSES[name]()))


@pytest.mark.parametrize("name", BYPASSES)
def test_a_bypass_is_named_and_gets_no_verdict(name):
    report, _ = on_ranks(bypassing, name)
    assert report.verdict == "incomplete"
    assert name in report.coverage.unseen[0] and name in report.incomplete[0]
