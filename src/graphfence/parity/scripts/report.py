"""The outcome of comparing a script's runs, as text and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from graphfence.parity.results import Outcome, Run
from graphfence.parity.scripts.patterns import ranks_text
from graphfence.parity.text import render

_MAX_LISTED = 8


@dataclass(frozen=True, slots=True)
class ScriptRun(Run):
    """One mode at one rank count. `tensor` is the first that differs, or else the worst."""

    module: str = ""
    line: str = ""
    compared: int = 0
    # What the difference looks like, in sentences.
    pattern: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Unmatched:
    ranks: int
    mode: str
    tensor: str
    reason: str


@dataclass(frozen=True, slots=True)
class ScriptReport:
    outcome: Outcome
    reference_ranks: int
    unmatched: tuple[Unmatched, ...] = ()

    def json_fields(self) -> dict[str, Any]:
        return {
            **self.outcome.json_fields(),
            "reference": {"ranks": self.reference_ranks, "mode": "eager"},
            "unmatched": [asdict(each) for each in self.unmatched],
            "notes": list(self.outcome.notes),
        }

    def text(self) -> str:
        wrong = [run for run in self.outcome.runs if isinstance(run, ScriptRun) and not run.agrees]
        details = [*map(_described, wrong), _not_compared(self.unmatched)]
        return render(self.outcome, details, reference=("eager", self.reference_ranks))


def title_of(mode: str, ranks: int) -> str:
    return f"{mode} on {ranks} rank{'s' * (ranks > 1)}"


def _described(run: ScriptRun) -> str:
    when = ", ".join(filter(None, (run.step, run.call)))
    lines = [
        f"{title_of(run.mode, run.ranks)}, {when}: the first tensor that differs is {run.tensor}",
        f"it is off by {run.relative_error:.1e} (allowed: {run.tolerance:.1e}) "
        f"on {ranks_text(run.wrong_ranks)}" + (run.line and f", at {run.line}"),
        *run.pattern,
    ]
    if run.varies is not None:
        varies = "it varies from run to run, like a race: `graphfence check` finds its line"
        lines.append(varies if run.varies else "it repeats in a second run")
    return "\n  ".join(lines)


def _not_compared(unmatched: Sequence[Unmatched]) -> str:
    reasons = {each.tensor: each.reason for each in reversed(unmatched)}
    lines = [f"{tensor}: {reason}" for tensor, reason in reversed(reasons.items())]
    if len(lines) > _MAX_LISTED:
        lines[_MAX_LISTED:] = [f"and {len(lines) - _MAX_LISTED} more, which --json lists"]
    return "\n  ".join(["not compared:", *lines]) if lines else ""
