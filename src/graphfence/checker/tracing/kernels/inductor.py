"""The tap on Inductor's final program: its fused C++ and Triton kernels, after buffer reuse."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import torch

from graphfence.checker.analysis.events import Use
from graphfence.checker.analysis.findings import UNKNOWN, Location
from graphfence.checker.analysis.regions import strided
from graphfence.checker.tracing import places
from graphfence.checker.tracing.kernels.programs import Operand, Program
from graphfence.checker.tracing.patching import Patches
from graphfence.checker.tracing.tracer import Tracer
from graphfence.compat import generated

Function = Callable[..., Any]
# The position of a tensor among a kernel's arguments, and whether it is written.
Role = tuple[int, bool]


class InductorTap:
    def __init__(self, tracer: Tracer, patches: Patches) -> None:
        self._tracer, self._patches = tracer, patches
        self._ran: set[str] = set()

    def install(self) -> None:
        patches = self._patches
        patches.around_hook(generated.LOAD, self._load, then=self._tap_loaded)
        patches.around_hook(generated.CACHE_KEY, self._key_by_source)
        patches.around_hook(generated.ENTER_NODE, self._enter_node)
        patches.around_hook(generated.ADD_SUBGRAPH, self._add_subgraph)
        patches.around_hook(generated.RUN_GRAPH, self._run_graph)
        patches.around_hook(generated.RUN_TRITON, self._run_triton)

    def _tap_loaded(self) -> None:
        for module, line_map in generated.loaded_modules():
            self._tap(module, line_map)

    def _load(
        self,
        original: Function,
        key: str,
        path: str,
        linemap: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        module = original(key, path, linemap, *args, **kwargs)
        self._tap(module, linemap or ())
        return module

    def _tap(self, module: ModuleType, line_map: Sequence[tuple[int, str]]) -> None:
        if "async_compile" not in vars(module) and "call" not in vars(module):
            return
        if getattr(module, "__graphfence_tap__", None) is self:
            return
        path = Path(module.__file__ or "")
        if not path.exists():
            self._tracer.unseen("the C++ kernels of a compiled graph whose cache file is gone")
            return
        # It stays on the module, where it does nothing: only it has the lines that fit this load.
        program = vars(module).setdefault(places.PROGRAM, Program(path.read_text(), line_map))
        self._patches.set(module, "__graphfence_tap__", self)
        for name, types in program.cpp_kernels().items():
            pointers = [(index, kind) for index, kind in enumerate(types) if kind.endswith("*")]
            updated = program.updates_in_place(name)
            roles = [(i, False) for i, kind in pointers if kind.startswith("const") or i < updated]
            roles += [(i, True) for i, kind in pointers if not kind.startswith("const")]
            self._patches.around(module, name, _CppKernel(self, name, roles))

    def _key_by_source(
        self, original: Function, details: Any, graph: Any, *args: Any, **kwargs: Any
    ) -> None:
        """A cached graph is only used for the lines that it was made from, and by checked runs."""
        original(details, graph, *args, **kwargs)
        details.graphfence_lines = generated.stack_traces(graph) if graph is not None else []

    def _enter_node(self, original: Function, scheduler: Any, node: Any) -> None:
        generated.note_buffers(scheduler, node)
        original(scheduler, node)

    def _add_subgraph(self, original: Function, wrapper: Any, name: str, subgraph: Any) -> None:
        with generated.keeping_lines(wrapper, subgraph):
            original(wrapper, name, subgraph)

    def _run_graph(self, original: Function, graph: Any, *args: Any) -> Any:
        if graph.cache_key not in self._ran:
            self._ran.add(graph.cache_key)
            self._tracer.counts["compiled_graphs"] += 1
            if generated.hides_kernels(graph):
                self._tracer.unseen("the kernels of a graph compiled with Inductor's C++ wrapper")
                self._tracer.incomplete("a C++ wrapper hid its kernels: check without cpp_wrapper")
        return original(graph, *args)

    def _run_triton(self, original: Function, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        positions = [index for index, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
        pointers = list(zip(positions, generated.triton_pointers(kernel), strict=False))
        name, caller = kernel.fn.__name__, sys._getframe(2)
        program = caller.f_globals.get(places.PROGRAM)
        if kernel.custom_kernel:
            written = program.triton_kernels[name].written if program else frozenset()
            roles = [(index, name in written) for index, name in pointers]
        else:
            roles = [(index, False) for index, name in pointers if not name.startswith("out_ptr")]
            written = frozenset(kernel.mutated_arg_names)
            roles += [
                (index, True)
                for index, name in pointers
                if name in written or name.startswith(("out_ptr", "in_out_ptr", "ws_ptr"))
            ]
        self.kernel(name, roles, args, caller)
        # Muted: the first run may autotune, whose synchronizations later runs will not have.
        return self._tracer.muted(original, kernel, *args, **kwargs)

    def kernel(
        self, name: str, roles: Sequence[Role], args: Sequence[Any], caller: FrameType
    ) -> None:
        tracer = self._tracer
        if tracer.local.muted or not tracer.active:
            return
        tracer.counts["kernels"] += 1
        if tracer.before_op is not None:
            tracer.before_op()
        if tracer.can_skip(args):
            return
        program = caller.f_globals.get(places.PROGRAM)
        uses: list[Use] = []
        stream, alone = None, tracer.alone()
        located: dict[tuple[str | None, bool], Location] = {}
        for position, writes in roles:
            tensor = args[position]
            if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
                continue
            if alone and not tracer.storages.has_history(tensor):
                continue
            if tensor.is_cuda:
                stream = tracer.streams.current(tensor.get_device())
            operand = program.operand(caller.f_lineno, position, writes) if program else Operand()
            key = operand.trace, operand.scratch
            if key not in located:
                location = places.locate(caller, name, operand.trace)
                if location is UNKNOWN:
                    location = tracer.locate(name)
                if location.scratch != operand.scratch:
                    location = replace(location, scratch=operand.scratch)
                located[key] = location
            uses += _narrowed(tracer.storages.use(tensor, writes, located[key]), tensor, operand)
        if uses:
            tracer.run(stream, name, uses)


class _CppKernel:
    def __init__(self, tap: InductorTap, name: str, roles: list[Role]) -> None:
        self._tap, self._name, self._roles = tap, name, roles

    def __call__(self, original: Function, *args: Any) -> Any:
        self._tap.kernel(self._name, self._roles, args, sys._getframe(2))
        return original(*args)


def _narrowed(use: Use, tensor: torch.Tensor, operand: Operand) -> list[Use]:
    """A kernel gets a whole input, also where it indexes only a slice of it."""
    views = [
        strided(sizes, strides, tensor.itemsize).moved(use.region.start + offset * tensor.itemsize)
        for offset, sizes, strides in operand.views
    ]
    if not views or any(view.end > use.region.end for view in views):
        return [use]
    return [use._replace(region=view) for view in dict.fromkeys(views)]
