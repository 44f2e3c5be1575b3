"""The result of checking a job: every rank's findings in one report."""

from dataclasses import dataclass
from typing import Literal

from graphfence.checker.analysis.findings import Finding, Span

# What a rank notes under --replicas if it took no step. Merging drops it if another rank did.
NO_STEPS = "that no replica drifted, since no optimizer took a step"


@dataclass(frozen=True, slots=True)
class Coverage:
    """How much was seen, summed over ranks, what could not be seen, and what was assumed.

    `optimizer_steps` counts the checked steps of jobs with several ranks, and `uncompared` names
    the parameters that were not compared across ranks after them.
    """

    collectives: int = 0
    ops: int = 0
    kernels: int = 0
    compiled_graphs: int = 0
    cuda_graphs: int = 0
    replays: int = 0
    streams: int = 0
    unseen: tuple[str, ...] = ()
    trusted: tuple[str, ...] = ()
    optimizer_steps: int = 0
    uncompared: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Report:
    """The findings and coverage of one rank, or of a whole run once the parts are merged.

    `incomplete` has the reasons why an absence of findings would prove nothing. `timeline` has each
    rank's first and latest spans, and those of its findings. `notes` are printed above the verdict.
    `known` counts the findings that a baseline took out. `jobs` counts the default groups, and
    `ranks` is the size of the largest.

    A single rank's report has its warnings among its `findings`, and merging separates them.
    """

    ranks: int
    findings: tuple[Finding, ...] = ()
    coverage: Coverage = Coverage()
    timeline: tuple[Span, ...] = ()
    incomplete: tuple[str, ...] = ()
    silenced: int = 0
    notes: tuple[str, ...] = ()
    warnings: tuple[Finding, ...] = ()
    strict: bool = False
    known: int = 0
    jobs: int = 0

    @property
    def verdict(self) -> Literal["clean", "findings", "incomplete"]:
        if self.findings or (self.strict and self.warnings):
            return "findings"
        return "incomplete" if self.incomplete else "clean"

    @property
    def exit_code(self) -> int:
        return {"clean": 0, "findings": 1, "incomplete": 3}[self.verdict]
