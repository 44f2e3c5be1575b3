"""`with graphfence.checking():`, the checker inside a program's own ranks."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from graphfence.checker.analysis.findings import WARNINGS, Finding
from graphfence.checker.analysis.outcome import Report
from graphfence.checker.analysis.phrases import place
from graphfence.checker.report.fields import json_fields
from graphfence.checker.report.text import render_finding, render_text
from graphfence.checker.runs.block import Block
from graphfence.checker.runs.observer import Observer
from graphfence.checker.runs.settings import DEFAULTS, Settings
from graphfence.checker.tracing.taps import is_tapped
from graphfence.errors import GraphfenceError


class CheckError(GraphfenceError):
    """A checked block had findings, or could not be judged. The message is the report.

    `verdict`, `findings` and `warnings` are as in the JSON of `graphfence check`.
    """

    def __init__(self, report: Report) -> None:
        super().__init__(render_text(report))
        fields = json_fields(report)
        self.verdict, self.findings = fields["verdict"], fields["findings"]
        self.warnings = fields["warnings"]
        self.exit_code = report.exit_code
        self.report = report

    def __reduce__(self) -> tuple[type, tuple[Report]]:
        return CheckError, (self.report,)


def checking(*, replicas: bool = False, strict: bool = False) -> AbstractContextManager[None]:
    """Checks the block, and raises a GraphfenceError at its end unless it was clean.

    Every rank has to enter the block, and the ranks leave it together with the same verdict. If
    they mismatch or deadlock and cannot leave it, the report is printed and the process exits with
    code 1. Inside `graphfence check` or another such block, the outer one does the reporting.

    Replicas are compared in each optimizer's first steps, and with `replicas` in all of them. With
    `strict`, a warning raises too.
    """
    return checked_block(settings=Settings(replicas, strict))


def _raise_unless_clean(report: Report) -> None:
    if report.verdict != "clean":
        raise CheckError(report)
    for finding in report.warnings:
        warnings.warn(f"graphfence: {render_finding(finding)}", stacklevel=4)
    for what in report.coverage.unseen:
        warnings.warn(f"graphfence has not seen {what}", stacklevel=4)


@contextmanager
def checked_block(
    on_report: Callable[[Report], None] = _raise_unless_clean,
    before_exit: Callable[[], None] = lambda: None,
    settings: Settings = DEFAULTS,
) -> Iterator[None]:
    """`on_report` runs at the end of the block; `before_exit`, if the process cannot get there."""
    if is_tapped():
        yield
        return

    def abandon(report: Report, is_first_rank: bool) -> None:
        before_exit()
        if is_first_rank:
            print(render_text(report), file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()

    with Block(abandon, settings) as block:
        observer = Observer(int(os.environ.get("RANK", "0")), block, settings, _announce)
        try:
            yield
        except Exception as error:
            observer.end(f"{type(error).__name__}: {error}")
            if (report := block.verdict()).findings:
                raise CheckError(report) from error
            raise
        except BaseException as error:
            observer.end(type(error).__name__)
            raise
        else:
            observer.end(goes_on=True)
        finally:
            observer.close()
        on_report(block.verdict())


def _announce(finding: Finding) -> None:
    """One line at once, in case the fault kills the process before the block ends."""
    if not finding.silenced and finding.rule not in WARNINGS:
        where = ", ".join(f"{site.role} {place(site.location)}" for site in finding.sites)
        print(f"graphfence: {finding.rule} on rank {finding.ranks[0]}: {where}", file=sys.stderr)
