"""What the backend needs of Inductor. None of it has a public spelling.

`tests/compat/test_passes.py` is the canary.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor import config, custom_graph_pass
from torch._inductor.fx_passes import reinplace
from torch._inductor.utils import is_cudagraph_unsafe_fx_node
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor
from torch.distributed import _functional_collectives
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

WAIT = torch.ops._c10d_functional.wait_tensor.default
_PASS_OPTION = "post_grad_custom_post_pass"


class _Pass(custom_graph_pass.CustomGraphPass):
    """`run`, after the pass `first`. Inductor's caches are keyed on both."""

    def __init__(self, run: Callable[[fx.Graph], None], files: Sequence[str], first: Any = None):
        self._run, self._files, self._first = run, (*files, __file__), first

    def __call__(self, graph: fx.Graph) -> None:
        if self._first is not None:
            self._first(graph)
        self._run(graph)

    def uuid(self) -> Any:
        own = custom_graph_pass.get_hash_for_files(self._files)
        if self._first is None:
            return own
        # As in stock Inductor, a user's pass that has no identity turns the caches off.
        theirs = self._first.uuid() if hasattr(self._first, "uuid") else None
        return theirs and (theirs, own)


def inductor_with_pass(
    mode: str | None,
    options: dict[str, Any] | None,
    run: Callable[[fx.Graph], None],
    files: Sequence[str],
) -> tuple[Callable[..., Any], bool]:
    """Stock Inductor for `mode` and `options`, and whether it will call `run`.

    `run` sees each forward and backward graph after the user's own passes. `files` hold its code.
    """
    inductor = torch._TorchCompileInductorWrapper(mode, options, None)
    theirs = inductor.config.get(_PASS_OPTION, getattr(config, _PASS_OPTION))
    # torch 2.11 takes one pass; later versions take a list, whose members differ in signature.
    if as_list := getattr(custom_graph_pass, "get_custom_graph_passes", None):
        inductor.config[_PASS_OPTION] = [*as_list(theirs), _Pass(run, files)]
    else:
        inductor.config[_PASS_OPTION] = _Pass(run, files, theirs)
    return inductor, inductor.config.get("use_post_grad_passes", config.use_post_grad_passes)


def reset_cudagraph_trees() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


def functional_op(name: str) -> OpOverload:
    return getattr(torch.ops._c10d_functional, name).default


def functional_op_name(node: fx.Node) -> str | None:
    """The name of the native functional op that `node` calls: `all_reduce`, `wait_tensor`, ..."""
    for name in ("wait_tensor", "wait_tensors"):
        if node.target is getattr(_functional_collectives, name, None):
            return name
    packet = node.target.overloadpacket if isinstance(node.target, OpOverload) else node.target
    if not isinstance(packet, OpOverloadPacket):
        return None
    namespace, name = packet._qualified_op_name.split("::")
    return name if namespace == "_c10d_functional" else None


def calls_subgraph(node: fx.Node) -> bool:
    return isinstance(node.target, HigherOrderOperator)


def is_view(node: fx.Node) -> bool:
    """Whether `node` is a new view of its first argument."""
    if not node.args or not isinstance(node.args[0], fx.Node):
        return False
    if isinstance(node.target, OpOverload):
        return node.target.is_view
    # Dynamo's graph holds Python calls, which have no schema: their example values tell.
    view, base = (each.meta.get("example_value") for each in (node, node.args[0]))
    return (
        isinstance(view, FakeTensor)
        and view is not base
        and bool(storages(node) & storages(node.args[0]))
    )


def storages(node: fx.Node) -> set[StorageWeakRef]:
    """The memory behind the example value of a node of Dynamo's graph."""
    return {
        StorageWeakRef(value.untyped_storage())
        for value in tree_leaves(node.meta.get("example_value"))
        if isinstance(value, FakeTensor) and value.layout == torch.strided
    }


def is_captured(node: fx.Node) -> bool:
    """Whether Inductor will record `node` into one of several CUDA graphs for this graph."""
    return config.triton.cudagraphs and config.graph_partition and _device_types(node) == {"cuda"}


def ends_capture(node: fx.Node) -> bool:
    """Whether Inductor ends a CUDA graph at `node`, to run it outside."""
    if node.op != "call_function" or is_view(node):
        return False
    name = node.target.name() if isinstance(node.target, OpOverload | HigherOrderOperator) else ""
    return (
        "cpu" in _device_types(node)
        or "unbacked_bindings" in node.meta
        or name in ("cond", "while_loop", "prims::device_put", *config.custom_should_partition_ops)
        or is_cudagraph_unsafe_fx_node(node)
    )


def _device_types(node: fx.Node) -> set[str]:
    values = tree_leaves(node.meta.get("val"))
    return {value.device.type for value in values if isinstance(value, torch.Tensor)}


def overwritten_by(node: fx.Node) -> list[fx.Node]:
    """The arguments that `node` writes, or will if Inductor's last pass makes it in-place."""
    target: Any = node.target
    written: Any = ()
    if known := (reinplace.inplaceable_ops | reinplace.inplaceable_foreach_ops).get(target):
        # Some ops have several.
        indexes: Any = tree_leaves(known.mutated_arg)
        written = [node.args[index] for index in indexes]
    elif target in reinplace._SCATTER_OP_TO_VIEW:
        written = node.args[0]
    elif "tensors_to_clone" in node.kwargs:  # a user's Triton kernel
        kwargs: Any = node.kwargs
        written = [kwargs["kwargs"][name] for name in kwargs["tensors_to_clone"]]
    elif isinstance(target, HigherOrderOperator) and "auto_functionalized" in target.name():
        written = node.kwargs.get("_all_bases", node.kwargs)
    elif isinstance(target, OpOverload):
        schema = target._schema.arguments
        given = dict(zip((each.name for each in schema), node.args, strict=False)) | node.kwargs
        written = [given.get(each.name) for each in schema if each.is_write]
    found: list[fx.Node] = []
    fx.map_arg(written, found.append)
    return found
