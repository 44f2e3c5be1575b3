"""Records the outputs of a script's outermost modules and compiled functions."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from graphfence.compat.compiling import trees_stage
from graphfence.compat.timing import only_inline, tree_leaves
from graphfence.parity.objects import tensors_by_path
from graphfence.parity.scripts.names import script_line, unwrapped
from graphfence.parity.scripts.ops import tensor_leaves
from graphfence.parity.scripts.overrides import compile_arguments
from graphfence.parity.scripts.recorder import Recorder
from graphfence.parity.scripts.records import Record

# A KV cache in an output has two tensors for each layer.
_MAX_TENSORS_PER_OUTPUT = 16
# The caller of `torch.compile` when a script uses `nn.Module.compile`.
_MODULE_COMPILE = nn.Module.__module__


class OutputTaps:
    """Replaces `nn.Module.__call__` and `torch.compile` for the rest of the process.

    The tap on modules is taken out for as long as an outermost call runs. Inner modules therefore
    cost nothing, and Dynamo traces the same code as it would without us.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._plan = recorder, recorder.plan
        self._module_call = nn.Module.__call__
        self._compiled_layers: list[tuple[nn.Module, Tensor]] = []

    def install(self) -> None:
        module_call, stock_compile = self._module_call, torch.compile

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return module_call(module, *args, **kwargs)
            return self._call(module, functools.partial(module_call, module), args, kwargs)

        @functools.wraps(stock_compile)
        def compile(model: Any = None, **given: Any) -> Any:
            if model is None:
                return functools.partial(compile, **given)
            # PyTorch compiles things for its own purposes, such as to run `torch.cond`.
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if given.get("disable") or (caller.startswith("torch.") and caller != _MODULE_COMPILE):
                return stock_compile(model, **given)
            with self._modules_untapped():
                compiled = stock_compile(model, **compile_arguments(given, self._plan.mode))
            if isinstance(compiled, nn.Module):
                compiled.forward = self._tapped(compiled.forward, compiled)
            elif not isinstance(compiled, type):
                name = self._recorder.names.unique(getattr(model, "__name__", "function"))
                return self._tapped(compiled, name)
            return compiled

        nn.Module.__call__ = call  # type: ignore[method-assign]
        torch.compile = compile

    @contextmanager
    def _modules_untapped(self) -> Iterator[None]:
        tap = nn.Module.__call__
        nn.Module.__call__ = self._module_call  # type: ignore[method-assign]
        try:
            yield
        finally:
            nn.Module.__call__ = tap  # type: ignore[method-assign]

    def _tapped(self, compiled: Any, owner: nn.Module | str) -> Callable[..., Any]:
        # `wraps` also copies the attribute by which Dynamo inlines a nested compiled function.
        @functools.wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return compiled(*args, **kwargs)
            return self._call(owner, functools.partial(self._run_compiled, compiled), args, kwargs)

        return call

    def _run_compiled(self, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = compiled(*args, **kwargs)
        summary = self._recorder.summary
        summary.compile_calls += 1
        summary.compiles_for_cuda |= any(
            each.is_cuda for each in tensor_leaves((args, kwargs, result))
        )
        summary.captured |= bool(self._trees_stage())
        return result

    def _trees_stage(self) -> str:
        if self._plan.mode != "reduce-overhead" or not torch.cuda.is_initialized():
            return ""
        return trees_stage(torch.device("cuda", torch.cuda.current_device())) or ""

    def _call(self, owner: nn.Module | str, run: Any, args: Any, kwargs: Any) -> Any:
        recorder = self._recorder
        if recorder.inside_call or not recorder.is_recording():
            return run(*args, **kwargs)
        recorder.stop_if_enough()
        name = owner if isinstance(owner, str) else recorder.names.of_module(owner)
        record = recorder.next_call("output", name)
        if isinstance(owner, nn.Module) and not recorder.summary.steps:
            recorder.called_models[id(owner)] = owner
        if record and (inputs := tensor_leaves((args, kwargs))):
            self._sample_when_ready(recorder.stamped(replace(record, kind="input")), inputs[0])
        recorder.inside_call = True
        recorder.awaits_backward = recorder.has_optimizer and torch.is_grad_enabled()
        try:
            with self._modules_untapped(), self._watching_layers(record, owner):
                result = run(*args, **kwargs)
        finally:
            recorder.inside_call = False
        if record:
            self._record_output(record, result)
        return result

    def _sample_when_ready(self, stamped: Record, tensor: Tensor) -> None:
        write = functools.partial(self._recorder.write, stamped, tensor)
        self._recorder.tracker.when_ready(tensor, write)

    def _record_output(self, call: Record, result: Any) -> None:
        recorder, is_eager = self._recorder, self._plan.mode == "eager"
        if not is_eager and any(isinstance(leaf, dist.Work) for leaf in tree_leaves(result)):
            recorder.skip(f"the output of {call.owner}, which comes with a collective's handle")
            return
        found = list(tensors_by_path(result).items())
        if len(found) > _MAX_TENSORS_PER_OUTPUT:
            del found[_MAX_TENSORS_PER_OUTPUT:]
            recorder.skip(f"the outputs of {call.owner} after the first {len(found)} tensors")
        if not is_eager:
            # Sampling may load a kernel, which synchronizes the device and would hide a race.
            found = [(path, t.detach().clone() if t.is_cuda else t) for path, t in found]
        call = replace(call, stage=self._trees_stage())
        for path, tensor in found:
            record = recorder.stamped(replace(call, path="".join(path)))
            self._sample_when_ready(record, tensor)
            if is_eager:
                on_reduced = functools.partial(recorder.sample, replace(record, kind="reduced"))
                recorder.tracker.follow(tensor, record.time, on_reduced)

    def _watching_layers(
        self, call: Record | None, owner: nn.Module | str
    ) -> AbstractContextManager[None]:
        if call and self._plan.layers_of in [(call.step, call.owner, n) for n in (call.call, -1)]:
            return self._recording_layers(call)
        if call and call.call == 0 and self._plan.serialized:
            return self._noting_layers(call.owner, own_calls=isinstance(owner, nn.Module))
        return nullcontext()

    @contextmanager
    def _noting_layers(self, owner: str, own_calls: int) -> Iterator[None]:
        """Notes whether the call has inner modules, so that no run is spent on looking for none."""
        called: set[int] = set()
        with register_module_forward_hook(lambda module, *_: called.add(id(unwrapped(module)))):
            yield
        if len(called) > own_calls:
            self._recorder.summary.with_layers += (owner,)

    @contextmanager
    def _recording_layers(self, call: Record) -> Iterator[None]:
        compiled_layers = self._compiled_layers

        def keep(module: nn.Module, _: Any, output: Any) -> None:
            # Dynamo traces this hook, and turns what it appends into outputs of its graph.
            tensors = tensor_leaves(output)
            if tensors and torch.compiler.is_compiling():
                compiled_layers.append((module, tensors[0].detach().clone()))
            elif tensors:
                record_compiled_layers()
                self._record_layer(call, module, tensors[0], script_line())

        def record_compiled_layers() -> None:
            for module, output in compiled_layers:
                self._record_layer(call, module, output, line="")
            compiled_layers.clear()

        only_inline(keep)
        with register_module_forward_hook(keep):
            yield
        record_compiled_layers()

    def _record_layer(self, call: Record, module: nn.Module, output: Tensor, line: str) -> None:
        recorder = self._recorder
        # A wrapper repeats its module's output, and a GraphModule is the compiler's.
        if unwrapped(module) is not module or isinstance(module, torch.fx.GraphModule):
            return
        if (name := recorder.names.of_module(module)) != call.owner:
            record = recorder.stamped(replace(call, kind="layer", owner=name, line=line))
            self._sample_when_ready(record, output)
            recorder.tracker.follow(output, record.time, on_reduced=None)
