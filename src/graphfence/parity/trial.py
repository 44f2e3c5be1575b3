"""Runs a model or module in one mode, with timing that exposes races, and locates differences."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from graphfence.compat.timing import (
    OneAtATime,
    before_each_collective,
    compiled_graphs,
    eager_random_numbers,
    stall,
    watching_cuda_graphs,
)
from graphfence.parity.compare import Observation, Reference, errors
from graphfence.parity.gathering import Party, gathered
from graphfence.parity.probes import Keep, probing, recording
from graphfence.parity.results import Outcome, Run, not_run

T = TypeVar("T")
Step = Callable[[int], Observation]

COMPILING_MODES = ("compile", "reduce-overhead")
# How late the late rank is: far longer than a peer takes to reach its next kernel or to return.
_STALL_SECONDS = 0.005


@dataclass(frozen=True, slots=True)
class CallKind:
    """Which function a call runs, and whether a CUDA graph warms up, records or replays in it."""

    step: str
    stage: str


def calls_of(step: str, replays: int) -> tuple[CallKind, ...]:
    return tuple(CallKind(step, stage) for stage in ("warm-up", "record", *["replay"] * replays))


class Subject(Protocol):
    """A model or module under test, as a sequence of calls that each have different inputs."""

    @property
    def device(self) -> torch.device: ...

    @property
    def calls(self) -> Sequence[CallKind]: ...

    def tap(self, keep: Keep) -> AbstractContextManager[None]:
        """A context in which each layer passes its name and output to `keep`."""

    def start(self, mode: str) -> AbstractContextManager[Step]:
        """Resets state and compiled code, and yields a step, which must not synchronize."""


@dataclass(frozen=True, slots=True)
class _Seen:
    values: Observation
    layers: Observation
    captured: bool


def observe_safely(
    subject: Subject, with_layers: bool, one_stream: bool = False
) -> tuple[list[Observation], list[Observation]]:
    """Returns each call's results and layer outputs from an eager run that cannot race.

    Ops run one at a time, unless the subject uses only `one_stream` and no collectives.
    """
    values: list[Observation] = []
    layers: list[Observation] = []
    with ExitStack() as stack:
        outputs = stack.enter_context(recording(subject.tap)) if with_layers else {}
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        step = stack.enter_context(subject.start("eager"))
        if not one_stream:
            stack.enter_context(OneAtATime(subject.device))
        for call in range(len(subject.calls)):
            torch.manual_seed(call)
            values.append({name: value.clone() for name, value in step(call).items()})
            layers.append(dict(outputs))
            outputs.clear()
    return values, layers


@dataclass(frozen=True, slots=True)
class Trial:
    """Compares modes with a reference, on all ranks together. Layers are compared only on need."""

    subject: Subject
    reference: Reference
    layer_reference: Callable[[], Reference]
    party: Party

    def judge(self, mode: str) -> Outcome:
        before = compiled_graphs()
        first = self._observe(mode)
        compiled = self._gathered(compiled_graphs() > before)
        if mode in COMPILING_MODES and not any(compiled):
            return not_run([mode], [len(compiled)], "nothing was compiled")
        runs = [self._run(mode, kind, first) for kind in dict.fromkeys(self.subject.calls)]
        if not all(run.agrees for run in runs):
            runs = self._narrowed(mode, runs, first)
        return Outcome(tuple(runs))

    def _narrowed(self, mode: str, runs: Sequence[Run], first: Sequence[_Seen]) -> list[Run]:
        kinds = dict.fromkeys(self.subject.calls)
        again = self._observe(mode)
        layers = self.layer_reference()
        probed = self._observe(mode, layers)
        return [
            run
            if run.agrees
            else replace(
                run,
                varies=self._varies(kind, first, again),
                first_divergence=self._first_divergence(kind, probed, layers),
            )
            for kind, run in zip(kinds, runs, strict=True)
        ]

    def _observe(self, mode: str, layers: Reference | None = None) -> list[_Seen]:
        subject, device = self.subject, self.subject.device
        # Allocated now, because an allocation after the call could synchronize the device.
        copies = [
            {name: torch.empty_like(value, device=device) for name, value in expected.items()}
            for expected in self.reference.values
        ]
        rank, size = self.party.rank, self.party.size
        seen: list[_Seen] = []

        def lag() -> None:
            # The ranks take turns at being late, because a race shows on those that are ahead.
            if size > 1 and len(seen) % size == rank:
                stall(device, _STALL_SECONDS)

        with ExitStack() as stack:
            stack.enter_context(eager_random_numbers())
            graphs = stack.enter_context(watching_cuda_graphs())
            read_layers = layers and stack.enter_context(probing(subject.tap, layers, device))
            step = stack.enter_context(subject.start(mode))
            stack.enter_context(before_each_collective(lag, device))
            for call, kind in enumerate(subject.calls):
                torch.manual_seed(call)
                replays = graphs.replays
                lag()
                values = _copied(step(call), copies[call])
                # Synchronize after reading, so that one call's fault is not blamed on the next.
                if device.type == "cuda" and (kind.stage != "replay" or read_layers):
                    torch.cuda.synchronize(device)
                outputs = read_layers(call) if read_layers else {}
                seen.append(_Seen(values, outputs, graphs.replays > replays))
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        return [replace(each, captured=each.captured and not graphs.skips) for each in seen]

    def _run(self, mode: str, kind: CallKind, seen: Sequence[_Seen]) -> Run:
        tolerances = self.reference.tolerances
        found = [
            (error, tolerances[name], name)
            for call in self._calls(kind)
            for name, error in errors(seen[call].values, self.reference.values[call]).items()
        ]
        worst = self._gathered(max(found, key=_excess))
        error, tolerance, name = max(worst, key=_excess)
        wrong = tuple(rank for rank, each in enumerate(worst) if each[0] > each[1])
        captured = all(self._gathered(all(seen[call].captured for call in self._calls(kind))))
        return Run(
            len(worst),
            mode,
            kind.step,
            kind.stage,
            captured,
            error,
            tolerance,
            name,
            not wrong,
            wrong,
        )

    def _varies(self, kind: CallKind, first: Sequence[_Seen], again: Sequence[_Seen]) -> bool:
        differs = any(
            _beyond(
                _without_nan(again[call].values), _without_nan(first[call].values), self.reference
            )
            for call in self._calls(kind)
        )
        return any(self._gathered(differs))

    def _first_divergence(
        self, kind: CallKind, probed: Sequence[_Seen], layers: Reference
    ) -> str | None:
        """Names the first wrong layer, or else result. None if the probed run was all right."""
        found = []
        for call in self._calls(kind):
            order = [*layers.values[call], *self.reference.values[call]]
            wrong = _beyond(probed[call].layers, layers.values[call], layers)
            wrong += _beyond(probed[call].values, self.reference.values[call], self.reference)
            found += [(call, order.index(name), name) for name in wrong[:1]]
        everywhere = [each for ranks in self._gathered(tuple(found)) for each in ranks]
        return min(everywhere)[-1] if everywhere else None

    def _calls(self, kind: CallKind) -> list[int]:
        return [call for call, each in enumerate(self.subject.calls) if each == kind]

    def _gathered(self, own: T) -> list[T]:
        return gathered(own, self.party)


def _copied(values: Observation, copies: Mapping[str, Tensor]) -> Observation:
    """Reads the results as the caller's next op would: on its stream, without synchronizing."""
    return {
        name: copies[name].copy_(value) if copies[name].shape == value.shape else value.clone()
        for name, value in values.items()
        if name in copies
    }


def _excess(found: tuple[float, float, str]) -> tuple[bool, float]:
    error, tolerance, _ = found
    return error > tolerance, error / (tolerance or 1.0)


def _beyond(actual: Observation, expected: Observation, reference: Reference) -> list[str]:
    found = errors(actual, expected)
    return [name for name, error in found.items() if error > reference.tolerances[name]]


def _without_nan(values: Observation) -> Observation:
    # PyTorch has no `nan_to_num` for fp8.
    return {
        name: (value.half() if value.itemsize == 1 else value).nan_to_num()
        for name, value in values.items()
    }
