"""Fingerprints, the baseline's file, and what it, --ignore and --strict make of a report."""

from dataclasses import replace

import pytest

from graphfence.checker.analysis.findings import Finding, Frame, Location, Site
from graphfence.checker.analysis.outcome import Coverage, Report
from graphfence.checker.report.baseline import entries_of, read_baseline, render_baseline
from graphfence.checker.report.fields import json_fields
from graphfence.checker.report.merge import merge
from graphfence.checker.report.text import render_text
from graphfence.checker.runs.settings import Settings
from graphfence.errors import InputError

# As version 1 stored it. The fingerprint is the start of the SHA-256 of the rule and the two
# statements, on three lines.
STORED = """\
# graphfence baseline, version 1
use-before-wait lib/sync.py in step: work = reduce(x) | lib/sync.py in step: y = x + 1 [872a457b0fd7b2e7]
"""  # noqa: E501
FILE = "/venv/lib/python3.11/site-packages/lib/sync.py"


def race(file=FILE, line=9, read="y = x + 1", ranks=(0, 1), rule="use-before-wait"):
    def site(role, line, source):
        frame = Frame(str(file), line, "step", "user", source)
        return Site(role, Location(frame.file, line, source, stack=(frame,)), 0, "main", 0.0)

    sites = (site("launch", line, "work = reduce(x)"), site("read", line + 1, read))
    return Finding(rule, ranks, (1,) * len(ranks), f"on {len(ranks)} ranks", sites, "wait")


def report(*findings):
    return merge([Report(1, findings, Coverage(collectives=1))], 2)


def mark(finding):
    return report(finding).findings[0].fingerprint


def with_baseline(text, folder):
    (folder / "known").write_text(text)
    baseline = read_baseline(folder / "known")
    return Settings(known=tuple(baseline.entries), baseline_version=baseline.version)


def test_a_stored_baseline_is_still_written_and_read(tmp_path):
    assert render_baseline(entries_of(report(race()))) == STORED.replace("version 1", "version 2")
    judged = with_baseline(STORED, tmp_path).judge(report(race()))
    assert (judged.exit_code, json_fields(judged)["known"]) == (0, 1)
    assert render_text(judged).endswith("graphfence: clean (1 known)")


@pytest.mark.parametrize("root", [".git", "pyproject.toml", "pkg/__init__.py"])
def test_a_fingerprint_outlasts_moved_lines_another_checkout_and_another_rank_count(root, tmp_path):
    for checkout in ("here", "far/away"):
        (tmp_path / checkout / "pkg").mkdir(parents=True)
        (tmp_path / checkout / root).touch()
    here = race(tmp_path / "here/pkg/train.py")
    away = race(tmp_path / "far/away/pkg/train.py", 70, "y =  x + 1  # why", (0, 1, 2, 3))
    assert mark(here) == mark(away)
    others = (
        race(tmp_path / "here/train.py"),
        race(tmp_path / "here/pkg/train.py", read="y = x + 2"),
        replace(here, rule="write-in-flight"),
    )
    assert len({mark(finding) for finding in (here, *others)}) == 4


def test_a_copy_of_a_known_fault_is_new():
    settings = Settings(known=tuple(entries_of(report(race()))))
    judged = settings.judge(report(race(line=50), race(line=20)))
    assert (judged.exit_code, judged.known) == (1, 1)
    assert [finding.sites[0].location.line for finding in judged.findings] == [50]


def test_a_known_fault_behind_a_librarys_wrapper_hides_no_other_behind_it():
    def forgotten(line, source):
        wrapper = Frame(
            FILE, 3, "all_reduce", "library", "return dist.all_reduce(x, async_op=flag)"
        )
        stack = wrapper, Frame("train.py", line, "step", "user", source)
        site = Site("launch", Location("train.py", line, source, stack=stack), 0, "main", 0.0)
        return Finding("never-waited", (0,), (1,), "", (site,), "keep the handle")

    old, new = forgotten(5, "lib.all_reduce(a, True)"), forgotten(9, "lib.all_reduce(b, True)")
    (finding,) = json_fields(Settings(known=(mark(old),)).judge(report(old, new)))["findings"]
    assert (finding["sites"][0]["line"], finding["help"]) == (9, "keep the handle")


def test_a_baseline_does_not_make_a_crashed_run_clean():
    crashed = replace(report(race()), incomplete=("rank 1 died",))
    assert Settings(known=(mark(race()),)).judge(crashed).exit_code == 3


def test_the_file_is_sorted_whatever_the_order_of_the_findings():
    findings = [race(line=30, read="z = x"), race(rule="deadlock"), race()]
    first, second = (render_baseline(entries_of(report(*f))) for f in (findings, findings[::-1]))
    assert first == second and first.splitlines() == sorted(first.splitlines())


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + STORED.replace("\n", "\r\n").encode(),
        STORED.rstrip().encode(),
        f"# ours\n\n{STORED.rstrip()}  # see ticket 12  \n\n".encode(),
    ],
)
def test_a_baseline_is_read_as_editors_save_it(saved, tmp_path):
    (tmp_path / "known").write_bytes(saved)
    assert list(read_baseline(tmp_path / "known").entries) == [mark(race())]


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (b"", "is not a baseline"),
        (STORED.encode("utf-16"), "not UTF-8"),
        (STORED.replace("version 1", "version 3").encode(), "has version 3"),
        (f"{STORED}<<<<<<< HEAD\n".encode(), "line 3 of the baseline"),
        (STORED[:-9].encode(), "line 2 of the baseline"),
    ],
)
def test_a_broken_baseline_is_refused(saved, words, tmp_path):
    (tmp_path / "known").write_bytes(saved)
    with pytest.raises(InputError, match=words):
        read_baseline(tmp_path / "known")


@pytest.mark.parametrize(
    ("settings", "code", "verdict"),
    [
        (Settings(), 0, "clean (1 warning)"),
        (Settings(strict=True), 1, "1 warning"),
        (Settings(strict=True, ignored=("unordered-launch",)), 0, "clean"),
    ],
)
def test_a_warning_fails_a_run_only_if_it_is_strict(settings, code, verdict):
    judged = settings.judge(report(race(rule="unordered-launch")))
    assert (judged.exit_code, json_fields(judged)["findings"]) == (code, [])
    assert len(json_fields(judged)["warnings"]) == ("warning" in verdict)
    assert render_text(judged).endswith(f"graphfence: {verdict}")


def test_an_entry_of_version_1_inside_graphfence_survives_a_change_of_its_code(tmp_path):
    stored = (
        "# graphfence baseline, version 1\n"
        "use-before-wait graphfence/parallel/layers.py in forward: y = a | b | "
        "lib/sync.py in step: y = x + 1 [0123456789abcdef]  # why\n"
    )
    moved = race("/venv/site-packages/graphfence/sharding/linear.py").sites[0]
    settings = with_baseline(stored, tmp_path)
    for read, known in (("y = x + 1", 1), ("y = x + 2", 0)):
        finding = race(read=read)
        finding = replace(finding, sites=(moved, finding.sites[1]))
        assert settings.judge(report(finding)).known == known


def test_drift_is_left_out_beside_a_race_that_may_cause_it_unless_that_race_is_known():
    def rules(**settings):
        both = report(race(), race(rule="replica-drift"))
        return [finding.rule for finding in Settings(**settings).judge(both).findings]

    assert rules() == ["use-before-wait"]
    assert rules(known=(mark(race()),)) == ["replica-drift"]
    assert rules(replicas=True) == ["use-before-wait", "replica-drift"]
