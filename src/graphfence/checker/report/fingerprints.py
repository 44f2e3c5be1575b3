"""A name for a finding that outlasts moved lines, another checkout and another rank count.

Baselines store these, so what goes into one must not change.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from graphfence.checker.analysis.findings import Finding, Site
from graphfence.checker.analysis.phrases import installed_as

_ROOT_MARKS = (".git", "pyproject.toml", "setup.py")
_COMMENT = re.compile(r"\s+#[^\"']*$")


def with_fingerprints(findings: Sequence[Finding]) -> list[Finding]:
    """Findings whose lines read alike are numbered from the top, so each has its own."""
    marks, taken = {}, Counter[str]()
    for finding in sorted(findings, key=_lines):
        mark = unnumbered(finding)
        taken[mark] += 1
        marks[id(finding)] = mark if taken[mark] == 1 else f"{mark}-{taken[mark]}"
    return [replace(finding, fingerprint=marks[id(finding)]) for finding in findings]


def unnumbered(finding: Finding) -> str:
    text = "\n".join([finding.rule, *statements(finding)])
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def statements(finding: Finding) -> list[str]:
    return sorted({_statement(site) for site in finding.parties})


def _statement(site: Site) -> str:
    origin = site.origin
    code = " ".join(_COMMENT.sub("", origin.source).split())
    return f"{_portable(origin.file)} in {origin.function}: {code or site.op}"


def _lines(finding: Finding) -> list[int]:
    return sorted(site.origin.line for site in finding.parties)


@lru_cache(maxsize=1024)
def _portable(file: str) -> str:
    """From the root of its project on, or failing that of its outermost package."""
    if installed := installed_as(file):
        return installed
    path = Path(file)
    if not path.is_absolute():
        return file
    roots = (up for up in path.parents if any((up / mark).exists() for mark in _ROOT_MARKS))
    outside = (up for up in path.parents if not (up / "__init__.py").exists())
    return path.relative_to(next(roots, None) or next(outside, path.anchor)).as_posix()
