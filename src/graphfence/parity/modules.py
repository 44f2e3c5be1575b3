"""`assert_parity`, which compares the modes of a user's own module."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from graphfence.compat.timing import DtypesMade
from graphfence.distributed.launch.peers import Peers
from graphfence.errors import InputError
from graphfence.parity.arguments import arguments_by_call
from graphfence.parity.compare import Reference, coarsest_dtype, errors, is_half, reference_for
from graphfence.parity.gathering import GroupParty, Party, gathered
from graphfence.parity.module_subject import ModuleSubject
from graphfence.parity.objects import Snapshot, tensors_in
from graphfence.parity.results import Outcome, choose_modes, not_run
from graphfence.parity.text import render
from graphfence.parity.trial import Trial, observe_safely


def assert_parity(
    module: Callable[..., Any],
    inputs: Any,
    *,
    backend: str | Callable[..., Any] = "inductor",
    modes: Sequence[str] | None = None,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Raises AssertionError, on every rank, unless all `modes` of `module` give eager's results.

    `inputs` is a tensor, a tuple of arguments or a dict of keywords, which are varied from call
    to call; or a function that gives them for call number 0, 1, ... All ranks of `group` (by
    default, of the job) call this together. It runs without gradients, restores the module's
    state and the random state, and calls `torch.compiler.reset()`.
    """
    if not callable(module) or hasattr(module, "get_compiler_config"):
        raise InputError(f"assert_parity takes an uncompiled module or function, not {module!r}")
    if isinstance(backend, str) and backend not in torch.compiler.list_backends(exclude_tags=()):
        raise InputError(f"no backend is named {backend!r}: use 'inductor' or 'graphfence'")
    module = module if isinstance(module, nn.Module) else _Function(module)
    if group is None and dist.is_initialized():
        group = dist.group.WORLD
    party: Party = GroupParty(group) if group else Peers()

    with torch.no_grad():
        arguments = arguments_by_call(inputs, len(ModuleSubject.calls))
        tensors = [*tensors_in(arguments), *module.parameters(), *module.buffers()]
        device = next((each.device for each in tensors if each.is_cuda), torch.device("cpu"))
        chosen, impossible = choose_modes(
            modes, device.type == "cuda", default=("eager", "compile", "reduce-overhead")
        )
        subject = ModuleSubject(module, arguments, backend, device, Snapshot(module))
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                outcome = _compare(subject, chosen, party)
        finally:
            subject.state.restore()
    outcome += not_run(impossible, [party.size], "no CUDA graphs", excused=True)
    if outcome.verdict != "agree":
        raise AssertionError(f"\n{render(outcome)}")
    for note in outcome.notes:
        warnings.warn(note, stacklevel=2)


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        # Register the modules that the function refers to, to compare their state and layers.
        self.owner = getattr(function, "__self__", None)
        if inspect.isfunction(function):
            scope = inspect.getclosurevars(function)
            for name, value in (*scope.nonlocals.items(), *scope.globals.items()):
                if isinstance(value, nn.Module) and not hasattr(self, name):
                    self.add_module(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def _compare(subject: ModuleSubject, modes: Sequence[str], party: Party) -> Outcome:
    with DtypesMade() as made:
        first, _ = observe_safely(subject, with_layers=False)
    subject = replace(subject, watched=subject.state.changed())
    outputs = [name for name in first[0] if name.startswith("output")]
    if not any(gathered(bool(outputs or subject.watched), party)):
        raise InputError("the module returns no tensor and changes no buffer: nothing to compare")
    dtype = coarsest_dtype(made.dtypes, subject.device)
    notes = _dropout_notes(subject.module)
    reference = _reference(subject, dtype, notes, with_layers=False)

    def agree(one: int, other: int) -> bool:
        results = {name: value for name, value in first[one].items() if name.startswith("output")}
        found = errors(reference.values[other], results)
        return all(error <= reference.tolerances.get(name, 0) for name, error in found.items())

    if not all(agree(call, call) for call in range(len(first))):
        notes.append(
            "eager differs from itself on the same inputs: the module gives NaN, keeps state "
            "outside itself and its arguments, or draws numbers that torch.manual_seed does not fix"
        )
    elif outputs and agree(0, 1):
        notes.append(
            "other inputs gave the same output, so a stale result would pass: give `inputs` as a "
            "function of the call number"
        )
    # Rounding can change an argmax, so chosen tokens are compared through their logits alone.
    chosen = [name for name in outputs if not reference.tolerances.get(name, 1)]
    if is_half(dtype) and 0 < len(chosen) < len(outputs):
        notes.append(f"not compared, as whole numbers made in {dtype}: {', '.join(chosen)}")
        kept = [{k: v for k, v in each.items() if k not in chosen} for each in reference.values]
        reference = replace(reference, values=kept)

    layers = cache(partial(_reference, subject, dtype, [], with_layers=True))
    trial = Trial(subject, reference, layers, party)
    outcome = sum(map(trial.judge, modes), Outcome())
    everyones = (note for each in gathered(tuple(notes), party) for note in each)
    return outcome + Outcome(notes=tuple(everyones))


def _reference(
    subject: ModuleSubject, dtype: torch.dtype, notes: list[str], with_layers: bool
) -> Reference:
    values, exact = observe_safely(subject, with_layers)[with_layers], None
    if is_half(dtype) and _can_run_in_float32(subject):
        try:
            exact = observe_safely(replace(subject, in_float32=True), with_layers)[with_layers]
        except RuntimeError as error:
            reason = str(error).splitlines()[0]
            notes.append(f"the tolerance follows {dtype} alone, as float32 did not run: {reason}")
    return reference_for(values, dtype, exact)


def _can_run_in_float32(subject: ModuleSubject) -> bool:
    """False where the module itself lowers the precision, with its own autocast or TF32."""
    tensors = [*tensors_in(subject.arguments), *subject.module.parameters()]
    has_16_bits = any(each.is_floating_point() and is_half(each.dtype) for each in tensors)
    return has_16_bits or torch.is_autocast_enabled(subject.device.type)


def _dropout_notes(module: nn.Module) -> list[str]:
    names = [
        name or type(layer).__name__
        for name, layer in module.named_modules()
        if layer.training and _drop_rate(layer) > 0
    ]
    if not names:
        return []
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return [
        f"dropout is in training mode ({names[0]}{more}), a cause of differences between calls, "
        "modes and ranks: call eval() on the module"
    ]


def _drop_rate(layer: nn.Module) -> float:
    names = ("p",) if "Dropout" in type(layer).__name__ else ("dropout", "attention_dropout")
    rates = (getattr(layer, name, 0.0) for name in names)
    return max(rate if isinstance(rate, float) else 0.0 for rate in rates)
