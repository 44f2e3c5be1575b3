"""Records a script's outputs, losses, gradients and parameters, inside one of its ranks."""

import functools
import itertools
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from graphfence.compat.compiling import skipped_captures, trees_stage
from graphfence.compat.dispatch import hide_from_dynamo, in_backward
from graphfence.compat.timing import (
    AroundEachOp,
    OneAtATime,
    compiled_graphs,
    eager_random_numbers,
    is_placeholder,
    outside_dispatch_modes,
    tree_leaves,
)
from graphfence.parity.compare import coarsest_dtype
from graphfence.parity.objects import tensors_by_path
from graphfence.parity.scripts import overrides
from graphfence.parity.scripts.names import Names, forward_line, script_line, unwrapped
from graphfence.parity.scripts.ops import OutputTracker, Perturbation, drawn_numbers
from graphfence.parity.scripts.plan import RunPlan
from graphfence.parity.scripts.records import Draw, Kind, Record, RecordWriter, Summary
from graphfence.parity.scripts.samples import Sample, can_sample, shard_set, take_sample

# A rank that has recorded enough waits here to be stopped, rather than be stopped in the middle of
# writing a checkpoint. It goes on after this long, in case a peer needs it to get as far.
_PAUSE_SECONDS = 10.0
_MAX_DRAWS = 10_000
# A KV cache in an output has two tensors for each layer.
_MAX_TENSORS_PER_OUTPUT = 16


class Recorder:
    """Taps module calls, `torch.compile`, `backward` and optimizer steps.

    The tap on `nn.Module.__call__` is taken out for as long as an outermost call runs. Inner
    modules therefore cost nothing, and Dynamo traces the same code as it would without us.
    """

    def __init__(self, plan: RunPlan, folder: Path, rank: int, dropout_seen: bool) -> None:
        self._plan, self._rank, self._dropout_seen = plan, rank, dropout_seen
        self._writer, self._names, self._tracker = (
            RecordWriter(folder, rank),
            Names(),
            OutputTracker(),
        )
        self._summary = Summary()
        self._stack = ExitStack()
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._module_call = nn.Module.__call__
        self._clock = itertools.count()
        self._calls: Counter[tuple[int, str, bool]] = Counter()
        self._steps = WeakIdKeyDictionary()
        self._stepping: list[Optimizer] = []
        self._dtypes: set[torch.dtype] = set()
        self._functions: set[str] = set()
        self._draws: list[Draw] = []
        self._layers: list[tuple[nn.Module, Any]] = []
        # For a script with no optimizer, whose gradients are read at its end.
        self._called_models: dict[int, nn.Module] = {}
        self._initial_values: dict[str, Sample | None] = {}
        self._backward_line = ""
        self._perturbation = Perturbation() if plan.perturbed else None
        self._late_turn = 0
        self._awaits_backward = False
        self._inside_call = self._trains = self._uses_cuda = self._finished = False

    def install(self) -> None:
        plan, stack = self._plan, self._stack
        overrides.seed_generators(offset=self._rank if plan.seeds_differ else 0)
        # Compiled code only gets the patched functions where eager has shown that it needs them.
        if not plan.dropout and (plan.mode == "eager" or self._dropout_seen):
            overrides.turn_dropout_off(self._on_dropout)
        if plan.ranks > 1 and not plan.serialized:
            overrides.delay_collectives(stack, self._is_late)
        if plan.mode == "eager":
            torch.compiler.set_stance("force_eager")
            if plan.serialized:
                stack.enter_context(OneAtATime(device=None))
            stack.enter_context(AroundEachOp(self._tracker.before, self._after_op))
        else:
            stack.enter_context(eager_random_numbers())
        self._tap_modules()
        self._tap_compile()
        self._tap_training()

    def finish(self, stopped: str = "") -> None:
        """Writes what was recorded. The script's later calls pass through unrecorded."""
        if self._finished or os.getpid() != self._process:
            return
        summary = self._summary
        with outside_dispatch_modes():
            self._tracker.read_pending()
            if self._backward_line and not summary.steps and not stopped:
                self._record_without_optimizer()
            self._finished = True
            device = torch.device("cuda" if self._uses_cuda else "cpu")
            summary.dtype = str(coarsest_dtype(self._dtypes, device)).removeprefix("torch.")
            summary.stopped, summary.draws = stopped, tuple(self._draws)
            summary.communicated = tuple(self._tracker.communicated)
            summary.compiled_graphs = compiled_graphs()
            summary.captured = summary.captured and not skipped_captures()
            sys.stdout.flush()
            self._writer.close(summary)

    def _stop(self, reason: str) -> None:
        self.finish(stopped=reason)
        time.sleep(_PAUSE_SECONDS)

    def _stop_if_enough(self) -> None:
        if self._summary.steps >= self._plan.steps:
            self._stop(f"after {self._plan.steps} optimizer step{'s' * (self._plan.steps > 1)}")
        elif self._writer.is_full:
            self._summary.is_full = True
            self._stop(f"in step {self._summary.steps}, when a rank's samples had reached 1 GiB")

    def _is_watching(self) -> bool:
        is_ours = threading.get_ident() == self._thread and os.getpid() == self._process
        return is_ours and not self._finished

    def _is_late(self) -> bool:
        turn = self._late_turn + self._plan.first_late_rank
        return not self._finished and turn % self._plan.ranks == self._rank

    # Outputs

    def _tap_modules(self) -> None:
        original = self._module_call

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(module, *args, **kwargs)
            return self._call(module, functools.partial(original, module), args, kwargs)

        nn.Module.__call__ = call  # type: ignore[method-assign]

    def _tap_compile(self) -> None:
        original = torch.compile

        @functools.wraps(original)
        def compile(model: Any = None, **given: Any) -> Any:
            if model is None:
                return functools.partial(compile, **given)
            # PyTorch compiles things for its own purposes, such as to run `torch.cond`.
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if caller.startswith("torch.") and caller != nn.Module.__module__:
                return original(model, **given)
            with self._inner_modules_untapped():
                compiled = original(model, **overrides.compile_arguments(given, self._plan.mode))
            if given.get("disable") or isinstance(compiled, type):
                return compiled
            if isinstance(compiled, nn.Module):
                compiled.forward = self._tapped_function(compiled.forward, compiled)
                return compiled
            self._functions.add(name := self._names.unique(getattr(model, "__name__", "function")))
            return self._tapped_function(compiled, name)

        torch.compile = compile

    def _tapped_function(self, compiled: Any, owner: nn.Module | str) -> Callable[..., Any]:
        # `wraps` also copies the attribute by which Dynamo inlines a nested compiled function.
        @functools.wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return compiled(*args, **kwargs)
            return self._call(owner, functools.partial(self._run_compiled, compiled), args, kwargs)

        return call

    def _run_compiled(self, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = compiled(*args, **kwargs)
        summary = self._summary
        summary.compile_calls += 1
        leaves = tree_leaves((args, kwargs, result))
        if any(isinstance(leaf, Tensor) and leaf.is_cuda for leaf in leaves):
            summary.compiles_for_cuda = True
        summary.captured |= bool(self._trees_stage())
        return result

    def _trees_stage(self) -> str:
        if self._plan.mode != "reduce-overhead" or not torch.cuda.is_initialized():
            return ""
        return trees_stage(torch.device("cuda", torch.cuda.current_device())) or ""

    @contextmanager
    def _inner_modules_untapped(self) -> Iterator[None]:
        tap = nn.Module.__call__
        nn.Module.__call__ = self._module_call  # type: ignore[method-assign]
        try:
            yield
        finally:
            nn.Module.__call__ = tap  # type: ignore[method-assign]

    def _call(self, owner: nn.Module | str, run: Any, args: Any, kwargs: Any) -> Any:
        # In the backward pass, activation checkpointing calls modules again.
        if self._inside_call or not self._is_watching() or in_backward() or _is_capturing():
            return run(*args, **kwargs)
        self._stop_if_enough()
        name = owner if isinstance(owner, str) else self._names.of_module(owner)
        record = self._next_call("output", name)
        if isinstance(owner, nn.Module) and not self._summary.steps:
            self._called_models[id(owner)] = owner
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if record and inputs:
            self._sample(replace(record, kind="input"), inputs[0])
        self._inside_call = True
        self._awaits_backward = self._trains and torch.is_grad_enabled()
        try:
            with self._inner_modules_untapped(), self._recording_layers(record):
                result = run(*args, **kwargs)
            if record:
                self._record_output(record, result)
            return result
        finally:
            self._inside_call = False

    def _next_call(self, kind: Kind, owner: str) -> Record | None:
        """Counts the call, and returns None if it is past the limit."""
        step, with_grad = self._summary.steps, torch.is_grad_enabled()
        call = self._calls[step, owner, with_grad]
        self._calls[step, owner, with_grad] += 1
        if kind == "output":
            self._late_turn = step + call
        if call == self._plan.call_limit:
            self._summary.truncated += ((step, owner),)
            if not self._trains:
                self._stop(f"after {call} calls of {owner}")
        if call >= self._plan.call_limit or self._finished:
            return None
        return Record(kind, step, owner, call=call, with_grad=with_grad, line=script_line())

    def _record_output(self, record: Record, result: Any) -> None:
        found = list(tensors_by_path(result).items())
        has_handle = any(isinstance(leaf, dist.Work) for leaf in tree_leaves(result))
        if has_handle and self._plan.mode != "eager":
            self._skip(f"the output of {record.owner}, which comes with a collective's handle")
            return
        if len(found) > _MAX_TENSORS_PER_OUTPUT:
            limit = _MAX_TENSORS_PER_OUTPUT
            self._skip(f"the outputs of {record.owner} after the first {limit} tensors")
        with outside_dispatch_modes():
            # A plain copy loads no kernel, which could synchronize the device and hide a race.
            early = self._plan.mode != "eager"
            copies = [
                tensor.detach().clone() if early and tensor.is_cuda else tensor
                for _, tensor in found[:_MAX_TENSORS_PER_OUTPUT]
            ]
        record = replace(record, stage=self._trees_stage())
        for (path, tensor), copy in zip(found, copies, strict=False):
            output = replace(record, path="".join(path), time=next(self._clock))
            self._tracker.when_ready(tensor, functools.partial(self._write, output, copy))
            if self._plan.mode == "eager":
                on_reduced = functools.partial(self._sample, replace(output, kind="reduced"))
                self._tracker.follow(tensor, output.time, on_reduced)

    @contextmanager
    def _recording_layers(self, record: Record | None) -> Iterator[None]:
        calls = ((record.step, record.owner, call) for call in (record.call, -1)) if record else ()
        if record is None or self._plan.layers_of not in calls:
            is_first = record is not None and record.call == 0 and self._plan.serialized
            with self._noting_layers(record.owner) if record and is_first else nullcontext():
                yield
            return
        layers = self._layers

        def keep(module: nn.Module, _: Any, output: Any) -> None:
            # Dynamo traces this hook, and turns what it appends into outputs of its graph.
            tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
            if tensors and torch.compiler.is_compiling():
                layers.append((module, tensors[0].detach().clone()))
            elif tensors:
                self._record_layer(record, module, tensors[0])

        with nn.modules.module.register_module_forward_hook(keep):
            yield
        for module, output in layers:
            self._record_layer(record, module, output)
        layers.clear()

    @contextmanager
    def _noting_layers(self, owner: str) -> Iterator[None]:
        called: set[int] = set()
        register = nn.modules.module.register_module_forward_hook
        with register(lambda module, *_: called.add(id(unwrapped(module)))):
            yield
        # A module's own call is among them, and a function's is not.
        if len(called) > (owner not in self._functions):
            self._summary.with_layers += (owner,)

    def _record_layer(self, call: Record, module: nn.Module, output: Tensor) -> None:
        if unwrapped(module) is module and (name := self._names.of_module(module)) != call.owner:
            line = script_line() if self._plan.mode == "eager" else forward_line(module)
            layer = replace(call, kind="layer", owner=name, line=line, time=next(self._clock))
            self._tracker.when_ready(output, functools.partial(self._write, layer, output))
            self._tracker.follow(output, layer.time, on_reduced=None)

    # Losses, gradients and parameters

    def _tap_training(self) -> None:
        run_backward, initialize = torch.autograd.backward, Optimizer.__init__

        @functools.wraps(run_backward)
        def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
            if self._is_watching() and not in_backward() and not _is_capturing():
                self._before_backward(tree_leaves(tensors), is_loss=grad_tensors is None)
            return run_backward(tensors, grad_tensors, *args, **kwargs)

        @functools.wraps(initialize)
        def init(*args: Any, **kwargs: Any) -> None:
            self._trains = True
            initialize(*args, **kwargs)

        hide_from_dynamo(backward)
        torch.autograd.backward = backward
        Optimizer.__init__ = init  # type: ignore[method-assign]
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    def _before_backward(self, roots: Sequence[Any], is_loss: bool) -> None:
        is_first = not self._backward_line
        self._backward_line, self._awaits_backward = script_line(), False
        if is_first and not self._trains:
            self._record_initial_values()
        if is_loss and isinstance(roots[0], Tensor) and (record := self._next_call("loss", "loss")):
            self._sample(record, roots[0])

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._stepping.append(optimizer)
        # An optimizer that another one wraps takes part in that one's step.
        if len(self._stepping) > 1 or self._finished or _is_capturing():
            return
        step = self._steps.get(optimizer, 0)
        if step >= self._plan.steps:
            self._stop_if_enough()
            return
        if step == 0:
            self._record_parameters("initial", optimizer, step)
        if not _has_closure(args, kwargs):
            self._record_parameters("gradient", optimizer, step)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._stepping.pop()
        if self._stepping or self._finished or _is_capturing():
            return
        step = self._steps.get(optimizer, 0)
        if _has_closure(args, kwargs):
            self._record_parameters("gradient", optimizer, step)
        self._record_parameters("parameter", optimizer, step)
        self._steps[optimizer] = step + 1
        self._summary.is_distributed |= dist.is_initialized()
        self._summary.steps = max(self._summary.steps, step + 1)
        self._called_models.clear()

    def _record_parameters(self, kind: Kind, optimizer: Optimizer, step: int) -> None:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        names = self._names.of_parameters(parameters, type(optimizer).__name__)
        line = script_line()
        for name, parameter in zip(names, parameters, strict=True):
            tensor = parameter.grad if kind == "gradient" else parameter
            if tensor is not None:
                self._sample(Record(kind, step, name, line=line), tensor)

    def _parameters_of_called_models(self) -> dict[str, Tensor]:
        models = self._called_models.values()
        parameters = list({id(p): p for model in models for p in model.parameters()}.values())
        return dict(zip(self._names.of_parameters(parameters, ""), parameters, strict=True))

    def _record_initial_values(self) -> None:
        for name, parameter in self._parameters_of_called_models().items():
            record = Record("initial", 0, name, line=self._backward_line)
            self._initial_values[name] = self._sample(record, parameter)

    def _record_without_optimizer(self) -> None:
        """Records the parameters if the script has updated them by hand, else the gradients."""
        parameters = self._parameters_of_called_models()
        updated = any(
            initial and name in parameters and not initial.equals(take_sample(parameters[name]))
            for name, initial in self._initial_values.items()
        )
        kind: Kind = "parameter" if updated else "gradient"
        for name, parameter in parameters.items():
            if (tensor := parameter if updated else parameter.grad) is not None:
                self._sample(Record(kind, 0, name, line=self._backward_line), tensor)

    # Ops

    def _after_op(self, op: Any, args: Any, result: Any) -> None:
        if self._finished:
            return
        if self._perturbation:
            self._perturbation.apply(op, result)
        self._tracker.after(op, args, result)
        if isinstance(result, Tensor) and result.numel() > 1:
            self._dtypes.add(result.dtype)
            self._uses_cuda |= result.is_cuda
        if len(self._draws) < _MAX_DRAWS and (drawn := drawn_numbers(op, result)):
            self._record_draw(*drawn)

    def _record_draw(self, op: str, elements: int, digest: str) -> None:
        line, step = script_line(), self._summary.steps
        if not (self._summary.unseeded_line or overrides.script_has_seeded()):
            self._summary.unseeded_line = line
        in_forward = self._inside_call or self._awaits_backward
        # Other in-place draws initialize weights, which a sharded layer often overwrites.
        if in_forward or not op.endswith("_"):
            time = next(self._clock)
            self._draws.append(Draw(op, line, step, time, elements, digest, in_forward))

    def _on_dropout(self) -> None:
        self._summary.dropout_line = self._summary.dropout_line or script_line()

    # Writing

    def _sample(self, record: Record, tensor: Tensor) -> Sample | None:
        return self._write(replace(record, time=next(self._clock)), tensor)

    def _write(self, record: Record, tensor: Tensor) -> Sample | None:
        if self._finished or is_placeholder(tensor):
            return None
        if not can_sample(tensor):
            if record.kind != "input":
                self._skip(f"the {record.kind} of {record.owner}, whose layout is not supported")
            return None
        with outside_dispatch_modes(), torch.no_grad():
            sample = take_sample(tensor)
            self._writer.add(
                replace(record, shape=sample.shape, shard_set=shard_set(tensor)), sample
            )
        return sample

    def _skip(self, what: str) -> None:
        if what not in self._summary.skipped:
            self._summary.skipped += (what,)


def _has_closure(args: Any, kwargs: Any) -> bool:
    """A closure runs the backward pass within the step, so gradients exist only after it."""
    return any(map(callable, (*args[1:], kwargs.get("closure"))))


def _is_capturing() -> bool:
    """A call inside the script's own CUDA graph capture computes nothing yet."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


# These run below compiled code, after a graph break, and must not be compiled as part of it.
for _method in (Recorder._before_step, Recorder._after_step, Recorder._record_layer):
    hide_from_dynamo(_method)
