"""Works around Inductor dropping `alpha` when it fuses `torch.add(a, x @ w, alpha=s)` to addmm.

This can go once the oldest PyTorch that we support checks `alpha` in that pattern.
"""

import operator
from typing import Any

import torch
from torch import fx

from graphfence.backend.nodes import derive

_ATEN = torch.ops.aten
_ADDS = (torch.add, torch.Tensor.add, torch.Tensor.add_, "add", "add_")
_ATEN_ADDS = (_ATEN.add, _ATEN.add.Tensor, _ATEN.add_, _ATEN.add_.Tensor)


def multiply_out_alpha(graph: fx.Graph) -> bool:
    """Rewrites `add(a, b, alpha=s)` as `add(a, b * s)` in Dynamo's graph. True if it found any."""
    scaled = [node for node in graph.nodes if _scales_a_float_tensor(node)]
    for node in scaled:
        keywords = dict(node.kwargs)
        alpha = keywords.pop("alpha")
        with graph.inserting_before(node):
            product = derive(_other(node), operator.mul, alpha)
        if "other" in keywords:
            keywords["other"] = product
        else:
            node.update_arg(1, product)
        node.kwargs = keywords
    return bool(scaled)


def _scales_a_float_tensor(node: fx.Node) -> bool:
    """Only floats are fused. Scaling an integer tensor first could overflow its dtype."""
    if node.target not in (*_ADDS, *_ATEN_ADDS) or node.kwargs.get("alpha", 1) == 1:
        return False
    value = getattr(_other(node), "meta", {}).get("example_value")
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _other(node: fx.Node) -> Any:
    return node.kwargs["other"] if "other" in node.kwargs else node.args[1]
