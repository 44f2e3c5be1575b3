"""Ranks that talk through the job's store, and join on GPUs that are stand-ins."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from socket import create_server

import pytest
import torch.distributed as dist
from rank_pool import on_ranks

from graphfence import RankError
from graphfence.distributed.launch.peers import Peers, meet

# As under srun: no LOCAL_RANK, no agent, and a host that Gloo cannot use.
PROGRAM = """
import types, torch, torch.distributed as dist
from graphfence.inference.runtime.job import joined
from graphfence.inference.runtime.options import Options

taken = []
torch.cuda.device_count, torch.cuda.current_device = lambda: 2, lambda: 0
torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(uuid=index)
torch.cuda.set_device = taken.append
real_init, real_new = dist.init_process_group, dist.new_group
stand_in = lambda backend: {"nccl": "fake"}.get(backend, backend)
import torch.testing._internal.distributed.fake_pg
dist.init_process_group = lambda backend, **kw: real_init(stand_in(backend), **kw)
dist.new_group = lambda backend, **kw: real_new(backend=stand_in(backend), **kw)
for _ in range(2):
    with joined(Options("eager", "cuda", "bfloat16", "auto")) as place:
        print(place.device, place.store.add(f"mine/{place.group.rank}", 1))
print(taken)
"""


def gather_twice():
    first, second = meet(), meet()
    first.store.set("word", "first")
    own = bytes([dist.get_rank()]) * (9 << 20) * dist.get_rank()
    large = first.gather(own) == [b"", b"\1" * (9 << 20)]
    return large, second.gather(b"%d" % second.rank), second.store.check(["word"])


def test_meetings_are_apart_and_carry_more_than_a_store_s_largest_value():
    assert on_ranks(gather_twice) == [(True, [b"0", b"1"], False)] * 2


def test_gathers_leave_nothing_behind_in_the_store():
    store = dist.HashStore()

    def keys_after(turns):
        def gather(rank):
            return [Peers(rank, 3, store).gather(b"%d" % (rank + turn)) for turn in range(turns)]

        with ThreadPoolExecutor(3) as pool:
            expected = [[b"%d" % (rank + turn) for rank in range(3)] for turn in range(turns)]
            assert list(pool.map(gather, range(3))) == [expected] * 3
        return store.num_keys()

    assert keys_after(1) == keys_after(10)


def test_a_gather_names_the_rank_that_has_left_or_never_comes(monkeypatch):
    monkeypatch.setenv("GRAPHFENCE_LOAD_TIMEOUT", "0.01")
    store = dist.HashStore()
    Peers(1, 2, store).leave()
    with pytest.raises(RankError, match="rank 1 has closed"):
        Peers(0, 2, store).gather(b"")
    with pytest.raises(RankError, match="rank 1 has kept the others waiting"):
        Peers(0, 2, store).gather(b"")


def test_ranks_join_on_their_own_gpus_with_no_local_rank_and_no_gloo():
    with create_server(("127.0.0.1", 0)) as free:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    env = os.environ | address | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "no-such"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", PROGRAM], env=env | {"RANK": rank}, stdout=subprocess.PIPE
        )
        for rank in "01"
    ]
    try:
        printed = [rank.communicate(timeout=120)[0].decode() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert printed == [f"cuda:{r} 1\ncuda:{r} 1\n[{r}, {r}]\n" for r in range(2)]
