"""The four ways to run the same steps."""

import types
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from graphfence.compat import compiling
from graphfence.errors import GraphfenceError
from graphfence.inference.engine.state import State

Function = Callable[..., Any]
MAX_GRAPHS = 24


class Eager:
    """Runs a step as it is written. The other modes change one part or another of that."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # How many calls of a new shape it takes until the next runs at full speed.
        self.calls_to_settle = 1 if device.type == "cuda" else 0
        # What the last call did: eager, compiled, warm-up, record or replay.
        self.stage = "eager"
        # The shapes that have had those calls.
        self.settled: set[Hashable] = set()

    def compile(self, function: Function) -> Function:
        return function

    def adopt(self, state: State) -> None:
        """Is shown a state's tensors before a step is."""

    def run(self, shape: Hashable, step: Callable[[], Tensor]) -> Tensor:
        """The result is valid until the next call."""
        return step()

    def run_prefill(self, shape: Hashable, step: Callable[[], Tensor]) -> Tensor:
        return self.run(shape, step)

    def forget(self) -> None:
        """The tensors seen so far are about to be freed."""
        self.settled.clear()

    def release(self) -> None:
        """Lets go of every graph, which must not outlive the process group that it uses."""
        self.forget()


class Compiled(Eager):
    """Inductor, through our backend. Batch, capacity and chunk length are dynamic."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.calls_to_settle, self.stage = 1, "compiled"
        self.options: dict[str, Any] = {}

    def compile(self, function: Function) -> Function:
        from graphfence.backend.compiler import compile_fenced

        # Dynamo counts recompilations by code object. With a copy, other models do not count.
        own = types.FunctionType(function.__code__.replace(), function.__globals__)
        return torch.compile(
            own, backend=compile_fenced, options=self.options, fullgraph=True, dynamic=False
        )

    def adopt(self, state: State) -> None:
        for tensor in (*state.cache.keys, *state.cache.values):
            compiling.mark_dynamic(tensor, 0)
            compiling.mark_dynamic(tensor, 2)
        for tensor in (state.cache.rotation, state.tokens, state.positions):
            compiling.mark_dynamic(tensor, 0)
        for chunk in state.chunks.values():
            compiling.mark_dynamic(chunk, 0)
            compiling.mark_dynamic(chunk, 1)


class Trees(Compiled):
    """Inductor and its CUDA graph trees."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.calls_to_settle = 2
        # Without partitions a step is captured whole, or counted as skipped.
        self.options = {"triton.cudagraphs": True, "graph_partition": False}

    def adopt(self, state: State) -> None:
        super().adopt(state)
        pin_addresses(state)

    def run(self, shape: Hashable, step: Callable[[], Tensor]) -> Tensor:
        skipped = compiling.skipped_captures()
        torch.compiler.cudagraph_mark_step_begin()
        result = step()
        stage = compiling.trees_stage(self.device)
        if stage is None or compiling.skipped_captures() != skipped:
            raise GraphfenceError(
                "reduce-overhead did not capture a CUDA graph: run with TORCH_LOGS=cudagraphs "
                "to see why, or use mode graph"
            )
        self.stage = stage
        return result

    def release(self) -> None:
        super().release()
        torch.compiler.reset()


class Graphs(Eager):
    """Captures the eager kernels directly: a shape's first call warms up, its second records."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.calls_to_settle = 2
        self.forget()

    def run(self, shape: Hashable, step: Callable[[], Tensor]) -> Tensor:
        if shape not in self._warm:
            self._warm.add(shape)
            self.stage = "warm-up"
            return step()
        self.stage = "replay" if shape in self._graphs else "record"
        if shape not in self._graphs:
            if len(self._graphs) == MAX_GRAPHS:
                self._drop_graphs()
            graph = torch.cuda.CUDAGraph()
            # Thread-local, because NCCL's watchdog thread polls events meanwhile.
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                result = step()
            self._graphs[shape] = graph, result
        graph, result = self._graphs[shape]
        graph.replay()
        return result

    def forget(self) -> None:
        self._warm: set[Hashable] = set()
        self._drop_graphs()

    def _drop_graphs(self) -> None:
        # All at once: they share a pool, and cuBLAS's workspace in it.
        self.settled.clear()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._pool = torch.cuda.graph_pool_handle()


def pin_addresses(state: State) -> None:
    cache = state.cache
    for tensor in (*cache.keys, *cache.values, cache.rotation, *state.chunks.values()):
        compiling.mark_static_address(tensor)
    for tensor in (state.tokens, state.positions, state.settings, state.seed):
        compiling.mark_static_address(tensor)


MODE_CLASSES = {"eager": Eager, "compile": Compiled, "reduce-overhead": Trees, "graph": Graphs}
