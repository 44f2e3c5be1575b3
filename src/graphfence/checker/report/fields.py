"""The report as the fields of the --json file."""

from dataclasses import asdict
from typing import Any

from graphfence.checker.analysis.blame import help_for
from graphfence.checker.analysis.findings import Finding, Frame, Site
from graphfence.checker.analysis.outcome import Report


def json_fields(report: Report) -> dict[str, Any]:
    return {
        "verdict": report.verdict,
        "coverage": asdict(report.coverage),
        "findings": [_finding(finding) for finding in report.findings],
        "warnings": [_finding(finding) for finding in report.warnings],
        "known": report.known,
        "incomplete": list(report.incomplete),
    }


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "rule": finding.rule,
        "ranks": list(finding.ranks),
        "message": finding.message,
        "sites": [_site(site) for site in finding.sites],
        "help": help_for(finding),
        "count": sum(finding.counts),
        "fingerprint": finding.fingerprint,
        "tests": list(finding.tests),
        "history": [{"ranks": list(ranks), "calls": list(rows)} for ranks, rows in finding.history],
    }


def _site(site: Site) -> dict[str, Any]:
    location = site.location
    fields = {
        "role": site.role,
        "file": location.file,
        "line": location.line,
        "op": site.op or site.role,
        "stack": [_frame(frame) for frame in location.stack],
    }
    if location.node:
        fields |= {"node": location.node, "forward": location.forward and _frame(location.forward)}
    return fields


def _frame(frame: Frame) -> dict[str, Any]:
    return {"file": frame.file, "line": frame.line, "function": frame.function}
