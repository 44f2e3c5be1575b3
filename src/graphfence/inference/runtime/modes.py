"""The four modes in which the same steps can run: eager, compile, reduce-overhead and graph."""

import functools
import types
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from graphfence.compat import compiling
from graphfence.errors import GraphfenceError
from graphfence.garbage import collector_paused

Function = Callable[..., Any]
BoundStep = Callable[[], Tensor | None]
# The calls of a step in order, each under the shape for which it is compiled or captured.
Calls = dict[Hashable, BoundStep]
# What a graph may need beside its tensors, such as cuBLAS's workspace.
_SPARE_BYTES = 1 << 30


class Eager:
    """Runs a step as it is written. Each of the other modes overrides a part of this."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # How many calls a new shape needs before it runs at full speed.
        self.warm_up_calls = 1 if device.type == "cuda" else 0
        # What the last call did: eager, compiled, warm-up, record or replay.
        self.stage = "eager"
        self._calls: Counter[Hashable] = Counter()

    def compile(self, function: Function) -> Function:
        return function

    def adopt(self, tensor: Tensor, varying: int | None = None) -> None:
        """Registers a tensor whose address stays fixed, with a dimension whose size may vary."""

    def vary(self, tensor: Tensor, dimension: int) -> None:
        """Notes that this dimension of a step's input has other sizes in other calls."""

    def is_warm(self, shape: Hashable) -> bool:
        return self._calls[shape] >= self.warm_up_calls

    def skip_warm_up(self, shape: Hashable) -> None:
        """Notes that another shape has already set up the libraries that this one will use."""

    def run(self, shape: Hashable, call: BoundStep) -> Tensor | None:
        """Runs `call`, or replays the graph for `shape`. The next call overwrites the result."""
        result = self._run(shape, call)
        if not self.is_warm(shape):
            self._calls[shape] += 1
        return result

    def forget(self) -> None:
        """Discards what was captured, because some adopted tensors are about to move."""
        self._calls.clear()

    def release(self) -> None:
        """Frees every graph, since a graph must not outlive the process group that it uses."""
        self.forget()

    def _run(self, shape: Hashable, call: BoundStep) -> Tensor | None:
        return call()


class Compiled(Eager):
    """Inductor, through our backend. The sizes of the batch and of the cache are dynamic."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.warm_up_calls, self.stage = 1, "compiled"
        self.options: dict[str, Any] = {}

    def compile(self, function: Function) -> Function:
        from graphfence.backend.compiler import compile_fenced

        # Dynamo limits the recompilations of each code object, so each model gets its own copy.
        own = types.FunctionType(function.__code__.replace(), function.__globals__)
        return torch.compile(
            own, backend=compile_fenced, options=self.options, fullgraph=True, dynamic=False
        )

    def adopt(self, tensor: Tensor, varying: int | None = None) -> None:
        if varying is not None:
            self.vary(tensor, varying)

    def vary(self, tensor: Tensor, dimension: int) -> None:
        compiling.mark_dynamic(tensor, dimension)


class Trees(Compiled):
    """Inductor and its CUDA graph trees."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.warm_up_calls = 2
        # Without partitions a step is captured whole, or counted as skipped.
        self.options = {"triton.cudagraphs": True, "graph_partition": False}

    def adopt(self, tensor: Tensor, varying: int | None = None) -> None:
        super().adopt(tensor, varying)
        compiling.mark_static_address(tensor)

    def release(self) -> None:
        super().release()
        compiling.share_trees()
        torch.compiler.reset()

    def _run(self, shape: Hashable, call: BoundStep) -> Tensor | None:
        compiling.share_trees()
        skipped = compiling.skipped_captures()
        torch.compiler.cudagraph_mark_step_begin()
        result = call()
        stage = compiling.trees_stage(self.device)
        if stage is None or compiling.skipped_captures() != skipped:
            raise GraphfenceError(
                "reduce-overhead did not capture a CUDA graph: run with TORCH_LOGS=cudagraphs "
                "to see why, or use mode graph"
            )
        self.stage = stage
        return result


class Graphs(Eager):
    """Captures the eager kernels directly: a shape's first call warms up, its second records."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.warm_up_calls = 2
        self.forget()

    def forget(self) -> None:
        # The graphs must all go at once, because they share a pool that has cuBLAS's workspace.
        # A shape that has run before has its kernels loaded, and needs no second warm-up.
        self._calls = Counter(dict.fromkeys(self._calls, 1))
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor | None]] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def skip_warm_up(self, shape: Hashable) -> None:
        # Triton can compile and load a kernel during a capture.
        self._calls[shape] = max(self._calls[shape], 1)

    def _run(self, shape: Hashable, call: BoundStep) -> Tensor | None:
        if not self._calls[shape]:
            self.stage = "warm-up"
            return call()
        self.stage = "replay" if shape in self._graphs else "record"
        if shape not in self._graphs:
            self._graphs[shape] = self._capture(call)
        graph, result = self._graphs[shape]
        graph.replay()
        return result

    def _capture(self, call: BoundStep) -> tuple[torch.cuda.CUDAGraph, Tensor | None]:
        """Unlike `torch.cuda.graph`, it lets the GPU go on with the steps that are in flight."""
        # The allocator cannot give back its cached blocks while it captures, and giving them back
        # waits for the GPU. They include what the warm-ups took.
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        if torch.cuda.mem_get_info(self.device)[0] < 2 * cached + _SPARE_BYTES:
            torch.cuda.empty_cache()
        graph, ours = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        capturing = _capture_stream(self.device)
        # Beginning a capture runs small kernels, which reset the state of PyTorch's generator.
        capturing.wait_stream(ours)
        # Collecting another model would wait for the GPU, which ends a capture with an error.
        with torch.cuda.stream(capturing), collector_paused():
            # The error mode is thread-local, because NCCL's watchdog thread polls events.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                return graph, call()
            finally:
                graph.capture_end()
                ours.wait_stream(capturing)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """All models share one, because cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


MODE_CLASSES = {"eager": Eager, "compile": Compiled, "reduce-overhead": Trees, "graph": Graphs}
