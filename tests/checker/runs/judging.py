"""Runs small programs under the checker on long-lived ranks, and holds the reports to account.

A racy program marks the line that its finding must point at with `# fault`.
"""

import functools
import inspect
import os
import runpy
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checker.runs.recordings import recording
from rank_pool import on_ranks

from graphfence.checker.report.text import render_text
from graphfence.checker.runs.checking import CheckError, checked_block
from graphfence.checker.runs.settings import Settings, Waits

CASES = Path(__file__).parents[2] / "cases"
# For programs that hang for good: they are stopped as soon as that is seen.
HASTY = Settings(waits=Waits(sample=0.05, stuck=0.1, confirm=0.2))


def finds(*rules, ranks=2, device="cpu", replicas=False):
    """Makes a test of a program, which must have one finding of these rules, or none if none."""

    def decorate(program):
        def test():
            file, name = inspect.getfile(program), program.__name__
            call = _run_program, file, name, device, replicas
            for report in on_ranks(*call, ranks=ranks, device=device):
                lines, first = inspect.getsourcelines(program)
                assert_judged(report, rules, file, _fault_lines(lines, first))

        test.program, test.rules = program, rules
        return pytest.mark.gpu(test) if device == "cuda" else test

    return decorate


def assert_judged(report, rules, file=None, faults=()):
    text = render_text(report)
    # These two faults may go on to crash the program.
    assert not report.incomplete or rules in [("crosses-capture",), ("free-in-flight",)], text
    assert len(report.findings + report.warnings) == (1 if rules else 0), text
    for finding in report.findings + report.warnings:
        assert finding.rule in rules, text
        lines = {site.location.line for site in finding.sites if site.location.file == str(file)}
        assert lines >= set(faults), text


def assert_case_judged(report, path, rules):
    across_ranks = {"rank-mismatch", "deadlock"}.issuperset(rules) and len(rules) > 1
    faults = () if across_ranks else _fault_lines(path.read_text().splitlines(), 1)
    assert_judged(report, rules, path, faults)


def report_of(program, name="", device="cpu", replicas=False):
    """On a rank: calls `program` under the checker, and returns the report of all ranks."""
    reports = []
    folder = os.environ.get("GRAPHFENCE_TEST_RECORDINGS")
    keeps = folder and name and dist.get_rank() == 0
    with recording(Path(folder, f"{name}.jsonl")) if keeps else nullcontext():
        try:
            with checked_block(reports.append, settings=Settings(replicas=replicas)):
                program()
        except CheckError as error:
            reports.append(error.report)
    if device == "cuda":
        torch.cuda.synchronize()
    return reports[0]


def judged_with(settings, program, *args):
    """On a rank: the report of `program(*args)` under these settings."""
    reports = []
    with checked_block(reports.append, settings=settings):
        program(*args)
    return reports[0]


def run_case(path):
    """On a rank: runs a case's file, with the rank's own process group in place of a new one."""
    with ExitStack() as stack:
        for name in ("init_process_group", "destroy_process_group"):
            stack.enter_context(mock.patch.object(dist, name))
        stack.callback(setattr, torch.cuda.Stream, "wait_stream", torch.cuda.Stream.wait_stream)
        stack.callback(torch.set_default_device, None)
        name = path.stem if dist.get_world_size() == 2 else ""
        return report_of(lambda: runpy.run_path(str(path)), name, path.parent.name, True)


@functools.cache
def _module(file):
    return runpy.run_path(file, run_name=Path(file).stem)


def _run_program(file, name, device, replicas):
    return report_of(_module(file)[name].program, name, device, replicas)


def _fault_lines(lines, first):
    return [number for number, line in enumerate(lines, first) if "# fault" in line]
