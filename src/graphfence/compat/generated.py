"""Inductor's generated code: where it is loaded and run, and which source line asked for what.

Names are resolved when their module has been imported by the program, which many never do.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

from graphfence.compat.hooks import hook

CODE_CACHE = "torch._inductor.codecache"
# Every generated module passes through here, on a cache hit too.
LOAD = f"{CODE_CACHE}:PyCodeCache.load_by_key_path"
# What the keys of Inductor's and AOTAutograd's caches are made from. Source lines are not in it.
CACHE_KEY = f"{CODE_CACHE}:FxGraphHashDetails.__init__"
# Called once for each run of a compiled graph.
RUN_GRAPH = "torch._inductor.output_code:CompiledFxGraph.__call__"
# Called before each scheduled node's code is written, to extend the cached map of lines.
ENTER_NODE = "torch._inductor.scheduler:Scheduler.enter_context"
# Pastes a CUDA graph partition, or the body of a cond or a loop, into the module without its lines.
ADD_SUBGRAPH = "torch._inductor.codegen.wrapper:PythonWrapperCodegen.define_subgraph_launcher_fn"
# Every Triton kernel of a generated module is launched by this.
RUN_TRITON = "torch._inductor.runtime.triton_heuristics:CachingAutotuner.run"
GRAPH_TREES = "torch._inductor.cudagraph_trees"

_BUFFERS = "graphfence buffers "


def loaded_modules() -> Iterator[tuple[ModuleType, list[tuple[int, str]]]]:
    line_maps = hook(f"{CODE_CACHE}:PyCodeCache.linemaps")
    for module in list(hook(f"{CODE_CACHE}:PyCodeCache.modules")):
        yield module, list(zip(*line_maps.get(module.__file__, ()), strict=True))


def stack_traces(graph_module: Any) -> list[str]:
    graphs = [module.graph for module in graph_module.modules() if hasattr(module, "graph")]
    return [node.stack_trace or "" for graph in graphs for node in graph.nodes]


def in_graph_trees(frame: FrameType | None) -> bool:
    """Whether the trees are the ones to capture. What they run captures nothing itself."""
    while frame is not None:
        if frame.f_globals.get("__name__") == GRAPH_TREES:
            return True
        frame = frame.f_back
    return False


def hides_kernels(compiled_graph: Any) -> bool:
    return bool(compiled_graph.fx_kwargs.get("cpp_wrapper"))


def note_buffers(scheduler: Any, node: Any) -> None:
    """Adds to the map of lines what each buffer of a fused node is used for.

    A kernel fuses many lines, and the stock map has only its last. An entry is
    [output buffers, buffer, writes, stack trace, (offset, sizes, strides) in elements or None].
    """
    graph = hook("torch._inductor.virtualized:V").graph
    real = scheduler.mutation_real_name
    outputs = [real.get(name, name) for name in node.get_buffer_names()]
    entries = []
    for part in node.get_nodes():
        if part.node is None or part.is_extern():
            continue
        origins = sorted(origin for origin in part.node.get_origins() if origin.stack_trace)
        for writes, deps in ((False, part.read_writes.reads), (True, part.read_writes.writes)):
            for dep in deps:
                if type(dep).__name__ != "WeakDep":
                    origin = origins[-1:] if writes else _first_reader(graph, dep.name, origins)
                    trace = origin[0].stack_trace if origin else ""
                    entries.append(
                        [outputs, real.get(dep.name, dep.name), writes, trace, _view(dep)]
                    )
    if entries:
        graph.wrapper_code.enter_context(
            SimpleNamespace(stack_trace=_BUFFERS + json.dumps(entries))
        )


@contextmanager
def keeping_lines(wrapper: Any, subgraph: Any) -> Iterator[None]:
    """Puts a subgraph's map of lines into the module's, once its text has been pasted there."""
    lines = wrapper.subgraph_definitions._lines
    start = len(lines)
    yield
    mark = hook("torch._inductor.utils:LineContext")
    lines.append(mark(SimpleNamespace(stack_trace="")))
    for number, origin in reversed(subgraph.line_map):
        lines.insert(min(start + number - 1, len(lines) - 1), mark(origin))


def noted_buffers(stack_trace: str) -> list[Any] | None:
    return json.loads(stack_trace[len(_BUFFERS) :]) if stack_trace.startswith(_BUFFERS) else None


def _first_reader(graph: Any, buffer: str, origins: list[Any]) -> list[Any]:
    producer = graph.try_get_buffer(buffer)
    made_by = {buffer, *(origin.name for origin in getattr(producer, "origins", ()))}
    for origin in origins:
        if any(source.name in made_by for source in origin.all_input_nodes):
            if not getattr(origin.target, "is_view", False):
                return [origin]
            made_by.add(origin.name)
    return origins[-1:]


def _view(dep: Any) -> tuple[int, list[int], list[int]] | None:
    """The elements that a loop touches, where its index is affine with constant terms."""
    if type(dep).__name__ != "MemoryDep":
        return None
    index = dep.index.expand()
    strides = [index.coeff(variable) for variable in dep.var_names]
    offset = index - sum(s * variable for s, variable in zip(strides, dep.var_names, strict=True))
    numbers = [offset, *dep.size, *strides]
    if not all(getattr(number, "is_Integer", True) and number >= 0 for number in numbers):
        return None
    return int(offset), [int(size) for size in dep.size], [int(stride) for stride in strides]


def triton_pointers(autotuner: Any) -> list[str]:
    """The names of the kernel's tensor parameters, in order."""
    signature = autotuner.triton_meta["signature"]
    return [name for name, kind in signature.items() if str(kind).startswith("*")]


def fx_stack_trace(frame: FrameType) -> str:
    """The origin of the node that a frame of an FX graph's forward is running."""
    module = frame.f_locals.get("self")
    line = frame.f_lineno - getattr(module, "_prologue_start", 0)
    index = (getattr(module, "_lineno_map", None) or {}).get(line)
    if module is None or index is None:
        return ""
    return list(module.graph.nodes)[index].stack_trace or ""
