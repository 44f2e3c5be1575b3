"""Merging the ranks' reports, and their text and JSON."""

from dataclasses import replace

from graphfence.checker.analysis.findings import Finding, Location, Site
from graphfence.checker.analysis.outcome import Coverage, Report
from graphfence.checker.report.fields import json_fields
from graphfence.checker.report.merge import merge
from graphfence.checker.report.text import render_text


def part(rank, count=1, read="y = x + 1"):
    sites = (
        Site("launch", Location("model.py", 9, "x = reduce(x)"), rank, "main", 0.0),
        Site("read", Location("model.py", 10, read, "fused_add"), rank, "main", 0.0),
    )
    finding = Finding("use-before-wait", (rank,), (count,), "it still owns x", sites, "wait")
    return Report(1, (finding,), Coverage(collectives=5, ops=600, unseen=("a pointer",)))


def test_one_cause_on_many_ranks_is_one_finding():
    report = merge([part(0, 5), part(1, 5), part(3, 4)], 4)
    assert render_text(report).splitlines() == [
        "use-before-wait on ranks 0-1, 3, up to 5 times each: it still owns x",
        "  launch  model.py:9   x = reduce(x)",
        "  read    model.py:10  y = x + 1    (in fused_add)",
        "  wait    never",
        "  help: wait",
        "",
        "seen on 4 ranks: 15 collectives, 1,800 ops",
        "not seen: a pointer",
        "graphfence: 1 finding",
    ]
    (finding,) = json_fields(report)["findings"]
    assert finding["ranks"] == [0, 1, 3]
    assert finding["sites"][1] == {
        "role": "read",
        "file": "model.py",
        "line": 10,
        "op": "read",
        "stack": [],
    }
    assert (report.verdict, report.exit_code) == ("findings", 1)


def test_a_silenced_finding_is_counted_and_leaves_the_run_clean():
    report = merge([part(0, read="x + 1  # graphfence: ignore[use-before-wait]")], 1)
    assert (report.verdict, report.exit_code) == ("clean", 0)
    assert render_text(report).endswith("graphfence: clean (1 silenced)")


def test_what_was_not_checked_is_never_clean():
    crashed = replace(part(0), findings=(), incomplete=("rank 1 died",))
    for parts in ([], [Report(1, coverage=Coverage(ops=9))], [crashed]):
        report = merge(parts, 2)
        assert (report.verdict, report.exit_code) == ("incomplete", 3)
