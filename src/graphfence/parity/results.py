"""The outcome of a comparison: runs, the cells of the table that they fill, and a verdict."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from graphfence.errors import InputError
from graphfence.inference.runtime.options import CAPTURING_MODES, MODES


@dataclass(frozen=True, slots=True)
class Run:
    """The result of one kind of call in one mode: the worst over all ranks and repeats.

    The error and its tolerance are those of `tensor`, the worst relative to its tolerance. The last
    three fields are filled only where the run disagrees.
    """

    ranks: int
    mode: str
    step: str
    call: str
    captured: bool
    relative_error: float
    tolerance: float
    tensor: str
    agrees: bool
    wrong_ranks: tuple[int, ...] = ()
    first_divergence: str | None = None
    varies: bool | None = None


@dataclass(frozen=True, slots=True)
class NotRun:
    """A cell with no result. It is `excused` if it was not asked for and cannot run here."""

    ranks: int
    mode: str
    reason: str
    excused: bool


@dataclass(frozen=True, slots=True)
class Outcome:
    runs: tuple[Run, ...] = ()
    not_run: tuple[NotRun, ...] = ()
    notes: tuple[str, ...] = ()

    def __add__(self, other: "Outcome") -> "Outcome":
        notes = tuple(dict.fromkeys(self.notes + other.notes))
        runs = tuple(dict.fromkeys(self.runs + other.runs))
        return Outcome(runs, self.not_run + other.not_run, notes)

    @property
    def verdict(self) -> Literal["agree", "disagree", "incomplete"]:
        if not all(run.agrees for run in self.runs):
            return "disagree"
        gaps = [*map(missed_capture, self.runs), *(not cell.excused for cell in self.not_run)]
        return "agree" if self.runs and not any(gaps) else "incomplete"

    @property
    def exit_code(self) -> int:
        return {"agree": 0, "disagree": 1, "incomplete": 3}[self.verdict]

    def json_fields(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "runs": [_json_run(run) for run in self.runs],
            "not_run": [
                {"ranks": cell.ranks, "mode": cell.mode, "reason": cell.reason}
                for cell in self.not_run
            ],
        }


def not_run(
    modes: Sequence[str], counts: Sequence[int], reason: str, excused: bool = False
) -> Outcome:
    return Outcome(
        not_run=tuple(NotRun(n, mode, reason, excused) for n in counts for mode in modes)
    )


def choose_modes(
    asked: Sequence[str] | None, can_capture: bool, default: Sequence[str] = MODES
) -> tuple[list[str], list[str]]:
    """Returns the modes to run, and the default modes that this device cannot run."""
    modes = list(dict.fromkeys(default if asked is None else asked))
    if not modes or not set(modes) <= set(MODES):
        raise InputError(f"modes {asked!r}: choose a list of one or more of {', '.join(MODES)}")
    impossible = [mode for mode in modes if mode in CAPTURING_MODES and not can_capture]
    if impossible and asked is not None:
        raise InputError(f"mode {impossible[0]} needs CUDA, and not Gloo: use eager and compile")
    return [mode for mode in modes if mode not in impossible], impossible


def missed_capture(run: Run) -> bool:
    return run.mode in CAPTURING_MODES and run.call == "replay" and not run.captured


def _json_run(run: Run) -> dict[str, Any]:
    # JSON has no infinity, which stands for a NaN or a wrong shape.
    error = run.relative_error if math.isfinite(run.relative_error) else None
    return {**asdict(run), "relative_error": error}
