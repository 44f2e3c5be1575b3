"""The SARIF log. GRAPHFENCE_TEST_SARIF_SCHEMA names a copy of the standard's schema."""

import json
import os
from pathlib import Path

import pytest

from graphfence.checker.analysis.findings import UNKNOWN, Finding, Frame, Location, Site
from graphfence.checker.analysis.outcome import Coverage, Report
from graphfence.checker.report.merge import merge
from graphfence.checker.report.sarif import sarif_fields


@pytest.fixture
def log(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    (tmp_path / "tests").mkdir()
    monkeypatch.chdir(tmp_path / "tests")
    inside = Frame(f"{tmp_path}/.venv/lib/site-packages/lib/sync.py", 40, "reduce", "library")
    own = Frame(f"{tmp_path}/src/my módel.py", 7, "step")
    location = Location(own.file, own.line, stack=(inside, own, own, Frame("<string>", 0)))
    sites = (Site("launch", location, 0, "main", 0.0), Site("read", location, 0, "main", 0.0))
    findings = (
        Finding("use-before-wait", (0, 1), (2, 3), "owns {0}", sites, "wait", tests=("test_a",)),
        Finding("unordered-launch", (0,), (1,), "", (Site("launch", UNKNOWN, 0, "", 0.0),) * 2, ""),
    )
    part = Report(1, findings, Coverage(unseen=("a pointer",)), incomplete=("rank 1 died",))
    return sarif_fields(merge([part], 2))


def test_a_result_stands_on_a_line_of_the_repository(log):
    (run,) = log["runs"]
    finding, warning = run["results"]
    assert finding["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "src/my%20m%C3%B3del.py", "uriBaseId": "%SRCROOT%"},
        "region": {"startLine": 7},
    }
    assert (finding["level"], warning["level"], finding["occurrenceCount"]) == (
        "error",
        "warning",
        5,
    )
    assert "owns {{0}}" in finding["message"]["text"] and "test_a" in finding["message"]["text"]
    assert run["invocations"][0]["executionSuccessful"] is False


@pytest.mark.skipif("GRAPHFENCE_TEST_SARIF_SCHEMA" not in os.environ, reason="needs the schema")
def test_the_log_is_valid(log):
    import jsonschema

    schema = json.loads(Path(os.environ["GRAPHFENCE_TEST_SARIF_SCHEMA"]).read_text("utf-8"))
    for each in (log, sarif_fields(Report(2))):
        jsonschema.validate(each, schema, format_checker=jsonschema.FormatChecker())
