"""Questions about the nodes of an FX graph, Dynamo's or ATen's, that both rewrites ask."""

import operator
from collections.abc import Callable, Iterator

import torch
from torch import fx

from graphfence.compat.passes import functional_op_name, is_view

_SHAPE_QUERIES = (
    *("size", "stride", "numel", "storage_offset"),
    torch.ops.aten.sym_size.int,
    torch.ops.aten.sym_stride.int,
    torch.ops.aten.sym_numel.default,
    torch.ops.aten.sym_storage_offset.default,
)


def is_wait(node: fx.Node) -> bool:
    return functional_op_name(node) == "wait_tensor"


def is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem


def changes_mode(node: fx.Node) -> bool:
    """In Dynamo's graph, calls with no value switch grad mode, autocast or the stream."""
    return node.op == "call_function" and node.meta.get("example_value") is None


def readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.target not in _SHAPE_QUERIES]


def after(node: fx.Node) -> Iterator[fx.Node]:
    while node.op != "output":
        node = node.next
        yield node


def viewed(node: fx.Node) -> fx.Node | None:
    """The node of which `node` is a view, if it is one."""
    source = node.args[0] if node.args else None
    if not isinstance(source, fx.Node):
        return None
    return source if is_view(node) or (is_item(node) and is_view(source)) else None


def base(node: fx.Node) -> fx.Node:
    while source := viewed(node):
        node = source
    return node


def aliases(root: fx.Node) -> set[fx.Node]:
    """`root` and its views."""
    found, pending = {root}, [root]
    while pending:
        node = pending.pop()
        views = [user for user in node.users if viewed(user) is node]
        found.update(views)
        pending += views
    return found


def derive(source: fx.Node, op: Callable[..., object], *args: fx.node.Argument) -> fx.Node:
    """A new node `op(source, *args)`, with the example value and source line of `source`."""
    node = source.graph.call_function(op, (source, *args))
    for key in ("val", "example_value"):
        if key in source.meta:
            node.meta[key] = source.meta[key][args[0]] if is_item(node) else source.meta[key]
    node.stack_trace = source.stack_trace
    return node


def bypass(wait: fx.Node) -> None:
    wait.replace_all_uses_with(wait.all_input_nodes[0])
    wait.graph.erase_node(wait)
