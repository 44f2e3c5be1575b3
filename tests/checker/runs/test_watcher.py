"""What the watcher makes of the ranks' records, with no rank running."""

from types import SimpleNamespace

import pytest

from graphfence.checker.analysis.calls import Call, Ended, Stuck
from graphfence.checker.analysis.findings import Location
from graphfence.checker.report.merge import merge
from graphfence.checker.report.text import render_text
from graphfence.checker.runs import watcher as watching
from graphfence.checker.runs.channel import Inbox, Outbox
from graphfence.checker.runs.folder import Folder
from graphfence.checker.runs.settings import Settings, Waits

LINES = {"grads": 1, "loss": 2, "stop": 3}


def calls(rank, ranks, names):
    for token, name in enumerate(names):
        form, location = "barrier" if name == "stop" else "sum", Location("a.py", LINES[name], name)
        yield (
            rank,
            Call(token, "0@0/gloo", tuple(range(ranks)), form, form, form, location, "", token),
        )


def watched(*programs, last=(), **settings):
    ranks = len(programs)
    records = [call for rank, names in enumerate(programs) for call in calls(rank, ranks, names)]
    unread = iter([*records, *last])
    return watching.Watcher(SimpleNamespace(ranks=ranks, poll=lambda: unread), Settings(**settings))


def report(watcher, **settings):
    watcher.conclude()
    return Settings(**settings).judge(merge(watcher.parts([]), 2))


def test_a_mismatch_shows_the_ranks_side_by_side_from_where_they_part():
    usual = ["grads", "loss"] * 4 + ["stop"]
    skips = ["grads", "loss"] * 3 + ["loss", "stop"]
    lines = render_text(report(watched(usual, skips, usual))).splitlines()
    assert [line.strip() for line in lines if " | " in line] == [
        "ranks 0, 2       | rank 1",
        "6. sum at a.py:2 | 6. sum at a.py:2",
        "7. sum at a.py:1 | 7. sum at a.py:2",
        "8. sum at a.py:2 | 8. barrier at a.py:3",
    ]


def test_ranks_that_parted_long_before_show_that_and_the_fault():
    (fault,) = report(watched(["grads"] * 51, ["grads"] + ["loss"] * 49 + ["stop"])).findings
    numbers = [row.partition(" ")[0] for row in fault.history[1].rows]
    assert numbers == ["1.", "2.", "3.", "...", "49.", "50.", "51."]


def test_a_deadlock_shows_what_the_absent_rank_did_last():
    (fault,) = report(watched(["loss", "grads"], ["loss"], last=[(1, Ended())])).findings
    assert (fault.rule, fault.history[1].rows) == ("deadlock", ("1. sum at a.py:2", "2. nothing"))


def test_a_known_mismatch_hides_no_later_one():
    known = (report(watched(["grads"], ["stop"])).findings[0].fingerprint,)
    assert report(watched(["grads"], ["stop"], known=known), known=known).verdict == "clean"
    judged = report(watched(["grads", "loss"], ["stop", "stop"], known=known), known=known)
    assert (judged.known, judged.findings[0].sites[0].location.source) == (1, "loss")


@pytest.mark.parametrize("other", [["stop"], []])
def test_ranks_that_hang_after_an_ignored_fault_are_stopped_with_no_verdict(other):
    ignored = ("rank-mismatch", "deadlock")
    last = [(0, Stuck(((0,),))), (1, Ended())]
    watcher = watched(["grads"], other, last=last, ignored=ignored, waits=Waits(hang=0))
    assert [watcher.poll(), watcher.poll()] == [False, True]
    judged = report(watcher, ignored=ignored)
    assert judged.verdict == "incomplete" and "hung" in judged.incomplete[0]


def test_calls_keep_their_places_when_there_are_more_than_the_channel_remembers(tmp_path):
    folder = Folder(str(tmp_path))
    outbox, inbox = Outbox(folder, 0), Inbox(folder, 1)
    ((_, call),) = calls(0, 1, ["loss"])
    sent = [call._replace(location=Location("a.py", line)) for line in range(2100)]
    for each in (*sent, *sent[:50]):
        outbox.publish(each)
    received = [record for _ in range(3) for _, record in inbox.poll()]
    assert received == [*sent, *sent[:50]]
    assert len(list(tmp_path.iterdir())) == 1
