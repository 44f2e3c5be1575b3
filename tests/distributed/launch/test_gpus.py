"""Which GPU each rank takes, on stand-in hosts whose ranks are threads."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from graphfence.distributed.launch import gpus
from graphfence.distributed.launch.peers import Peers


@pytest.fixture
def seats(monkeypatch):
    """Takes each rank's host, visible GPUs and current device."""
    me = threading.local()
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("socket.gethostname", lambda: me.host)
    monkeypatch.setattr("torch.cuda.device_count", lambda: len(me.gpus))
    monkeypatch.setattr("torch.cuda.current_device", lambda: me.current)
    monkeypatch.setattr(
        "torch.cuda.get_device_properties", lambda index: SimpleNamespace(uuid=me.gpus[index])
    )

    def agree(*ranks):
        store = dist.HashStore()

        def one(rank):
            me.host, me.gpus, me.current = ranks[rank]
            return gpus.agree_on_gpu(Peers(rank, len(ranks), store))

        with ThreadPoolExecutor(len(ranks)) as pool:
            indices, shared = zip(*pool.map(one, range(len(ranks))), strict=True)
        assert len(set(shared)) == 1 and ("NCCL_HOSTID" in os.environ) == shared[0]
        return list(indices), shared[0]

    return agree


A, B = ("a", "pq", 0), ("b", "rs", 0)


@pytest.mark.parametrize(
    ("ranks", "indices", "shared"),
    [
        pytest.param([A, A, B, B], [0, 1, 0, 1], False, id="in blocks"),
        pytest.param([A, B, A, B], [0, 0, 1, 1], False, id="in turns"),
        pytest.param([("a", "p", 0), ("a", "q", 0)], [0, 0], False, id="a GPU for each task"),
        pytest.param([("a", "pq", 1), A], [1, 0], False, id="the program's own choice"),
        pytest.param([A, A, A], [0, 1, 0], True, id="too few"),
    ],
)
def test_with_no_local_rank(ranks, indices, shared, seats):
    assert seats(*ranks) == (indices, shared)


def test_a_local_rank_is_obeyed(seats):
    os.environ["LOCAL_RANK"] = "1"
    assert seats(A, B) == ([1, 1], False)


def test_a_rank_that_runs_a_model_alone_has_its_own_gpu_too(monkeypatch):
    monkeypatch.setattr(os, "environ", {"RANK": "5", "WORLD_SIZE": "8"})
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setattr("torch.cuda.current_device", lambda: 0)
    assert gpus.own_gpu() == 1
