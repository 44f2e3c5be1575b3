"""`with graphfence.checking():` and the pytest fixture."""

import _thread
import subprocess
import sys
import threading
from textwrap import dedent

import pytest
import torch
import torch.distributed as dist
from rank_pool import on_ranks

import graphfence


def race_on_rank_one():
    x = torch.ones(8)
    with pytest.raises(graphfence.GraphfenceError) as raised, graphfence.checking():
        work = dist.all_reduce(x, async_op=True)
        with graphfence.checking():
            if dist.get_rank():
                x.sum()
        work.wait()
    return raised.value.verdict, raised.value.findings, str(raised.value)


def test_every_rank_raises_the_same_report_at_the_end_of_the_outer_block():
    first, second = on_ranks(race_on_rank_one)
    assert first == second
    verdict, (finding,), text = first
    assert (verdict, finding["rule"], finding["ranks"]) == ("findings", "use-before-wait", [1])
    assert "x.sum()" in text


def leave_in_each_way():
    def patched():
        owners = (torch.Tensor, dist.ProcessGroup, dist.Work, threading.Thread, _thread.LockType)
        return [dict(vars(owner)) for owner in owners], list(sys.meta_path)

    before = patched()
    with pytest.raises(ZeroDivisionError), graphfence.checking():
        dist.barrier()
        divmod(1, 0)
    with (
        pytest.raises(graphfence.GraphfenceError, match="nothing was checked"),
        graphfence.checking(),
    ):
        pass
    x = torch.ones(8)
    earlier = dist.all_reduce(x, async_op=True)
    with graphfence.checking():
        earlier.wait()
        dist.all_reduce(x)
    return x.tolist(), patched() == before


def test_a_block_passes_errors_on_and_leaves_no_patch_behind():
    assert on_ranks(leave_in_each_way) == [([4] * 8, True)] * 2


def test_the_fixture_fails_a_racy_test_and_ends_a_deadlocked_one(tmp_path):
    tests = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        x = torch.ones(8)

        def test_clean(graphfence_check):
            dist.all_reduce(x)

        def test_racy(graphfence_check):
            work = dist.all_reduce(x, async_op=True)
            x.sum()
            work.wait()

        def test_deadlocked(graphfence_check):
            dist.recv(x, 1 - dist.get_rank())
    """
    (tmp_path / "test_job.py").write_text(dedent(tests))
    command = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --local-addr"
    command += " 127.0.0.1 --rdzv-endpoint 127.0.0.1:0 --log-dir logs --redirects 3 -m pytest -v"
    ran = subprocess.run([sys.executable, *command.split()], cwd=tmp_path, capture_output=True)
    output = "".join(log.read_text() for log in tmp_path.glob("logs/*/*/0/std*.log"))
    assert ran.returncode == 1
    assert "test_clean PASSED" in output and "test_racy FAILED" in output
    assert "deadlock on ranks 0-1" in output and "test_job.py:15" in output
