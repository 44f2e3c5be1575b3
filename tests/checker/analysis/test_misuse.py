"""The rules on buffers, copies, turns and replicas, each against a plain statement of it."""

from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphfence.checker.analysis import buffers
from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.calls import Call, Made, Replicas, Stepped
from graphfence.checker.analysis.detector import Detector
from graphfence.checker.analysis.findings import Location, Site
from graphfence.checker.analysis.matching import Matcher
from graphfence.checker.analysis.regions import Region

HERE = Location("run", 1)
SITE = Site("launch", HERE, 0, "main", 0.0)


def use(space, start, size, writes, location=HERE):
    return ev.Use(space, 0, 64, Region(start, start + size, size), writes, "x", location)


def launch(name, *uses, thread="main", token=1, **fields):
    return ev.Launch(thread, None, token, name, uses, HERE, None, "nothing", **fields)


places = st.tuples(st.integers(0, 1), st.integers(0, 8))


@given(places, st.lists(places, min_size=2, max_size=4), st.integers(0, 3))
def test_a_gather_overlaps_unless_its_input_is_exactly_its_own_output(source, outputs, rank):
    rank %= len(outputs)
    uses = [use(*source, 2, False), *(use(*output, 2, True) for output in outputs)]
    distinct = outputs + [source] * (source != outputs[rank])
    cells = [(space, start + offset) for space, start in distinct for offset in range(2)]
    finding = buffers.overlap(launch("all_gather", *uses), rank, len(outputs), SITE)
    assert (finding is not None) == (len(set(cells)) < len(cells))


@given(st.integers(0, 20), st.integers(0, 3), st.booleans())
def test_a_part_in_one_buffer_is_the_ranks_own_or_outside_the_whole(start, rank, gathers):
    part, whole = use(0, start, 2, not gathers), use(0, 6, 8, gathers)
    name = "all_gather_into_tensor" if gathers else "reduce_scatter_tensor"
    uses = (part, whole) if gathers else (whole, part)
    is_legal = start == 6 + 2 * rank or start <= 4 or start >= 14
    assert (buffers.overlap(launch(name, *uses), rank, 4, SITE) is None) == is_legal


afterwards = st.lists(st.sampled_from(["read copy", "read original", "drop"]), unique=True)


@given(st.lists(st.lists(afterwards, min_size=1, max_size=2), min_size=1, max_size=3))
def test_a_result_is_lost_if_no_rank_ever_reads_it_and_one_goes_on_with_the_original(ranks):
    matcher, is_read, is_missed = Matcher(), False, False
    for rank, rounds in enumerate(ranks):
        detector = Detector(rank, publish=lambda record, rank=rank: matcher.add(rank, record))
        for number, actions in enumerate(rounds):
            copy, original = use(2 * number, 0, 4, True), use(2 * number + 1, 0, 4, False)
            detector.feed(ev.Copied("clone", copy, (original.allocation,)))
            detector.feed(launch("all_reduce", copy))
            for index, action in enumerate(actions):
                if action == "drop":
                    detector.feed(ev.Deallocate(copy.space, 0))
                elif action == "read original":
                    detector.feed(ev.Op("main", None, "sum", (original,)))
                    is_missed = True
                elif "drop" not in actions[:index]:
                    detector.feed(ev.Op("main", None, "sum", (copy._replace(writes=False),)))
                    is_read = True
        detector.results.finish(held=())
    assert bool(matcher.findings()) == (is_missed and not is_read)


turns = st.tuples(st.sampled_from("abc"), st.sampled_from(["launch", "give", "take"]))


@given(st.lists(turns, max_size=10), st.booleans())
def test_launches_are_unordered_unless_a_hand_off_joins_each_pair(steps, under_lock):
    detector, launches = Detector(0), []
    known = {name: set() for name in ("a", "b", "c", "signal")}
    for number, (thread, kind) in enumerate(steps):
        if kind == "give":
            detector.feed(ev.Release(thread, None, -1))
            known["signal"] |= known[thread]
        elif kind == "take":
            detector.feed(ev.Acquire(thread, None, -1))
            known[thread] |= known["signal"]
        else:
            lock = [ev.Acquire(thread, None, -2, True), ev.Release(thread, None, -2)] * under_lock
            event = launch("barrier", thread=thread, token=number, channel="0")
            for each in (*lock[:1], event, *lock[1:]):
                detector.feed(each)
            launches.append((number, set(known[thread])))
            known[thread].add(number)
    unordered = any(first not in past for (first, _), (_, past) in combinations(launches, 2))
    assert bool(detector.ledger.findings) == unordered


digests = st.tuples(st.integers(0, 1), st.integers(0, 1))


@given(st.lists(st.tuples(digests, digests), max_size=4), st.booleans(), st.booleans())
def test_drift_is_told_at_the_first_step_whose_difference_stays(steps, alike, in_turns):
    matcher = Matcher()
    for rank in range(2):
        matcher.add(rank, Replicas(0, ("gain",), ((f"{rank * (not alike)}",),), (None,), 0.0))
    records = [
        (rank, Stepped(0, step, (after,), (later,), SITE))
        for step, pair in enumerate(steps, 1)
        for rank, (after, later) in enumerate(pair)
    ]
    for rank, record in records if in_turns else sorted(records, key=lambda each: -each[0]):
        matcher.add(rank, record)
    apart = [n for n, (a, b) in enumerate(steps, 1) if alike and a[0] != b[0] and a[1] != b[1]]
    assert [int(finding.message.split()[-1]) for finding in matcher.findings()] == apart[:1]


def call(name, **terms):
    form = f"{name}{terms}"
    return Call(1, "1", (0, 1), name, form, form, HERE, "main", 0.0, terms=tuple(terms.items()))


@pytest.mark.parametrize(
    ("term", "word"),
    [("shape", "shape"), ("dtype", "cast"), ("reduction", "reduction"), ("root", "root")],
)
def test_the_help_for_a_mismatch_speaks_of_what_differs(term, word):
    matcher = Matcher()
    for rank in range(2):
        matcher.add(rank, call("reduce", **{"shape": str(rank), term: str(rank)}))
    assert word in matcher.mismatch().help and "order" not in matcher.mismatch().help


@given(st.lists(st.sampled_from(["[0]", "[1]"]), max_size=3), st.data())
def test_groups_mismatch_only_where_two_ranks_make_different_ones_at_a_turn(first, data):
    second, matcher = data.draw(st.lists(st.sampled_from(["[0]", "[1]"]), max_size=3)), Matcher()
    for rank, groups in enumerate((first, second)):
        for turn, members in enumerate(groups):
            made = call("new_group", members=members)._replace(group=str(turn))
            matcher.add(rank, Made("0@0", made))
    assert bool(matcher.mismatch()) == any(a != b for a, b in zip(first, second, strict=False))
