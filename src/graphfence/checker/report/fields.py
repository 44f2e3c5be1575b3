"""The report as the fields of the --json file."""

from dataclasses import asdict
from typing import Any

from graphfence.checker.analysis.findings import Finding
from graphfence.checker.analysis.outcome import Report


def json_fields(report: Report) -> dict[str, Any]:
    return {
        "verdict": report.verdict,
        "coverage": asdict(report.coverage),
        "findings": [_finding(finding) for finding in report.findings],
        "incomplete": list(report.incomplete),
    }


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "rule": finding.rule,
        "ranks": list(finding.ranks),
        "message": finding.message,
        "sites": [
            {"role": site.role, "file": site.location.file, "line": site.location.line}
            for site in finding.sites
        ],
        "help": finding.help,
    }
