"""The report as a terminal shows it."""

from collections.abc import Sequence

from graphfence.checker.analysis.blame import help_for
from graphfence.checker.analysis.findings import WARNINGS, Finding, Frame, Location, Site
from graphfence.checker.analysis.outcome import Coverage, Report
from graphfence.checker.analysis.phrases import counted, name_ranks, place

# How many of each are shown. The JSON has all.
_LIBRARY_FRAMES, _CALLERS, _TESTS, _PARAMETERS = 5, 2, 3, 6
Row = tuple[str, str, str]


def render_text(report: Report) -> str:
    closing = "\n".join(closing_lines(report))
    findings = map(render_finding, report.warnings + report.findings)
    return "\n\n".join([*report.notes, *findings, closing])


def closing_lines(report: Report) -> list[str]:
    """What was seen and what was not, then the verdict."""
    coverage = report.coverage
    where = f"in {report.jobs:,} jobs, on up to" if report.jobs > 1 else "on"
    return [
        f"seen {where} {counted(report.ranks, 'rank')}: {_seen(coverage)}",
        *(f"not seen: {what}" for what in coverage.unseen),
        *_uncompared(coverage.uncompared),
        *(f"taken on trust: {what}" for what in coverage.trusted),
        *(f"incomplete: {reason}" for reason in report.incomplete),
        _verdict(report),
    ]


def headline(finding: Finding) -> str:
    fewest, most = min(finding.counts), max(finding.counts)
    each = " each" * (len(finding.ranks) > 1)
    times = f", {'up to ' * (fewest < most)}{most:,} times{each}" if most > 1 else ""
    warning = "warning: " * (finding.rule in WARNINGS)
    return f"{warning}{finding.rule} on {name_ranks(finding.ranks)}{times}: {finding.message}"


def render_finding(finding: Finding) -> str:
    rows: list[Row] = []
    callers: list[Frame] = []
    for site in finding.sites:
        rows += [(site.role, place(site.location), _statement(site)), *_inside(site)]
        # Sites that are reached the same way say so once.
        if (own := _callers(site.location)) != callers and site in finding.parties:
            rows += [("  from", place(frame), frame.source) for frame in own]
            callers = own
    roles = {site.role for site in finding.sites}
    if finding.rule in ("use-before-wait", "write-in-flight") and "wait" not in roles:
        rows.append(("wait", "never", ""))
    history = [(name_ranks(ranks), *calls) for ranks, calls in finding.history]
    lines = [
        *_aligned(rows),
        *(f"  {line}" for line in _aligned(list(zip(*history, strict=True)), " | ")),
        *(f"  test: {test}" for test in finding.tests[:_TESTS]),
        *[f"  test: and {len(finding.tests) - _TESTS} more"] * (len(finding.tests) > _TESTS),
    ]
    return "\n".join([headline(finding), *lines, f"  help: {help_for(finding)}"])


def _aligned(rows: Sequence[Sequence[str]], gap: str = "  ") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [f"  {gap.join(map(str.ljust, row, widths))}".rstrip() for row in rows]


def _statement(site: Site) -> str:
    location = site.location
    libraries = _libraries(location)
    within = location.within
    if libraries and within.endswith(f":{libraries[0].line}"):
        # That frame has a row of its own.
        within = ""
    # The user's line does not say what was done, where it only called a library or autograd.
    op = site.op if (libraries or location.node) and site.op not in f"{within}{site.detail}" else ""
    inside = within or location.node
    remarks = ", ".join(filter(None, (op, site.detail, inside and f"in {inside}")))
    return f"{location.source}    {remarks and f'({remarks})'}"


def _inside(site: Site) -> list[Row]:
    """Returns the rows for what ran below the site's line, outermost first."""
    location = site.location
    frames = _libraries(location)[: 1 if site.role == "wait" else _LIBRARY_FRAMES]
    rows = [("  in", place(frame), frame.source) for frame in reversed(frames)]
    if (forward := location.forward) and site.role != "wait":
        rows.append(("  forward", place(forward), f"{forward.source}    (made {location.node})"))
    return rows


def _libraries(location: Location) -> list[Frame]:
    """Returns the library frames below the user's line: no wrappers, and at most two per file."""
    frames: list[Frame] = []
    for frame in location.stack:
        if frame[:2] == (location.file, location.line):
            break
        if frames and "(*args" in frame.source.replace("self, ", ""):
            continue
        if frame.kind == "library" and sum(seen.file == frame.file for seen in frames) < 2:
            frames.append(frame)
    return frames


def _callers(location: Location) -> list[Frame]:
    """Returns the user's callers of the line, or the library's if no frame is the user's."""
    lines = {frame[:2]: frame for frame in location.stack if frame.kind != "base"}
    outside = list(lines.values())
    own = [frame for frame in outside if frame.kind == "user"]
    return own[1 : 1 + _CALLERS] if own else outside[1:_LIBRARY_FRAMES]


def _seen(coverage: Coverage) -> str:
    always = {"collective": coverage.collectives, "op": coverage.ops}
    if_any = {
        "kernel": coverage.kernels,
        "compiled graph": coverage.compiled_graphs,
        "stream": coverage.streams,
        "CUDA graph": coverage.cuda_graphs,
        "replay": coverage.replays,
        "optimizer step": coverage.optimizer_steps,
    }
    shown = always | {noun: count for noun, count in if_any.items() if count}
    return ", ".join(counted(count, noun) for noun, count in shown.items())


def _uncompared(names: Sequence[str]) -> list[str]:
    more = f" and {len(names) - _PARAMETERS:,} more" if len(names) > _PARAMETERS else ""
    listed = ", ".join(names[:_PARAMETERS]) + more
    return [f"not compared, as no other rank is known to hold a replica: {listed}"] if names else []


def _verdict(report: Report) -> str:
    warnings = counted(len(report.warnings), "warning") * bool(report.warnings)
    words = {
        "clean": "clean",
        "findings": counted(len(report.findings), "finding"),
        "incomplete": "no verdict",
    }
    verdict = words[report.verdict]
    if report.strict and warnings:
        verdict, warnings = f"{verdict} and {warnings}" if report.findings else warnings, ""
    known = f"{report.known:,} known" * bool(report.known)
    silenced = f"{report.silenced:,} silenced" * bool(report.silenced)
    aside = ", ".join(filter(None, (warnings, known, silenced)))
    return f"graphfence: {verdict}{aside and f' ({aside})'}"
