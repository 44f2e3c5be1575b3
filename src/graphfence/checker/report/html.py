"""The report as one page, with no script and nothing to fetch."""

import linecache
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from graphfence.checker.analysis.blame import help_for
from graphfence.checker.analysis.findings import Frame, Location
from graphfence.checker.analysis.outcome import Report
from graphfence.checker.analysis.phrases import name_ranks, place
from graphfence.checker.report.html_timeline import lay_out
from graphfence.checker.report.text import closing_lines, headline

_CONTEXT_LINES = 1


def render_html(report: Report) -> str:
    jinja = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    page = jinja.from_string(files(__package__).joinpath("html_page.jinja").read_text("utf-8"))
    *coverage, verdict = closing_lines(report)
    text = page.render(
        report=report,
        verdict=verdict,
        coverage=coverage,
        timeline=lay_out(report),
        headline=headline,
        help_for=help_for,
        name_ranks=name_ranks,
        place=place,
        excerpt=_excerpt,
        link=_link,
    )
    # A path that is not UTF-8 holds surrogates, which no file can.
    return text.encode(errors="replace").decode()


def _excerpt(location: Location) -> list[tuple[int, str]]:
    """With its neighbours, unless the file here is not the one that the rank ran."""
    lines = dict(enumerate(linecache.getlines(location.file), 1))
    if not location.source or lines.get(location.line, "").strip() != location.source:
        return [(location.line, location.source)]
    near = range(location.line - _CONTEXT_LINES, location.line + _CONTEXT_LINES + 1)
    return [(number, lines[number].rstrip()) for number in near if number in lines]


def _link(location: Location | Frame) -> str:
    return Path(location.file).absolute().as_uri()
