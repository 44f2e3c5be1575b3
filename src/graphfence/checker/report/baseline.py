"""The file of known findings: a version, then one sorted line for each, ending in its key."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from graphfence.checker.analysis.findings import Finding
from graphfence.checker.analysis.outcome import Report
from graphfence.checker.analysis.phrases import installed_as
from graphfence.checker.report.fingerprints import fingerprint_of, statements, without_own_code
from graphfence.errors import InputError

VERSION = 2
_HEADER = re.compile(r"# graphfence baseline, version (\d+)")
_ENTRY = re.compile(
    r"(?P<rule>[a-z-]+) (?P<statements>.*)"
    r"\[(?P<key>[0-9a-f]{16}(-\d+)?(/[0-9a-f]{8}(-\d+)?)?)\](?P<comment>\s+#.*)?"
)
_BETWEEN_STATEMENTS = re.compile(r" \| (?=[^|]+? in \S*: )")


@dataclass(frozen=True, slots=True)
class Baseline:
    """`entries` has the file's lines by their keys."""

    entries: Mapping[str, str] = field(default_factory=dict)
    version: int = VERSION


def entries_of(report: Report) -> dict[str, str]:
    """Returns the baseline's lines for this report, by their keys."""
    return {finding.entry: _line(finding) for finding in report.findings + report.warnings}


def render_baseline(entries: Mapping[str, str], version: int = VERSION) -> str:
    lines = [f"# graphfence baseline, version {version}", *sorted(entries.values()), ""]
    return "\n".join(lines).encode(errors="replace").decode()


def read_baseline(path: Path) -> Baseline:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(
            f"cannot read the baseline {path}: {error.strerror}. --write-baseline makes one"
        ) from None
    except UnicodeDecodeError:
        raise InputError(f"the baseline {path} is not UTF-8 text: save it as that") from None
    lines = [line.strip() for line in text.split("\n")]
    header = next(filter(None, map(_HEADER.fullmatch, lines)), None)
    if header is None:
        raise InputError(
            f"{path} is not a baseline: it has no line '# graphfence baseline, version {VERSION}'"
        )
    if header[1] not in ("1", "2"):
        raise InputError(
            f"the baseline {path} has version {header[1]}, and this graphfence reads versions 1 "
            f"to {VERSION}: use a newer graphfence"
        )
    entries: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        if entry := _ENTRY.fullmatch(line):
            key, line = _migrated(entry, entries) if header[1] == "1" else (entry["key"], line)
            entries[key] = line
        elif line and not line.startswith("#"):
            raise InputError(
                f"line {number} of the baseline {path} is no finding with its [fingerprint]: "
                f"{line[:60]!r}"
            )
    return Baseline(entries, version=int(header[1]))


def _line(finding: Finding) -> str:
    words = f"{finding.rule} {' | '.join(statements(finding))}"
    stacks = (stack for stack in finding.callers if len(stack) > 1)
    if callers := sorted({stack[1].source for stack in stacks if not installed_as(stack[1].file)}):
        words += f" (from {' | '.join(callers)})"
    return " ".join(f"{words} [{finding.entry}]".split())


def _migrated(entry: re.Match[str], taken: Mapping[str, str]) -> tuple[str, str]:
    """Version 1 hashed the paths and text of graphfence's own lines. This takes them out."""
    stored = _BETWEEN_STATEMENTS.split(entry["statements"].strip())
    if stored == (current := [*map(without_own_code, stored)]):
        return entry["key"], entry[0]
    current = sorted(set(current))
    name = fingerprint_of(entry["rule"], current)
    keys = (name if number == 1 else f"{name}-{number}" for number in count(1))
    key = next(key for key in keys if key not in taken)
    return key, f"{entry['rule']} {' | '.join(current)} [{key}]{entry['comment'] or ''}"
