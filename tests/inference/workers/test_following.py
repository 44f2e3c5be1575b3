"""Rank 0 and its followers make the same calls, whole."""

import signal
from unittest import mock

import pytest
import torch.distributed as dist

from graphfence import GraphfenceError
from graphfence.distributed.launch import mail
from graphfence.inference.scheduling.plan import Admission, Chunk, Plan
from graphfence.inference.scheduling.request import Sampling
from graphfence.inference.workers.following import Leading, follow_calls


def rank_on(store):
    return mock.Mock(place=mock.Mock(store=store))


def test_a_follower_gets_a_plan_that_is_larger_than_a_store_takes_at_once(monkeypatch):
    monkeypatch.setattr(mail, "PART_BYTES", 50)
    store, sampling = dist.HashStore(), Sampling(0.7, logit_bias=((3, -float("inf")),))
    plan = Plan((Admission(1, 2, sampling),), ((1, 0, 4),), (2,), (Chunk(1, 0, (5, 6), True),))
    leading, follower = Leading(rank_on(store)), rank_on(store)
    leading.launch(plan)
    leading.close()
    with mock.patch("signal.signal"):
        follow_calls(follower)
    follower.launch.assert_called_once_with(plan)


def test_ctrl_c_waits_for_the_end_of_a_launch():
    local, ended = rank_on(dist.HashStore()), []
    local.launch.side_effect = lambda _: (signal.raise_signal(signal.SIGINT), ended.append(True))
    leading = Leading(local)
    with pytest.raises(KeyboardInterrupt):
        leading.launch(Plan())
    assert ended and leading.grow(1) is local.grow.return_value


def test_nothing_runs_after_a_launch_that_failed_half_way():
    local = rank_on(dist.HashStore())
    local.launch.side_effect = [MemoryError, None]
    leading = Leading(local)
    with pytest.raises(MemoryError):
        leading.launch(Plan())
    with pytest.raises(GraphfenceError, match="out of step"):
        leading.launch(Plan())
