"""Rewrites in-place and `out=` collectives in Dynamo's graph as functional ones and a copy.

Stock PyTorch refuses to trace the in-place forms, and does not protect the input of an `out=`
form. Inductor removes the copy again where the destination is the graph's own.
"""

import operator

import torch
from torch import fx

from graphfence.backend.nodes import after, bypass, changes_mode, derive, is_wait
from graphfence.compat.passes import WAIT, functional_op, functional_op_name, storages

_IN_PLACE = ("all_reduce_", "all_reduce_coalesced_", "broadcast_")
_WITH_OUT = ("all_gather_into_tensor_out", "reduce_scatter_tensor_out")


def make_functional(graph: fx.Graph) -> bool:
    """Says whether it changed `graph`."""
    launches = [n for n in graph.nodes if functional_op_name(n) in _IN_PLACE + _WITH_OUT]
    for launch in launches:
        _rewrite(launch)
    return bool(launches)


def _rewrite(launch: fx.Node) -> None:
    graph, kwargs = launch.graph, dict(launch.kwargs)
    name = str(functional_op_name(launch)).removesuffix("out").removesuffix("_")
    source, *rest = launch.args or [kwargs.pop("input", None) or kwargs.pop("inputs")]
    written = kwargs.pop("out", source)
    coalesced = isinstance(written, list | tuple)
    targets: list[fx.Node] = []
    fx.map_arg(written, targets.append)

    with graph.inserting_before(launch):
        # As in eager, autograd does not see these forms.
        detached = fx.map_arg(source, lambda node: derive(node, torch.detach))
        functional = graph.call_function(functional_op(name), (detached, *rest), kwargs)
        functional.meta = dict(launch.meta)
        results = (
            [derive(functional, operator.getitem, i) for i in range(len(targets))]
            if coalesced
            else [functional]
        )
    for user in list(launch.users):
        if coalesced and user.target is operator.getitem:
            user.replace_all_uses_with(targets[user.args[1]])  # type: ignore[index]
            graph.erase_node(user)
        else:
            user.replace_input_with(launch, targets[0])
    graph.erase_node(launch)
    for result, target in zip(results, targets, strict=True):
        _copy_back(results[-1], result, target)


def _copy_back(start: fx.Node, result: fx.Node, target: fx.Node) -> None:
    """Copies as late as it can. Where the program has no wait, the fence then adds one."""
    memory = storages(target)

    def touches(node: fx.Node) -> bool:
        return any(memory & storages(argument) for argument in node.all_input_nodes)

    first = next(n for n in after(start) if n.op == "output" or changes_mode(n) or touches(n))
    wait = next((n for n in after(start) if is_wait(n) and n in target.users), None)
    with target.graph.inserting_before(first):
        finished = derive(result, WAIT) if wait else result
        derive(derive(target, torch.detach), torch.ops.aten.copy_.default, finished)
    if wait:
        bypass(wait)
