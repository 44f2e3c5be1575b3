"""The rank that fails first is named, whatever its peers make of it."""

import pytest
from processes import ended

from graphfence import InputError, RankError
from graphfence.distributed.launch.ranks import Ranks

PROGRAM = """
# May be forked.
import ctypes, os, sys, time
from graphfence.distributed.launch.rank import lasting_imports, supervised
with supervised():
    with lasting_imports():
        import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 1:
        {fault}
    dist.all_reduce(torch.ones(4))
"""


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("sys.exit(0)", "it exited early with code 0"),
        ("dist.destroy_process_group(); time.sleep(1); sys.exit(0)", "it exited early with code 0"),
        ("ctypes.string_at(0)", "it was killed by SIGSEGV"),
        ("torch.empty(1 << 60, dtype=torch.uint8)", "RuntimeError: .*allocate memory"),
    ],
)
def test_a_fault_in_rank_1(fault, words):
    with Ranks(["-c", PROGRAM.format(fault=fault)], 2) as ranks:
        pids = ranks.pids
        with pytest.raises(RankError, match=f"rank 1 failed first: {words}"):
            ranks.wait()
    assert ended(pids)


def test_too_many_local_ranks():
    with pytest.raises(InputError, match="one host runs 1 to 64"):
        Ranks(["-c", ""], 65)


def test_a_default_gives_way_to_the_users_environment(monkeypatch, capfd):
    monkeypatch.setenv("FIRST", "theirs")
    program = "import os; print(os.environ['FIRST'], os.environ['SECOND'])"
    with Ranks(["-c", program], 1, defaults={"FIRST": "ours", "SECOND": "ours"}) as ranks:
        ranks.wait()
    assert capfd.readouterr().out == "theirs ours\n"
