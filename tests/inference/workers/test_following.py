"""Rank 0 and its followers run the same commands, and run each to its end."""

import signal
from unittest import mock

import pytest
import torch.distributed as dist

from graphfence import GraphfenceError
from graphfence.distributed.group import Group
from graphfence.distributed.launch import peers
from graphfence.inference.runtime.job import Place
from graphfence.inference.scheduling.plan import Admission, Chunk, Plan
from graphfence.inference.scheduling.request import Sampling
from graphfence.inference.workers.commands import Collect, Grow, Launch, WarmUp
from graphfence.inference.workers.following import Leading, follow_commands


def rank_on(store):
    return mock.Mock(place=Place(Group(0, 2), None, store=store))


def test_a_follower_gets_a_plan_that_is_larger_than_a_store_takes_at_once(monkeypatch):
    monkeypatch.setattr(peers, "PART_BYTES", 50)
    store, sampling = dist.HashStore(), Sampling(0.7, logit_bias=((3, -float("inf")),))
    plan = Plan((Admission(1, 2, sampling),), ((1, 0, 4),), (2,), (Chunk(1, 0, (5, 6), True),))
    leading, follower = Leading(rank_on(store)), rank_on(store)
    shared = [Grow(3, least=2), WarmUp(), Launch(plan)]
    for command in (*shared, Collect()):
        leading.run(command)
    leading.close()
    with mock.patch("signal.signal"):
        follow_commands(follower)
    assert follower.run.call_args_list == list(map(mock.call, shared))


def test_ctrl_c_waits_for_the_end_of_a_launch():
    local, ended = rank_on(dist.HashStore()), []
    local.run.side_effect = lambda _: (signal.raise_signal(signal.SIGINT), ended.append(True))
    leading = Leading(local)
    with pytest.raises(KeyboardInterrupt):
        leading.run(Launch(Plan()))
    local.run.side_effect = None
    assert ended and leading.run(Grow(1)) is local.run.return_value


def test_nothing_runs_after_a_launch_that_failed_half_way():
    local = rank_on(dist.HashStore())
    local.run.side_effect = [MemoryError, None]
    leading = Leading(local)
    with pytest.raises(MemoryError):
        leading.run(Launch(Plan()))
    with pytest.raises(GraphfenceError, match="out of step"):
        leading.run(Launch(Plan()))
