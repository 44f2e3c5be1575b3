"""The entry point behind `torch.compile(model, backend="graphfence")`."""

import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from graphfence.backend import fence, in_place, nodes, scaled_add
from graphfence.compat.passes import (
    functional_op_name,
    inductor_with_pass,
    reset_cudagraph_trees,
)

log = logging.getLogger("graphfence.backend")
_PASS_FILES = (fence.__file__, nodes.__file__)
_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n?(?!\s*File ")(.*)')


def compile_fenced(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles one graph with Inductor, with every collective finished inside that graph."""
    inductor, runs_pass = inductor_with_pass(mode, options, _fence_lowered, _PASS_FILES)
    if not runs_pass:
        log.warning(
            "graphfence: use_post_grad_passes is off, so collectives of DTensor and of the "
            "backward pass are not fenced"
        )
    for node in fence.unfenced_transfers(module.graph):
        log.warning(
            "graphfence: %s at %s has no wait on its own result, and is not fenced: wait for it "
            "in the same graph",
            functional_op_name(node),
            _source_line(node),
        )
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            rewritten = scaled_add.multiply_out_alpha(each.graph)
            if in_place.make_functional(each.graph) or rewritten:
                each.recompile()
    if repairs := fence.fence_traced(module.graph):
        module.recompile()
        _log(repairs)
    return inductor(module, example_inputs)


# `torch.compiler.reset()` calls this. A live CUDA graph that holds NCCL work hangs the teardown.
compile_fenced.reset = reset_cudagraph_trees  # type: ignore[attr-defined]


def _fence_lowered(graph: fx.Graph) -> None:
    _log(fence.fence_lowered(graph))


def _log(repairs: Sequence[fence.Repair]) -> None:
    lines = (
        f"{functional_op_name(repair.node)} {repair.fault}: {_source_line(repair.node)}"
        for repair in repairs
    )
    for line in dict.fromkeys(lines):
        log.warning("graphfence: repaired: %s", line)


def _source_line(node: fx.Node) -> str:
    """The innermost frame that is not PyTorch's."""
    library = Path(torch.__file__).parent
    for file, line, code in reversed(_FRAME.findall(node.stack_trace or "")):
        if not Path(file).is_relative_to(library):
            return f"{file}:{line}  {code.strip()}"
    return "an unknown line"
