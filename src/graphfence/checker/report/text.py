"""The report as a terminal shows it."""

from graphfence.checker.analysis.findings import Finding, Site
from graphfence.checker.analysis.outcome import Coverage, Report
from graphfence.checker.analysis.phrases import counted, name_ranks, place


def render_text(report: Report) -> str:
    closing = "\n".join(closing_lines(report))
    return "\n\n".join([*report.notes, *map(render_finding, report.findings), closing])


def closing_lines(report: Report) -> list[str]:
    """What was seen and what was not, then the verdict."""
    coverage = report.coverage
    return [
        f"seen on {counted(report.ranks, 'rank')}: {_seen(coverage)}",
        *(f"not seen: {what}" for what in coverage.unseen),
        *(f"taken on trust: {what}" for what in coverage.trusted),
        *(f"incomplete: {reason}" for reason in report.incomplete),
        _verdict(report),
    ]


def headline(finding: Finding) -> str:
    fewest, most = min(finding.counts), max(finding.counts)
    each = " each" * (len(finding.ranks) > 1)
    times = f", {'up to ' * (fewest < most)}{most:,} times{each}" if most > 1 else ""
    return f"{finding.rule} on {name_ranks(finding.ranks)}{times}: {finding.message}"


def render_finding(finding: Finding) -> str:
    rows = [(site.role, place(site.location), _statement(site)) for site in finding.sites]
    roles = {role for role, _, _ in rows}
    if finding.rule in ("use-before-wait", "write-in-flight") and "wait" not in roles:
        rows.append(("wait", "never", ""))
    role_width, place_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [
        f"  {role:{role_width}}  {where:{place_width}}  {statement}".rstrip()
        for role, where, statement in rows
    ]
    return "\n".join([headline(finding), *lines, f"  help: {finding.help}"])


def _statement(site: Site) -> str:
    within = site.location.within and f"in {site.location.within}"
    remarks = ", ".join(filter(None, (site.detail, within)))
    return f"{site.location.source}    {remarks and f'({remarks})'}"


def _seen(coverage: Coverage) -> str:
    always = {"collective": coverage.collectives, "op": coverage.ops}
    if_any = {
        "kernel": coverage.kernels,
        "compiled graph": coverage.compiled_graphs,
        "stream": coverage.streams,
        "CUDA graph": coverage.cuda_graphs,
        "replay": coverage.replays,
    }
    shown = always | {noun: count for noun, count in if_any.items() if count}
    return ", ".join(counted(count, noun) for noun, count in shown.items())


def _verdict(report: Report) -> str:
    silenced = f" ({report.silenced} silenced)" if report.silenced else ""
    words = {
        "clean": "clean",
        "findings": counted(len(report.findings), "finding"),
        "incomplete": "no verdict",
    }
    return f"graphfence: {words[report.verdict]}{silenced}"
