"""An outcome as text: the table of modes by rank counts, then what disagrees and where."""

from collections.abc import Iterable

from graphfence.parity.results import NotRun, Outcome, Run, missed_capture
from graphfence.tables import table

_VERDICTS = {
    "agree": "parity: every run agrees",
    "disagree": "parity: runs disagree",
    "incomplete": "parity: no verdict, because a mode did not run or did not capture",
}


def render(outcome: Outcome) -> str:
    wrong = [run for run in outcome.runs if not run.agrees]
    details = [_narrowed(wrong), *map(_described, wrong)] if wrong else []
    paragraphs = (_table(outcome), "\n".join(details), "\n".join(outcome.notes))
    return "\n\n".join([*filter(None, paragraphs), _VERDICTS[outcome.verdict]])


def _table(outcome: Outcome) -> str:
    cells: list[Run | NotRun] = [*outcome.runs, *outcome.not_run]
    counts = sorted({cell.ranks for cell in cells})
    modes = dict.fromkeys(cell.mode for cell in cells)
    rows = [["", *(f"{count} rank{'s' * (count > 1)}" for count in counts)]]
    rows += [[mode, *(_cell(outcome, mode, count) for count in counts)] for mode in modes]
    return table(rows)


def _cell(outcome: Outcome, mode: str, ranks: int) -> str:
    for cell in outcome.not_run:
        if (cell.mode, cell.ranks) == (mode, ranks):
            return f"not run: {cell.reason}"
    if not (runs := [run for run in outcome.runs if (run.mode, run.ranks) == (mode, ranks)]):
        return "-"
    if wrong := [run for run in runs if not run.agrees]:
        return f"DIFFERS {max(run.relative_error for run in wrong):.1e}"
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
