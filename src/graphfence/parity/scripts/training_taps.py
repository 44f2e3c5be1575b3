"""Records a script's losses, and its gradients and parameters at each optimizer step."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from graphfence.compat.dispatch import hide_from_dynamo
from graphfence.compat.timing import tree_leaves
from graphfence.parity.scripts.names import script_line
from graphfence.parity.scripts.recorder import Recorder, is_capturing
from graphfence.parity.scripts.records import Kind, Record
from graphfence.parity.scripts.samples import Sample, take_sample


class TrainingTaps:
    """Replaces `torch.autograd.backward`, and hooks all optimizers, for the rest of the process."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._steps = WeakIdKeyDictionary()
        # An optimizer that another one wraps takes part in that one's step.
        self._depth = 0
        self._backward_line = ""
        self._initial_values: dict[str, Sample | None] = {}

    def install(self) -> None:
        stock_backward, stock_init = torch.autograd.backward, Optimizer.__init__

        @functools.wraps(stock_backward)
        def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
            if self._recorder.is_recording():
                self._before_backward(tree_leaves(tensors), is_loss=grad_tensors is None)
            return stock_backward(tensors, grad_tensors, *args, **kwargs)

        @functools.wraps(stock_init)
        def init(*args: Any, **kwargs: Any) -> None:
            self._recorder.has_optimizer = True
            stock_init(*args, **kwargs)

        # A compiled training step reaches these after a graph break.
        for tap in (backward, TrainingTaps._before_step, TrainingTaps._after_step):
            hide_from_dynamo(tap)
        torch.autograd.backward = backward
        Optimizer.__init__ = init  # type: ignore[method-assign]
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    def at_end(self) -> None:
        """If no optimizer stepped: the parameters if they were updated by hand, else gradients."""
        recorder = self._recorder
        if recorder.finished or recorder.summary.steps or not self._backward_line:
            return
        parameters = self._parameters_of_called_models()
        updated = any(
            initial and name in parameters and not initial.equals(take_sample(parameters[name]))
            for name, initial in self._initial_values.items()
        )
        kind: Kind = "parameter" if updated else "gradient"
        for name, parameter in parameters.items():
            if (tensor := parameter if updated else parameter.grad) is not None:
                recorder.sample(Record(kind, 0, name, line=self._backward_line), tensor)

    def _parameters_of_called_models(self) -> dict[str, Tensor]:
        models = self._recorder.called_models.values()
        parameters = list({id(p): p for model in models for p in model.parameters()}.values())
        names = self._recorder.names.of_parameters(parameters, optimizer="")
        return dict(zip(names, parameters, strict=True))

    def _before_backward(self, roots: Sequence[Any], is_loss: bool) -> None:
        recorder, is_first = self._recorder, not self._backward_line
        self._backward_line, recorder.awaits_backward = script_line(), False
        if is_first and not recorder.has_optimizer:
            for name, parameter in self._parameters_of_called_models().items():
                initial = Record("initial", 0, name, line=self._backward_line)
                self._initial_values[name] = recorder.sample(initial, parameter)
        is_loss = is_loss and isinstance(roots[0], Tensor)
        if is_loss and (record := recorder.next_call("loss", "loss")):
            recorder.sample(record, roots[0])

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._depth += 1
        if self._depth > 1 or self._recorder.finished or is_capturing():
            return
        step = self._steps.get(optimizer, 0)
        if step >= self._recorder.plan.steps:
            self._recorder.stop_if_enough()
            return
        if step == 0:
            self._record("initial", optimizer, step)
        if not _has_closure(args, kwargs):
            self._record("gradient", optimizer, step)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._depth -= 1
        if self._depth or self._recorder.finished or is_capturing():
            return
        step, summary = self._steps.get(optimizer, 0), self._recorder.summary
        if _has_closure(args, kwargs):
            self._record("gradient", optimizer, step)
        self._record("parameter", optimizer, step)
        self._steps[optimizer] = step + 1
        summary.steps = max(summary.steps, step + 1)
        summary.is_distributed |= dist.is_initialized()
        self._recorder.called_models.clear()

    def _record(self, kind: Kind, optimizer: Optimizer, step: int) -> None:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        names = self._recorder.names.of_parameters(parameters, type(optimizer).__name__)
        line = script_line()
        for name, parameter in zip(names, parameters, strict=True):
            if (tensor := parameter.grad if kind == "gradient" else parameter) is not None:
                self._recorder.sample(Record(kind, step, name, line=line), tensor)


def _has_closure(args: Any, kwargs: Any) -> bool:
    """A closure runs the backward pass within the step, so gradients exist only after it."""
    return any(map(callable, (*args[1:], kwargs.get("closure"))))
