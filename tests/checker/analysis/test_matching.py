"""The comparison of ranks, on records written by hand."""

from itertools import count

from graphfence.checker.analysis.calls import Call, Captured, Dropped, Ended, Left, Replayed, Stuck
from graphfence.checker.analysis.findings import Location
from graphfence.checker.analysis.matching import Matcher

tokens = count()


def call(name="all_reduce", group="0", members=(0, 1), form=None, source="", **fields):
    form = form or ("message" if name in ("send", "recv") else name)
    place = Location("train.py", 1, source)
    return Call(next(tokens), group, members, name, form, form, place, "main", 0.0, **fields)


def matched(*ranks):
    matcher = Matcher()
    for rank, records in enumerate(ranks):
        for record in records:
            matcher.add(rank, record)
    return matcher


def fault(*ranks):
    matcher = matched(*ranks)
    return matcher.mismatch() or matcher.deadlock() or matcher.unmatched()


def blocked_in(*calls):
    return [*calls, Stuck(((calls[-1].token,),))]


def test_a_rank_may_run_far_ahead_and_wait_for_a_slow_one():
    assert fault(blocked_in(call(), call(), call("barrier")), [call()]) is None


def test_the_first_disagreement_names_each_ranks_call():
    members = (0, 1, 2)
    ranks = [[call(members=members), call(name, members=members)] for name in ("a", "b", "a")]
    finding = fault(*ranks)
    assert (finding.rule, finding.ranks) == ("rank-mismatch", (0, 1, 2))
    assert [site.detail for site in finding.sites] == ["ranks 0, 2: a", "rank 1: b"]


def test_groups_are_counted_apart_and_may_be_launched_in_any_order():
    first = [call("a", "1"), call("b", "2"), Ended()]
    assert fault(first, [call("b", "2"), call("a", "1"), Ended()]) is None


def test_but_not_blocked_on_in_opposite_orders():
    finding = fault(blocked_in(call(group="1")), blocked_in(call(group="2")))
    assert (finding.rule, finding.ranks) == ("deadlock", (0, 1))


def test_a_cycle_of_three_is_a_deadlock_only_once_it_is_closed():
    ring = [blocked_in(call("send", members=(0, 1, 2), peer=(rank + 1) % 3)) for rank in range(3)]
    assert fault(*ring[:2], ring[2][:-1]) is None
    assert fault(*ring).rule == "deadlock"


def test_one_thread_that_can_be_freed_keeps_its_rank_alive():
    doomed, live = call(group="1"), call(group="2", members=(0, 2))
    first = [doomed, live, Stuck(((doomed.token,), (live.token,)))]
    assert fault(first, blocked_in(call(group="3")), []) is None


def test_a_stream_holds_one_groups_collective_behind_anothers():
    def on_one_stream(*groups):
        first = call(group=groups[0])
        return blocked_in(first, call(group=groups[1], after=(first.token,)))

    assert fault(on_one_stream("1", "2"), on_one_stream("1", "2")) is None
    assert fault(on_one_stream("1", "2"), on_one_stream("2", "1")).rule == "deadlock"


def test_a_peer_that_has_ended_or_left_never_comes_and_one_that_crashed_is_not_blamed():
    for farewell in (Ended(), Left("0")):
        assert "rank 1 ended without entering" in fault(blocked_in(call()), [farewell]).message
    assert fault(blocked_in(call()), [Left("0"), Ended("ValueError")]) is None


def test_a_launch_that_no_peer_answered_by_the_end_is_a_mismatch():
    assert fault([call("send", peer=1), Ended()], [Ended()]).rule == "rank-mismatch"


def test_an_all_to_all_is_compared_pair_by_pair():
    first = call("all_to_all", sends=(1, 3), recvs=(1, 0))
    assert fault([first], [call("all_to_all", sends=(0, 2), recvs=(3, 2))]) is None
    finding = fault([first], [call("all_to_all", sends=(0, 2), recvs=(4, 2))])
    assert finding.message == "rank 0 sends 3 elements to rank 1, which expects 4"


def test_a_replay_stands_for_the_calls_of_its_graph():
    replays = [Captured(7, (call("a"), call("b"))), Replayed(7, next(tokens))]
    assert fault(replays, [call("a"), call("b")]) is None
    assert fault(replays, [call("a"), call("a")]).rule == "rank-mismatch"


def test_a_silenced_mismatch_does_not_hide_the_next():
    ignore = "# graphfence: ignore[rank-mismatch]"
    matcher = matched([call("a", source=ignore), call("c")], [call("b"), call("d")])
    assert len(matcher.silenced) == 1
    assert "c on rank 0; d on rank 1" in matcher.mismatch().message


def test_ranks_that_hang_after_a_dropped_handle_are_blamed_on_it_and_others_go_on():
    sends, recvs = [call("send", peer=1) for _ in "ab"], [call("recv", peer=0) for _ in "ab"]
    receiver = [*blocked_in(*recvs), Dropped(recvs[0].token)]
    finding = matched(blocked_in(*sends), receiver).cancelled()
    assert (finding.rule, finding.ranks, finding.sites[0].op) == ("never-waited", (1,), "recv")
    assert matched(sends, receiver).cancelled() is None
    assert matched(blocked_in(*sends), blocked_in(*recvs)).cancelled() is None
    assert matched([*sends, Ended("KeyError")], receiver).cancelled() is None
