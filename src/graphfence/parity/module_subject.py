"""Adapts a user's module to `Trial`: runs it in each mode, and restores its state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from graphfence.compat.timing import tree_leaves
from graphfence.parity.arguments import Arguments
from graphfence.parity.compare import Observation, is_half
from graphfence.parity.objects import (
    Path,
    Snapshot,
    find,
    tensors_by_path,
    tensors_in,
    with_tensors,
)
from graphfence.parity.probes import Keep, local
from graphfence.parity.trial import COMPILING_MODES, Step, calls_of


@dataclass(frozen=True, slots=True)
class ModuleSubject:
    """Only the `watched` state is compared after each call, as constant buffers can be large."""

    module: nn.Module
    arguments: Sequence[Arguments]
    backend: str | Callable[..., Any]
    device: torch.device
    state: Snapshot
    watched: Sequence[Path] = ()
    in_float32: bool = field(default=False, kw_only=True)
    calls = calls_of("forward", replays=3)

    @contextmanager
    def tap(self, keep: Keep) -> Iterator[None]:
        def hook(name: str, layer: nn.Module, inputs: object, output: object) -> None:
            # Dynamo traces this hook, so it uses pytrees and not our own walk through objects.
            tensors = [each for each in tree_leaves(output) if isinstance(each, Tensor)]
            if floats := [each for each in tensors if each.is_floating_point()]:
                keep(name, local(floats[0]))

        with ExitStack() as hooks:
            for name, layer in self.module.named_modules():
                if name:
                    hooks.enter_context(layer.register_forward_hook(partial(hook, name)))
            yield

    @contextmanager
    def start(self, mode: str) -> Iterator[Step]:
        self.state.restore()
        arguments = with_tensors(_as_float32 if self.in_float32 else torch.clone, self.arguments)
        if self.in_float32:
            with torch.autocast(self.device.type, enabled=False):
                yield partial(self._float32_step, _float32_weights(self.module), arguments)
            return
        functions: list[Callable[..., Any]] = [self.module]
        if mode == "graph":
            functions = [_Captured(self.module)]
        elif mode != "eager":
            torch.compiler.reset()
            settings: dict[str, Any] = {} if mode == "compile" else {"mode": mode}
            functions = [torch.compile(self.module, backend=self.backend, **settings)]

        def step(call: int) -> Observation:
            args, kwargs = arguments[call]
            torch.compiler.cudagraph_mark_step_begin()
            output = functions[0](*args, **kwargs)
            state = {path: find(self.module, path) for path in self.watched}
            return _named(output, arguments[call], state)

        try:
            yield step
        finally:
            # A live CUDA graph that holds NCCL work hangs `destroy_process_group`.
            functions.clear()
            if mode in COMPILING_MODES:
                torch.compiler.reset()

    def _float32_step(
        self, weights: dict[str, Tensor], arguments: Sequence[Arguments], call: int
    ) -> Observation:
        output = torch.func.functional_call(self.module, weights, *arguments[call])
        state = {path: weights.get(_name(path)) for path in self.watched}
        return _named(output, arguments[call], state)


def _as_float32(tensor: Tensor) -> Tensor:
    is_16_bit = tensor.is_floating_point() and is_half(tensor.dtype)
    return tensor.float() if is_16_bit else tensor.clone()


def _float32_weights(module: nn.Module) -> dict[str, Tensor]:
    layers = {name for name, _ in module.named_modules()}
    state = {_name(p): t for p, t in tensors_by_path(module).items() if _name(p[:-1]) in layers}
    return {name: _as_float32(t) for name, t in (*state.items(), *module.named_parameters())}


def _name(path: Path) -> str:
    return "".join(path).removeprefix(".")


def _named(output: object, arguments: Arguments, state: dict[Path, Any]) -> Observation:
    """Names the tensors to compare. Arguments are among them, as a call may write to them."""
    roots = {"output": output, "args": arguments[0], "kwargs": arguments[1]}
    found = {
        (name, *path): tensor
        for name, root in roots.items()
        for path, tensor in tensors_by_path(root).items()
    }
    if numbers := [leaf for leaf in tree_leaves(output) if isinstance(leaf, int | float)]:
        found["output (Python numbers)",] = torch.tensor(numbers, device="cpu")[:, None]
    return {
        _name(p): local(each) for p, each in (found | state).items() if isinstance(each, Tensor)
    }


class _Captured:
    """Implements `graph` mode: the first call is eager, the second captures, later ones replay."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._static: Arguments | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._static is None:
            self._static = with_tensors(torch.clone, (args, kwargs))
            return self._function(*args, **kwargs)
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._output = self._function(*self._static[0], **self._static[1])
        pairs = list(zip(tensors_in(self._static), tensors_in((args, kwargs)), strict=True))
        for static, given in pairs:
            static.copy_(given)
        self._graph.replay()
        for static, given in pairs:
            given.copy_(static)
        return self._output
