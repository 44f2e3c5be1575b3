"""The file of known findings: a version, then a sorted line for each, ending in its fingerprint."""

import re
from collections.abc import Mapping
from pathlib import Path

from graphfence.checker.analysis.outcome import Report
from graphfence.checker.report.fingerprints import statements
from graphfence.errors import InputError

VERSION = 1
_HEADER = re.compile(r"# graphfence baseline, version (\d+)")
_ENTRY = re.compile(r"[a-z-]+ .*\[([0-9a-f]{16}(?:-\d+)?)\](?:\s+#.*)?")


def entries_of(report: Report) -> dict[str, str]:
    """The lines, by fingerprint."""
    return {
        f.fingerprint: " ".join(f"{f.rule} {' | '.join(statements(f))} [{f.fingerprint}]".split())
        for f in report.findings + report.warnings
    }


def render_baseline(entries: Mapping[str, str]) -> str:
    lines = [f"# graphfence baseline, version {VERSION}", *sorted(entries.values()), ""]
    return "\n".join(lines).encode(errors="replace").decode()


def read_baseline(path: Path) -> dict[str, str]:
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
    if header[1] != str(VERSION):
        raise InputError(
            f"the baseline {path} has version {header[1]}, and this graphfence reads version "
            f"{VERSION}: use a newer graphfence"
        )
    entries = {}
    for number, line in enumerate(lines, 1):
        if entry := _ENTRY.fullmatch(line):
            entries[entry[1]] = line
        elif line and not line.startswith("#"):
            raise InputError(
                f"line {number} of the baseline {path} is no finding with its [fingerprint]: "
                f"{line[:60]!r}"
            )
    return entries
