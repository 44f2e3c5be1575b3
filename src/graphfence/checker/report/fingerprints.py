"""Names for findings that survive moved lines, another checkout and another rank count.

Baselines store these, so what goes into one must not change. A finding's fingerprint names its
cause. Its baseline entry is the fingerprint, and for some rules a slash and a name for its variant.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from graphfence.checker.analysis.findings import Finding, Frame
from graphfence.checker.analysis.phrases import installed_as

_ROOT_MARKS = (".git", "pyproject.toml", "setup.py")
_COMMENT = re.compile(r"\s+#[^\"']*$")
_OWN_CODE = re.compile(r"(src/)?graphfence/")


def with_fingerprints(findings: Sequence[Finding]) -> list[Finding]:
    """Sets `fingerprint` and `entry`. Findings whose lines read alike are numbered from the top."""
    by_cause: dict[object, list[Finding]] = defaultdict(list)
    for finding in findings:
        by_cause[finding.cause].append(finding)
    # Followers are numbered last, so the others get the same numbers with and without a baseline.
    firsts = [min(variants, key=_position) for variants in by_cause.values()]
    fingerprints = _numbered(firsts, unnumbered)
    named = {}
    for first, variants in zip(firsts, by_cause.values(), strict=True):
        fingerprint, suffixes = fingerprints[id(first)], _numbered(variants, variant_suffix)
        for finding in variants:
            entry = fingerprint + suffixes[id(finding)]
            named[id(finding)] = replace(finding, fingerprint=fingerprint, entry=entry)
    return [named[id(finding)] for finding in findings]


def unnumbered(finding: Finding) -> str:
    return fingerprint_of(finding.rule, statements(finding))


def fingerprint_of(rule: str, statements: Iterable[str]) -> str:
    return _hashed([rule, *statements])[:16]


def variant_suffix(finding: Finding) -> str:
    """Returns an empty string for the rules that have no variants."""
    stacks = {"\n".join(dict.fromkeys(map(_statement, stack))) for stack in finding.callers}
    return f"/{_hashed([finding.aspect, *sorted(stacks)])[:8]}" if stacks else ""


def statements(finding: Finding) -> list[str]:
    return sorted({_statement(site.origin, site.op) for site in finding.parties})


def without_own_code(statement: str) -> str:
    """Any line of graphfence's own code reads the same, because that code changes by release."""
    return "graphfence" if _OWN_CODE.match(statement) else statement


def _numbered(findings: Iterable[Finding], name_of: Callable[[Finding], str]) -> dict[int, str]:
    names, taken = {}, Counter[str]()
    for finding in sorted(findings, key=_position):
        name = name_of(finding)
        taken[name] += 1
        names[id(finding)] = name if taken[name] == 1 else f"{name}-{taken[name]}"
    return names


def _hashed(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode(errors="replace")).hexdigest()


def _statement(frame: Frame, op: str = "") -> str:
    code = " ".join(_COMMENT.sub("", frame.source).split())
    return without_own_code(f"{_portable(frame.file)} in {frame.function}: {code or op}")


def _position(finding: Finding) -> tuple[object, ...]:
    lines = sorted(site.origin.line for site in finding.parties)
    callers = sorted([frame.line for frame in stack] for stack in finding.callers)
    return finding.follows, lines, callers


@lru_cache(maxsize=1024)
def _portable(file: str) -> str:
    """Returns the path from the root of the file's project, or else from its outermost package."""
    if installed := installed_as(file):
        return installed
    path = Path(file)
    if not path.is_absolute():
        return file
    roots = (up for up in path.parents if any((up / mark).exists() for mark in _ROOT_MARKS))
    outside = (up for up in path.parents if not (up / "__init__.py").exists())
    return path.relative_to(next(roots, None) or next(outside, path.anchor)).as_posix()
