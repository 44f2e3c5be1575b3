"""Canaries: the private names that the checker's taps use exist, and act as the taps assume."""

import _thread
import builtins
import inspect
import sys
import weakref
from collections import namedtuple

import pytest
import torch
import torch.distributed as dist

from graphfence.checker.tracing.collectives.c10d_ops import SPECS
from graphfence.checker.tracing.taps import tapped
from graphfence.checker.tracing.tracer import Tracer
from graphfence.compat import cpython, dispatch, generated, groups
from graphfence.compat.hooks import MissingHookError, hook, native_flag


def test_a_missing_name_is_named():
    with pytest.raises(MissingHookError, match=r"has no torch\._C\.absent"):
        hook("torch._C:absent")
    with pytest.raises(MissingHookError, match="has no c10::absent"):
        native_flag("c10::absent")


@pytest.mark.parametrize(
    ("name", "leading"),
    [
        (generated.LOAD, ["key", "path", "linemap"]),
        (generated.CACHE_KEY, ["self", "gm"]),
        (generated.RUN_GRAPH, ["self", "inputs"]),
        (generated.ENTER_NODE, ["self", "node"]),
        (generated.ADD_SUBGRAPH, ["self", "name", "subgraph_code"]),
        (generated.RUN_TRITON, ["self", "args"]),
        *zip(groups.JOIN_SIGNALS, [["joinable"], ["self", "is_joined_rank"]], strict=True),
    ],
)
def test_a_patched_method_takes_the_arguments_that_its_tap_expects(name, leading):
    assert list(inspect.signature(hook(name)).parameters)[: len(leading)] == leading


def test_groups_and_stores_are_made_from_the_arguments_that_their_taps_expect():
    def parameters(place):
        return " ".join(inspect.signature(getattr(*place)).parameters)

    leading = "group_size group_rank global_ranks_in_group backend store group_name"
    assert parameters(groups.MAKE_GROUP).startswith(leading)
    assert parameters(groups.MAKE_STORE).startswith("hostname port")


def test_every_op_of_c10d_is_known_with_the_names_of_its_buffers():
    ops = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    assert {name.removeprefix("c10d::") for name in ops} - {"check_for_nan"} == set(SPECS)
    for name, spec in SPECS.items():
        schema = dispatch.schema(getattr(torch.ops.c10d, name).default)
        named = {spec.reads, spec.writes, spec.agreed, spec.alike, *spec.dense} - {""}
        assert named | {"process_group"} <= {argument.name for argument in schema.arguments}


def test_batches_and_futures_are_where_the_taps_patch_them():
    assert all(hasattr(dist.ProcessGroup, name) for name in (groups.START_BATCH, groups.END_BATCH))
    assert issubclass(torch.futures.Future, groups.Future)
    assert "_collect_all" in inspect.getsource(torch.futures.wait_all)


def test_the_last_reference_to_a_storage_is_told_from_a_tensors():
    tensor = torch.ones(1)
    storage = tensor.untyped_storage()
    assert not dispatch.is_last_reference(storage)
    tensor.data = torch.ones(1)
    assert dispatch.is_last_reference(storage)


def test_a_hook_knows_that_it_is_in_a_backward_pass_and_in_which_node():
    seen, x = [], torch.ones(1, requires_grad=True)
    x.register_hook(
        lambda _: seen.append((dispatch.in_backward(), dispatch.autograd_node().name()))
    )
    x.sum().backward()
    assert seen == [(True, "torch::autograd::AccumulateGrad")]
    assert not dispatch.in_backward()


def test_dynamo_leaves_hidden_code_alone_and_says_when_it_compiles():
    def hidden(x):
        return x.sin()

    def backend(graph, _):
        seen.append((dispatch.is_compiling(), [node.target for node in graph.graph.nodes]))
        return graph

    seen = []
    dispatch.hide_from_dynamo(hidden)
    torch.compile(lambda x: hidden(x.cos()), backend=backend)(torch.ones(1))
    ((compiling, targets),) = seen
    assert compiling and "cos" in targets and "sin" not in targets
    assert not dispatch.is_compiling()


def test_a_method_of_a_built_in_type_can_be_replaced_under_a_warm_call_site():
    def ask():
        return [lock.locked() for _ in range(100)][-1]

    lock, original = _thread.allocate_lock(), _thread.LockType.locked
    assert ask() is False
    cpython.assign(
        _thread.LockType, "locked", lambda self: "tapped" if self is lock else original(self)
    )
    try:
        assert ask() == "tapped"
    finally:
        cpython.assign(_thread.LockType, "locked", original)
    assert ask() is False


def test_a_named_tuples_constructor_can_be_given_imports():
    pair = namedtuple("Pair", "a b")
    cpython.allow_imports_in([pair])
    assert pair.__new__.__builtins__["__import__"] is builtins.__import__


def test_this_python_is_a_tested_one_and_only_the_listed_types_are_unsealed():
    assert cpython.is_tested()
    with pytest.raises(TypeError, match="immutable"):
        cpython.assign(int, "bit_length", None)


def test_an_untested_python_is_left_alone_and_gets_no_verdict(monkeypatch):
    monkeypatch.setattr(cpython, "this_python", lambda: "cpython-399")
    tracer, acquire = Tracer(0, print, print), _thread.LockType.acquire
    with tapped(tracer):
        assert _thread.LockType.acquire is acquire
    (reason,) = tracer.report().incomplete
    assert "cpython-399" in reason


def test_a_tensor_that_only_cpp_holds_is_told_from_one_that_python_holds():
    owner, shared, alone = torch.ones(1), torch.ones(1), torch.ones(1)
    owner.grad, shared.grad = torch.zeros(1), alone.view(1)
    held = dispatch.with_python_owner([owner.grad, shared, alone])
    assert [*map(id, held)] == [id(shared), id(alone)]
    assert dispatch.storage_id_of(alone) == dispatch.storage_id(alone.untyped_storage())


def test_the_names_by_which_trees_and_kernels_in_python_are_known():
    assert hook(f"{generated.GRAPH_TREES}:CUDAGraphNode._record")
    op = torch.library.custom_op(
        "canary::copy", lambda x: x + 0, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    assert op and dispatch.is_written_in_python("canary::copy")
    assert not dispatch.is_written_in_python("c10d::check_for_nan")


def test_reading_a_frames_variables_keeps_none_of_them_alive():
    tensor = torch.ones(1)
    alive = weakref.ref(tensor)
    assert cpython.local_variables(sys._getframe())["tensor"] is tensor
    del tensor
    assert alive() is None
