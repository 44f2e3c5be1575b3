"""A frozen or stuck rank is named, and a slow one is left alone. Time is simulated."""

import pytest

from graphfence import InputError
from graphfence.distributed.launch.liveness import STARTING, Liveness, Status
from graphfence.distributed.launch.timeouts import Timeouts

LIMITS = Timeouts(heartbeat=10, step=100, load=1000)


def first_failure(*ranks, running=None):
    """Each rank is a function from the second to its status. Returns when and what was wrong."""
    liveness = Liveness(len(ranks), LIMITS)
    for second in range(1, 3000):
        statuses = [rank(second) for rank in ranks]
        if failure := liveness.observe(statuses, [running] * len(ranks), elapsed=1):
            return second, failure.partition(":")[0]
    return None


def alive(timeout, calls=5, collectives=50):
    return lambda second: Status(second, timeout, calls, collectives, 0)


def silent(timeout):
    return lambda second: Status(1, timeout, 5, 50, 0)


@pytest.mark.parametrize("timeout", ["", "step", "load"])
@pytest.mark.parametrize("running", [None, False])
def test_a_silent_rank_is_named_after_the_short_limit_whatever_it_was_doing(timeout, running):
    found = first_failure(alive(timeout), silent(timeout), alive(timeout), running=running)
    assert found == (12, "rank 1 stopped responding")


@pytest.mark.parametrize(
    ("ranks", "second", "words"),
    [
        ([alive("step"), alive("step", collectives=49)], 102, "rank 1 got stuck in a step"),
        ([alive("step", calls=4), alive("")], 102, "rank 0 got stuck in a step"),
        # As when a GPU hangs after every rank has launched the step.
        ([alive("step"), alive("")], 102, "ranks 0, 1 got stuck in a step"),
        ([alive("step"), alive("", collectives=49)], 1002, "rank 1 got stuck between steps"),
        ([alive(""), alive("load", 4)], 1002, "rank 1 got stuck while loading or compiling"),
        ([alive("load"), lambda _: STARTING], 1002, "rank 1 got stuck while loading or compiling"),
    ],
)
def test_of_ranks_that_live_and_make_no_progress_the_one_behind_is_named(ranks, second, words):
    assert first_failure(*ranks) == (second, words)


def test_a_rank_that_holds_the_gil_gets_the_long_limit_and_no_more():
    second, words = first_failure(silent(""), silent(""), running=True)
    assert second == 1012 and "got stuck" in words


def test_a_spawned_rank_that_freezes_before_its_first_heartbeat_is_named():
    found = first_failure(alive("load"), lambda _: STARTING, running=False)
    assert found == (11, "rank 1 stopped responding")


@pytest.mark.parametrize(
    "rank",
    [
        alive(""),
        lambda second: Status(second, "step", 5, second // 90, 0),
        lambda second: Status(second, "load", 0, 0, second // 900),
    ],
    ids=["idle", "a slow step", "a slow disk"],
)
def test_idle_and_slow_ranks_may_take_any_time(rank):
    assert first_failure(rank, rank) is None


@pytest.mark.parametrize("text", ["", "0", "-1", "nan", "inf", "5s"])
def test_a_limit_that_is_no_time_is_refused(monkeypatch, text):
    monkeypatch.setenv("GRAPHFENCE_STEP_TIMEOUT", text)
    with pytest.raises(InputError, match="GRAPHFENCE_STEP_TIMEOUT"):
        Timeouts.from_environment()
