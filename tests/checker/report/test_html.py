"""The page of `graphfence check --html`, in a real browser."""

from dataclasses import replace
from itertools import combinations
from pathlib import Path

import pytest
from checker.runs.judging import run_case
from rank_pool import on_ranks

from graphfence.checker.analysis.findings import Column, Finding, Frame, Location, Site, Span
from graphfence.checker.analysis.outcome import Coverage, Report
from graphfence.checker.report.html import render_html

CASE = Path(__file__).parents[2] / "cases" / "cpu" / "bucket_reuse_bad.py"
MARKUP = """"'></pre><img src=x onerror=alert(1)><script>alert(1)</script>&lt;{{ 7 * 7 }}"""


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, and holds that the page fetched nothing and logged no error."""
    page, path = browser.new_page(), tmp_path / "report.html"
    requests, messages = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))

    def open_page(report):
        path.write_text(render_html(report), "utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert (requests, messages) == ([path.as_uri()], [])


def race(location, start, rank=0, lane="MainThread"):
    sites = (
        Site("launch", location, rank, lane, start),
        Site("read", location, rank, lane, start + 0.25, location.within),
    )
    return Finding("use-before-wait", (rank,), (1,), location.source, sites, location.source)


def test_a_checked_run_shows_its_race_on_the_timeline_and_in_the_source(show):
    page = show(on_ranks(run_case, CASE)[0])
    assert page.locator("h1").inner_text() == "graphfence: 1 finding"
    assert page.locator(".rank").all_inner_texts() == ["rank 0", "rank 1"]

    write = page.locator(".mark", has_text="write")
    bar, mark = page.locator(".bar.blamed").bounding_box(), write.bounding_box()
    assert bar["x"] < mark["x"] < bar["x"] + bar["width"]
    write.click()
    line = page.locator(".site:target .hit")
    assert (
        line.inner_text() == CASE.read_text().splitlines()[int(line.get_attribute("data-line")) - 1]
    )
    assert line.inner_text().endswith("# fault")
    assert page.locator(".site:target .source").get_attribute("href") == CASE.as_uri()
    page.locator(".site:target .role").click()
    assert page.locator(".mark:target").inner_text() == "1 write"


def test_the_programs_text_stays_text(show):
    location = Location(f"javascript:{MARKUP}\udcff", 3, MARKUP, MARKUP)
    frame = Frame(location.file, 3, MARKUP, "library", MARKUP)
    location = replace(location, stack=(frame,), node=MARKUP, forward=frame)
    history = (Column((0,), (MARKUP,)),)
    report = Report(
        1,
        (replace(race(location, 1.0, lane=MARKUP), tests=(MARKUP,), history=history),),
        Coverage(unseen=(MARKUP,), trusted=(MARKUP,)),
        (Span(0, MARKUP, MARKUP, location, 1.0, None),),
        incomplete=(MARKUP,),
        notes=(MARKUP,),
    )
    page = show(report)
    assert page.locator("img, script, [onerror]").count() == 0
    for selector in (".hit", ".name", ".bar", ".note", ".stack code", ".history td"):
        assert page.locator(selector).first.text_content() == MARKUP
    assert MARKUP in page.locator(".bar").get_attribute("title")
    assert page.locator(".source").first.get_attribute("href").startswith("file:///")


def test_a_file_that_has_changed_since_the_run_is_not_quoted(show):
    page = show(Report(1, (race(Location(str(CASE), 5, "what the rank ran"), 1.0),)))
    assert page.locator(".line").all_inner_texts() == ["what the rank ran"] * 2


def test_spans_keep_their_order_and_do_not_cover_each_other(show):
    first = Span(0, "gloo", "a", Location("model.py", 1), 1.0, 3.0)
    spans = (
        first,
        replace(first, name="b", start=1.000001, end=2.0),
        replace(first, name="c", start=1.5, end=None),
        replace(first, name="d", start=900.0, end=900.0),
        replace(first, name="e", start=901.0, end=901.5, lane="cuda:0 default stream"),
    )
    page = show(Report(1, timeline=spans))
    assert page.locator(".name").all_inner_texts() == ["gloo", "cuda:0 default stream"]
    boxes = [bar.bounding_box() for bar in page.locator(".bar").all()]
    for left, right in combinations(boxes, 2):
        assert left["x"] < right["x"]
        assert left["x"] + left["width"] < right["x"] or abs(left["y"] - right["y"]) >= 20
    assert page.locator(".bar.open").inner_text() == "c"


def test_a_long_run_opens_at_its_first_finding(show):
    location = Location("model.py", 1, "step()")
    spans = [
        Span(rank, "gloo", "sum", location, n, n + 0.5) for rank in range(8) for n in range(300)
    ]
    page = show(Report(8, (race(location, 250.0, rank=7),), timeline=tuple(spans)))
    expect = pytest.importorskip("playwright.sync_api").expect
    expect(page.locator(".mark").first).to_be_in_viewport(timeout=60_000)


def test_a_warning_is_shown_after_the_findings(show):
    finding = race(Location("model.py", 1, "step()"), 1.0)
    page = show(Report(1, (finding,), warnings=(replace(finding, rule="unordered-launch"),)))
    assert page.locator("h1").inner_text() == "graphfence: 1 finding (1 warning)"
    assert page.locator(".warning h2").inner_text().startswith("2. warning: unordered-launch")


def test_a_run_in_which_nothing_was_seen_says_why(show):
    page = show(Report(2, incomplete=("rank 1 failed first",)))
    assert page.locator("h1").inner_text() == "graphfence: no verdict"
    assert "incomplete: rank 1 failed first" in page.locator("body").inner_text()
