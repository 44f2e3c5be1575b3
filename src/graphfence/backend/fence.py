"""The graph pass: each collective gets a wait on its own output, and all users go through it.

That is the only form in which Inductor keeps a collective's buffers out of reuse. A graph that
already has it is left as it is.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from graphfence.backend.nodes import (
    after,
    aliases,
    base,
    bypass,
    changes_mode,
    derive,
    is_item,
    is_wait,
    readers,
    viewed,
)
from graphfence.compat.passes import (
    WAIT,
    calls_subgraph,
    ends_capture,
    functional_op_name,
    is_captured,
    overwritten_by,
)

_COLLECTIVES = (
    "all_reduce",
    "all_gather",
    "all_to_all",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
)
_POINT_TO_POINT = ("isend", "irecv", "batch_p2p_ops")


@dataclass(frozen=True, slots=True)
class Repair:
    """What was wrong with `node`, as the end of a sentence that starts with its op's name."""

    node: fx.Node
    fault: str


def fence_traced(graph: fx.Graph) -> list[Repair]:
    """Fences Dynamo's graph, before a collective with no wait can be reordered or dropped."""
    _split_joint_waits(graph)
    repairs = []
    for launch in _launches(graph):
        for result in _results(launch):
            # A subgraph may hold the wait. `fence_lowered` sees it inlined.
            if any(calls_subgraph(user) for user in result.users):
                continue
            if fault := _fault(result):
                _fence(result, changes_mode)
                repairs.append(Repair(launch, fault))
    return repairs


def fence_lowered(graph: fx.Graph) -> list[Repair]:
    """Fences a forward or backward graph of ATen ops, with tensor subclasses taken apart."""
    _split_joint_waits(graph)
    repairs = []
    for launch in _launches(graph):
        hazard = partial(_hazard, launch)
        for result in _results(launch):
            hazards = filter(None, map(hazard, _in_flight(launch, result)))
            if fault := _fault(result) or next(hazards, None):
                _fence(result, hazard)
                repairs.append(Repair(launch, fault))
    return repairs + _shield_stray_waits(graph)


def unfenced_transfers(graph: fx.Graph) -> list[fx.Node]:
    """Sends and receives with no direct wait. Adding one could block before the peer is ready."""
    return [
        node
        for node in graph.nodes
        if functional_op_name(node) in _POINT_TO_POINT
        and any(
            _fault(result) for result in ([user for user in node.users if is_item(user)] or [node])
        )
    ]


def _split_joint_waits(graph: fx.Graph) -> None:
    """Rewrites `wait_tensors`, which newer releases of PyTorch have, as one wait for each tensor.

    Waits for a batch of sends and receives stay together, as PyTorch has arranged them.
    """
    for joint in [node for node in graph.nodes if _is_joint_wait(node)]:
        tensors: Any = joint.args[0] if joint.args else joint.kwargs["tensors"]
        launches = [each.args[0] if is_item(each) else each for each in tensors]
        transfers = any(functional_op_name(each) in _POINT_TO_POINT for each in launches)
        if transfers or not all(map(is_item, joint.users)):
            continue
        with graph.inserting_before(joint):
            waits: Any = [derive(tensor, WAIT) for tensor in tensors]
        for item in list(joint.users):
            item.replace_all_uses_with(waits[item.args[1]])
            graph.erase_node(item)
        graph.erase_node(joint)


def _is_joint_wait(node: fx.Node) -> bool:
    return functional_op_name(node) == "wait_tensors"


def _launches(graph: fx.Graph) -> list[fx.Node]:
    return [n for n in graph.nodes if (functional_op_name(n) or "").startswith(_COLLECTIVES)]


def _results(launch: fx.Node) -> list[fx.Node]:
    """One node for each tensor that `launch` returns. Each guards only its own input."""
    if "coalesced" not in str(functional_op_name(launch)):
        return [launch]
    tensors = launch.args[0] if launch.args else launch.kwargs["inputs"]
    assert isinstance(tensors, list | tuple)
    items = [user for user in launch.users if is_item(user)]
    for index in sorted(set(range(len(tensors))) - {item.args[1] for item in items}):
        with launch.graph.inserting_after(launch):
            items.append(derive(launch, operator.getitem, index))
    return items


def _fault(result: fx.Node) -> str | None:
    users = readers(result)
    if users and all(is_wait(user) or _is_joint_wait(user) for user in users):
        return None
    if any(map(is_wait, users)):
        return "was also used apart from its wait"
    users = [user for alias in aliases(result) for user in alias.users]
    if any(map(is_wait, users)):
        return "was waited for only through a view"
    if any(user.op == "output" for user in users):
        return "left its graph in flight, at a graph break or as a result"
    return "had no wait on its own result"


def _in_flight(launch: fx.Node, result: fx.Node) -> Iterator[fx.Node]:
    for node in after(launch):
        if is_wait(node) and node in result.users:
            return
        yield node


def _hazard(launch: fx.Node, node: fx.Node) -> str | None:
    """Why `launch` must be finished before `node`, which does not read its result."""
    inputs = {base(argument) for argument in launch.all_input_nodes}
    if any(base(each) in inputs and _may_be_in_place(node, each) for each in overwritten_by(node)):
        return "would have had its input overwritten before its wait"
    if is_captured(launch) and ends_capture(node):
        return "would have been in flight at the end of a CUDA graph"
    return None


def _may_be_in_place(node: fx.Node, written: fx.Node) -> bool:
    """Inductor overwrites a tensor that nothing reads later, or an input that is mutated anyway."""
    root = base(written)
    users = {user for alias in aliases(root) for user in readers(alias)}
    if root.op == "placeholder":
        return any(user.target is torch.ops.aten.copy_.default for user in users)
    return all(user <= node or viewed(user) for user in users)


def _fence(result: fx.Node, is_barrier: Callable[[fx.Node], object]) -> None:
    """Waits as late as it can, so that independent work still overlaps the collective."""
    views = aliases(result)
    consumers = {user for alias in views - {result} for user in alias.users}
    consumers = (consumers | set(readers(result))) - views
    launch = result.all_input_nodes[0] if is_item(result) else result
    first = next(n for n in after(launch) if n in consumers or n.op == "output" or is_barrier(n))
    if first < result:
        first.prepend(result)

    with result.graph.inserting_before(first):
        wait = derive(result, WAIT)
    for view in sorted(alias for alias in views - {result} if alias < first):
        first.prepend(view)
    for user in readers(result):
        if user is not wait:
            user.replace_input_with(result, wait)
    for late in [user for alias in aliases(wait) for user in alias.users if is_wait(user)]:
        bypass(late)


def _shield_stray_waits(graph: fx.Graph) -> list[Repair]:
    """Keeps in-place ops off the result of a wait whose argument is needed elsewhere.

    A wait returns its argument, but Inductor's last pass takes it for a fresh tensor.
    """
    repairs = []
    for wait in [node for node in graph.nodes if is_wait(node)]:
        if not _is_shared(wait):
            continue
        views = aliases(wait)
        if any(
            written in views and _may_be_in_place(user, written)
            for alias in views
            for user in alias.users
            for written in overwritten_by(user)
        ):
            users = list(wait.users)
            with graph.inserting_after(wait):
                copy = derive(wait, torch.ops.aten.clone.default)
            for user in users:
                user.replace_input_with(wait, copy)
            repairs.append(Repair(wait, "would have had its argument overwritten while in use"))
    return repairs


def _is_shared(wait: fx.Node) -> bool:
    """Whether the memory that `wait` returns can also be reached by another way."""
    node = wait
    while source := node.all_input_nodes[0] if is_wait(node) else viewed(node):
        if source.op in ("placeholder", "get_attr") or len(readers(source)) > 1:
            return True
        node = source
    return False
