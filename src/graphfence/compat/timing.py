"""Changes when collectives run, and watches ops and graphs, for parity. Each undoes itself.

`tests/compat/test_timing.py` is the canary.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import ScriptObject
from torch._C._dynamo import eval_frame
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass_type,
)
from torch.utils._pytree import tree_leaves

from graphfence.compat.compiling import skipped_captures
from graphfence.compat.dispatch import tapping
from graphfence.compat.gloo import all_gather_singly

__all__ = ["tree_leaves"]

# Every Python and functional spelling of a collective ends in one of these dispatcher ops.
_C10D_COLLECTIVES = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "gather_", "scatter_"),
    *("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    *("alltoall_", "alltoall_base_"),
    # Only newer releases of PyTorch have this one.
    *(name for name in ["gather_into_tensor_"] if hasattr(torch.ops.c10d, name)),
)
# How the names of the functional collectives begin.
_FUNCTIONAL_COLLECTIVES = ("all_", "reduce", "broadcast", "gather", "scatter")
_GLOO_THREADS = 2
_CYCLES_PER_SECOND = 1.5e9


class OneAtATime(TorchDispatchMode):
    """Finishes each op and each collective before the next starts, so that nothing can race.

    With no `device`, it waits for the current CUDA device once the program has begun to use one.
    """

    supports_higher_order_operators = True

    def __init__(self, device: torch.device | None) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # DTensor takes itself apart first, and its collectives then come here.
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        namespace, _, name = op.name().partition("::")
        if namespace == "_c10d_functional" and name.startswith(_FUNCTIONAL_COLLECTIVES):
            for tensor in tree_leaves(result):
                torch.ops._c10d_functional.wait_tensor(tensor)
        elif namespace == "c10d" and name in _C10D_COLLECTIVES and (work := _unboxed_work(result)):
            work.wait()
        if self._waits_for_cuda() and not name.startswith(("send", "recv")):
            torch.cuda.synchronize(self._device)
        return result

    def _waits_for_cuda(self) -> bool:
        if self._device is not None:
            return self._device.type == "cuda"
        return torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()


def _unboxed_work(result: Any) -> dist.Work | None:
    boxed = result[-1] if isinstance(result, tuple) else result
    return dist.Work.unbox(boxed) if isinstance(boxed, ScriptObject) else None


def collective_work(op: Any, args: Any, result: Any) -> tuple[dist.Work | None, bool]:
    """A collective op's handle, if it has one, and whether its caller will wait only later."""
    names = [argument.name for argument in op._schema.arguments]
    given = dict(zip(names, args, strict=False))
    return _unboxed_work(result), bool(given.get("async_op", True))


class AroundEachOp(TorchDispatchMode):
    """Calls `before(op, args)` and `after(op, args, result)` for each op on plain tensors."""

    supports_higher_order_operators = True

    def __init__(self, before: Callable[..., None], after: Callable[..., None]) -> None:
        super().__init__()
        self._before, self._after = before, after

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented
        self._before(op, args)
        result = op(*args, **(kwargs or {}))
        self._after(op, args, result)
        return result


def outside_dispatch_modes() -> Any:
    """A context whose ops no dispatch mode sees."""
    return _disable_current_modes()


def only_inline(function: Any) -> None:
    """Dynamo may inline the function into a graph, but never compiles it as a frame of its own."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def is_placeholder(tensor: torch.Tensor) -> bool:
    """Whether the tensor has no values of its own, as in tracing or inside `torch.vmap`."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return tensor.is_meta or is_wrapped or is_fake(tensor)


class DtypesMade(TorchDispatchMode):
    """The dtypes of all that ops return, which an autocast deep in a module can lower."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        tensors = (each for each in tree_leaves(result) if isinstance(each, torch.Tensor))
        self.dtypes.update(tensor.dtype for tensor in tensors if tensor.numel() > 1)
        return result


@contextmanager
def before_each_collective(action: Callable[[], None], device: torch.device) -> Iterator[None]:
    """Runs `action` before every launch, from eager code, Inductor's or a recording.

    Gloo would read a collective's input at once, however late a peer is. Its threads are kept
    busy until all ranks have come, so that the input is at stake for that long too.
    """

    def launch(name: str, kernel: Any, *args: Any) -> Any:
        tensors = (each for each in tree_leaves(args) if isinstance(each, torch.Tensor))
        if not any(tensor.device.type == device.type for tensor in tensors):
            return kernel(*args)
        action()
        if device.type == "cpu":
            boxed = next(each for each in args if isinstance(each, ScriptObject))
            backend: Any = dist.ProcessGroup.unbox(boxed)._get_backend(device)
            for _ in range(_GLOO_THREADS):
                backend.barrier()
            # The last barrier ends together with the collective: see `gloo.py` for that danger.
            if name == "allgather_into_tensor_coalesced_" and backend.name() == "gloo":
                return all_gather_singly(backend, outputs=args[0], inputs=args[1])
        return kernel(*args)

    with ExitStack() as stack:
        for name in _C10D_COLLECTIVES:
            op = getattr(torch.ops.c10d, name).default
            stack.enter_context(tapping(op, partial(launch, name)))
        yield


def stall(device: torch.device, seconds: float) -> None:
    """Holds up the work of `device`. On CUDA the host runs on, and a capture records the stall."""
    if device.type == "cuda":
        torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))
    else:
        time.sleep(seconds)


def eager_random_numbers() -> Any:
    """A context in which Inductor draws the random numbers that eager draws."""
    return config.patch(fallback_random=True)


def compiled_graphs() -> int:
    """So far, in this process. Dynamo runs what it skips in eager, and does not say so."""
    return counters["stats"]["unique_graphs"]


@dataclass(slots=True)
class GraphActivity:
    replays: int = 0
    skips: int = 0


@contextmanager
def watching_cuda_graphs() -> Iterator[GraphActivity]:
    """Counts replays and, by the end, the graphs that cudagraph trees declined to capture."""
    activity, skips = GraphActivity(), skipped_captures()
    stock = torch.cuda.CUDAGraph.replay

    def replay(graph: torch.cuda.CUDAGraph) -> None:
        activity.replays += 1
        stock(graph)

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", replay):
        yield activity
    activity.skips = skipped_captures() - skips
