"""Renders an outcome as a table of modes by rank counts, followed by what disagrees and where."""

from collections.abc import Iterable, Sequence

from graphfence.parity.results import NotRun, Outcome, Run, missed_capture
from graphfence.tables import table

_VERDICTS = {
    "agree": "parity: every run agrees",
    "disagree": "parity: runs disagree",
    "incomplete": "parity: no verdict, because a run has no result or did not capture",
}
_NOTHING_COMPARED = "parity: no verdict, because nothing was compared"


def render(
    outcome: Outcome,
    details: Sequence[str] | None = None,
    reference: tuple[str, int] | None = None,
) -> str:
    """`details` replace the lines on runs that disagree. `reference` is a mode and a rank count."""
    if details is None:
        wrong = [run for run in outcome.runs if not run.agrees]
        details = ["\n".join([_narrowed(wrong), *map(_described, wrong)])] if wrong else []
    paragraphs = (_table(outcome, reference), *details, "\n".join(outcome.notes))
    is_empty = not outcome.runs and not outcome.not_run
    verdict = _NOTHING_COMPARED if is_empty else _VERDICTS[outcome.verdict]
    return "\n\n".join([*filter(None, paragraphs), verdict])


def _table(outcome: Outcome, reference: tuple[str, int] | None) -> str:
    cells: list[Run | NotRun] = [*outcome.runs, *outcome.not_run]
    places = [*filter(None, [reference]), *((cell.mode, cell.ranks) for cell in cells)]
    counts = sorted({ranks for _, ranks in places})
    modes = dict.fromkeys(mode for mode, _ in places)
    rows = [["", *(f"{count} rank{'s' * (count > 1)}" for count in counts)]]
    rows += [
        [mode, *(_cell(outcome, mode, count, reference) for count in counts)] for mode in modes
    ]
    return table(rows)


def _cell(outcome: Outcome, mode: str, ranks: int, reference: tuple[str, int] | None) -> str:
    for cell in outcome.not_run:
        if (cell.mode, cell.ranks) == (mode, ranks):
            return f"not run: {cell.reason}"
    if not (runs := [run for run in outcome.runs if (run.mode, run.ranks) == (mode, ranks)]):
        return "reference" if (mode, ranks) == reference else "-"
    if wrong := [run for run in runs if not run.agrees]:
        return f"DIFFERS {max(run.relative_error for run in wrong):.1e}"
    if (mode, ranks) == reference:
        return "reference"
    if any(map(missed_capture, runs)):
        return "NOT CAPTURED"
    return f"agrees {max(run.relative_error for run in runs):.1e}"


def _narrowed(wrong: list[Run]) -> str:
    return (
        f"wrong modes: {_listed(run.mode for run in wrong)}; "
        f"rank counts: {_listed(run.ranks for run in wrong)}; "
        f"calls: {_listed(run.call for run in wrong)}"
    )


def _described(run: Run) -> str:
    facts = [
        f"{run.tensor} is off by {run.relative_error:.1e} (allowed: {run.tolerance:.1e}) "
        f"on rank{'s' * (len(run.wrong_ranks) > 1)} {_listed(run.wrong_ranks)}"
    ]
    if run.varies is not None:
        facts.append("it varies from run to run, like a race" if run.varies else "it repeats")
    if run.first_divergence is not None:
        facts.append(f"first divergence: {run.first_divergence}")
    return f"  {run.mode} at {run.ranks}, {run.step}, {run.call} call: {'; '.join(facts)}"


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, dict.fromkeys(items)))
