"""The report as a SARIF 2.1.0 log, which code hosts show on the lines of a pull request."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from graphfence.checker.analysis.blame import help_for
from graphfence.checker.analysis.findings import WARNINGS, Finding, Frame, Site
from graphfence.checker.analysis.outcome import Report
from graphfence.checker.analysis.phrases import installed_as, place
from graphfence.checker.report.rules import DESCRIPTIONS
from graphfence.checker.report.text import headline

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_ROOT = "%SRCROOT%"


def sarif_fields(report: Report) -> dict[str, Any]:
    here = Path.cwd()
    root = next((up for up in (here, *here.parents) if (up / ".git").exists()), here)
    findings = report.findings + report.warnings
    rules = sorted({finding.rule for finding in findings})
    invocation = {
        "executionSuccessful": not report.incomplete,
        "toolExecutionNotifications": [
            *({"level": "error", "message": _text(why)} for why in report.incomplete),
            *(
                {"level": "note", "message": _text(f"not seen: {x}")}
                for x in report.coverage.unseen
            ),
        ],
    }
    run = {
        "tool": {"driver": {"name": "graphfence", "rules": [_rule(rule) for rule in rules]}},
        "invocations": [invocation],
        "originalUriBaseIds": {_ROOT: {"uri": root.as_uri().removesuffix("/") + "/"}},
        "results": [_result(finding, root, report.strict) for finding in findings],
    }
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _rule(name: str) -> dict[str, Any]:
    fault, effect, remedy = DESCRIPTIONS[name]
    silencing = f"To silence a finding, put `# graphfence: ignore[{name}]` on one of its lines."
    return {
        "id": name,
        "name": name.title().replace("-", ""),
        "shortDescription": {"text": fault},
        "fullDescription": {"text": f"{fault} {effect}"},
        "help": {"text": f"{remedy} {silencing}", "markdown": f"{remedy}\n\n{silencing}"},
        "defaultConfiguration": {"level": "warning" if name in WARNINGS else "error"},
        "properties": {"tags": ["correctness"]},
    }


def _result(finding: Finding, root: Path, strict: bool) -> dict[str, Any]:
    # A host shows one place: that of the access, if the repository has a line of it.
    frames = [frame for site in reversed(finding.parties) for frame in _frames(site)]
    main = next((frame for frame in frames if _is_inside(frame, root)), frames[0])
    sites = [f"{site.role}: {place(site.origin)}" for site in finding.sites]
    tests = [f"test: {test}" for test in finding.tests]
    digest, _, number = finding.fingerprint.partition("-")
    words = [headline(finding), *sites, *tests, f"help: {help_for(finding)}"]
    return {
        "ruleId": finding.rule,
        "level": "warning" if finding.rule in WARNINGS and not strict else "error",
        "message": _text("\n".join(words)),
        "locations": [_location(main, root)],
        "relatedLocations": [
            {"id": number, **_location(site.origin, root), "message": _text(site.role)}
            for number, site in enumerate(finding.sites, 1)
        ],
        "stacks": [
            {
                "message": _text(f"{number}. {site.role}"),
                "frames": [{"location": _location(frame, root)} for frame in site.location.stack],
            }
            for number, site in enumerate(finding.sites, 1)
        ],
        "partialFingerprints": {
            "graphfence/v1": finding.fingerprint,
            # GitHub matches alerts across commits by this key alone. Our fingerprint is a hash of
            # the lines' text, and unlike a hash of one line it tells two faults on it apart.
            "primaryLocationLineHash": f"{digest}:{number or 1}",
        },
        "occurrenceCount": sum(finding.counts),
    }


def _frames(site: Site) -> list[Frame]:
    return [Frame(site.location.file, site.location.line), *site.location.stack]


def _is_inside(frame: Frame, root: Path) -> bool:
    """A virtual environment in the checkout is no part of the repository."""
    return Path(frame.file).is_relative_to(root) and not installed_as(frame.file)


def _location(frame: Frame, root: Path) -> dict[str, Any]:
    path = Path(frame.file)
    if _is_inside(frame, root):
        artifact = {"uri": quote(os.fsencode(path.relative_to(root))), "uriBaseId": _ROOT}
    else:
        artifact = {"uri": path.as_uri() if path.is_absolute() else quote(os.fsencode(path))}
    region = {"region": {"startLine": frame.line}} if frame.line > 0 else {}
    return {"physicalLocation": {"artifactLocation": artifact, **region}}


def _text(text: str) -> dict[str, str]:
    """SARIF takes braces for placeholders, and a bracket before a parenthesis for a link."""
    return {"text": text.replace("{", "{{").replace("}", "}}").replace("](", "\\](")}
