"""`graphfence check --exec` on a project's tests, which start their ranks in every way."""

import json
import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest
from commands import run_in_process
from processes import ended

# Most ranks are forks of pytest, which cost no import.
PROJECT = """\
import multiprocessing, os, subprocess, sys, threading
import torch, torch.distributed as dist

def join(rank, path):
    dist.init_process_group("gloo", f"file://{path}", rank=int(rank), world_size=2)

def as_rank(rank, path, program):
    join(rank, path)
    program(int(rank), torch.ones(8))
    dist.destroy_process_group()

def side_by_side(folder, *programs):
    start = multiprocessing.get_context("fork").Process
    ranks = [
        start(target=as_rank, args=(rank, folder / f"store{job}", program))
        for job, program in enumerate(programs)
        for rank in range(2)
    ]
    [rank.start() for rank in ranks], [rank.join() for rank in ranks]

def correct(rank, x):
    dist.all_reduce(x)

def reads_early(rank, x):
    work = dist.all_reduce(x, async_op=True)
    x.sum()
    work.wait()

def writes_early(rank, x):
    work = dist.all_reduce(x, async_op=True)
    x.zero_()
    work.wait()

def receives_first(rank, x):
    def exchange():
        dist.recv(x, 1 - rank)
        dist.send(x, 1 - rank)
    helper = threading.Thread(target=exchange)
    helper.start()
    helper.join()

def skips_backward(rank, x):
    weight = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    loss = weight(x).sum()
    if rank == 0:
        loss.backward()

def test_alone(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    dist.destroy_process_group()

def test_stuck(tmp_path):
    side_by_side(tmp_path, receives_first, correct, skips_backward)

def test_spawned(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ".")
    torch.multiprocessing.spawn(as_rank, (tmp_path / "store", reads_early), nprocs=2)

def test_with_an_older_peer_and_its_own_environment(tmp_path):
    code = "import sys, test_project as t; t.as_rank(1, sys.argv[1], t.writes_early)"
    env = {"PYTHONPATH": ".", "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "store"], env=env):
        as_rank(0, tmp_path / "store", correct)

def test_opens_a_pool(tmp_path):
    global pool
    pool = multiprocessing.get_context("fork").Pool(2)
    pool.starmap(as_rank, [(rank, tmp_path / "store", correct) for rank in range(2)], 1)

def test_uses_the_pool(tmp_path):
    pool.starmap(as_rank, [(rank, tmp_path / "store", reads_early) for rank in range(2)], 1)

def test_closes_the_pool(tmp_path):
    pool.close(), pool.join()
    side_by_side(tmp_path, lambda rank, x: (correct(rank, x), divmod(1, rank)))

def test_fails():
    assert False
"""
LINES = PROJECT.splitlines()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "test_project.py").write_text(PROJECT)
    command = ["-m", "graphfence", "check", "--json", "report.json", "--exec", "pytest", "-q"]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PATH": path}
    ran = subprocess.run(
        [sys.executable, *command], cwd=folder, env=env, capture_output=True, text=True
    )
    return ran, json.loads((folder / "report.json").read_text())


def found_at(report, statement):
    (finding,) = (
        finding
        for finding in report["findings"]
        if any(LINES[site["line"] - 1].strip() == statement for site in finding["sites"])
    )
    return finding


def names(finding):
    return sorted(test.partition("::")[2] for test in finding["tests"])


def test_all_jobs_end_in_one_report_and_no_correct_one_is_blamed(project):
    ran, report = project
    assert (ran.returncode, len(report["findings"])) == (1, 4), ran.stdout
    assert "1 failed, 7 passed" in ran.stdout and "seen in 9 jobs, on up to 2 ranks" in ran.stdout
    assert report["incomplete"] == ["the command failed with exit code 1"]


def test_a_finding_names_each_test_that_hit_it_also_in_ranks_older_than_the_test(project):
    finding = found_at(project[1], "x.sum()")
    assert (finding["rule"], finding["ranks"], finding["count"]) == ("use-before-wait", [0, 1], 4)
    assert names(finding) == ["test_spawned", "test_uses_the_pool"]
    assert "  test: test_project.py::test_spawned\n" in project[0].stdout


def test_a_child_with_an_environment_of_its_own_is_checked(project):
    finding = found_at(project[1], "x.zero_()")
    assert finding["ranks"] == [1]
    assert names(finding) == ["test_with_an_older_peer_and_its_own_environment"]


def test_ranks_that_both_receive_first_are_a_deadlock_also_on_a_helper_thread(project):
    finding = found_at(project[1], "dist.recv(x, 1 - rank)")
    assert (finding["rule"], finding["ranks"]) == ("deadlock", [0, 1])
    assert len({site["line"] for site in finding["sites"]}) == 1
    assert names(finding) == ["test_stuck"]


def test_a_rank_that_skips_its_backward_pass_is_found_under_ddp(project):
    finding = found_at(project[1], "loss.backward()")
    assert finding["rule"] in ("deadlock", "rank-mismatch")
    assert LINES[finding["sites"][0]["line"] - 1].strip() == "loss.backward()"


def test_a_rank_that_fails_in_a_passing_test_is_named(project):
    (failure,) = (what for what in project[1]["coverage"]["unseen"] if "end of a job" in what)
    assert "rank 0 of test_project.py::test_closes_the_pool failed" in failure


def check(*arguments):
    code = run_in_process("check", "--json", "report.json", *arguments)
    return code, json.loads(Path("report.json").read_text())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return tmp_path


def test_a_process_without_torch_loads_nothing_of_ours_and_keeps_its_sitecustomize(
    folder, monkeypatch, capfd
):
    Path("sitecustomize.py").write_text("MARK = 'theirs'")
    monkeypatch.setenv("PYTHONPATH", str(folder))
    code = "import sys, sitecustomize; print(sitecustomize.MARK, sys.path, sorted(sys.modules))"
    unchecked = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert check("--exec", sys.executable, "-c", code)[0] == 3
    assert unchecked.startswith("theirs") and capfd.readouterr().out.startswith(unchecked)


def test_a_process_that_escapes_and_a_rank_that_dies_unnoticed_leave_no_verdict(folder):
    body = """
        import os, subprocess, sys
        code = "import time, torch; time.sleep(2)"
        escapes = subprocess.Popen([sys.executable, "-I", "-c", code])
        import torch, torch.distributed as dist
        if os.fork() == 0:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            dist.barrier()
            os.kill(os.getpid(), 9)
        os.wait(), escapes.wait()
    """
    code, report = check("--exec", sys.executable, "-c", dedent(body))
    died, escaped = sorted(report["incomplete"], reverse=True)
    assert (code, report["verdict"]) == (3, "incomplete")
    assert died.startswith("rank 0 of a job") and died.endswith("was killed")
    assert "-I -c import time, torch" in escaped and "unchecked" in escaped


def test_a_timeout_keeps_the_findings_says_where_the_ranks_were_and_leaves_none(
    folder, monkeypatch
):
    body = """
        import time
        from test_project import *
        def hangs(rank, x):
            reads_early(rank, x)
            open(f"pid-{os.getpid()}", "w").close()
            time.sleep(600) if rank else dist.barrier()
        side_by_side(__import__("pathlib").Path.cwd(), hangs)
    """
    Path("test_project.py").write_text(PROJECT)
    Path("train.py").write_text(dedent(body))
    # However slow this host is, the time is up once both ranks have got there.
    clock = type("Clock", (), {"monotonic": lambda: 99 * (len(list(folder.glob("pid-*"))) // 2)})
    monkeypatch.setattr("graphfence.checker.runs.ending.time", clock)
    code, report = check("--timeout", 60, "--exec", "sh", "-c", f"{sys.executable} train.py; true")
    assert (code, len(report["findings"])) == (1, 1)
    reason, where = report["incomplete"]
    assert reason == "the run was stopped at its timeout of 60 s"
    assert where.startswith("ranks 0-1 of a job") and "at train.py:7  time.sleep(600)" in where
    assert ended([int(path.name[4:]) for path in folder.glob("pid-*")])


@pytest.mark.parametrize(
    ("command", "words"),
    [("exit 7", "failed with exit code 7"), ("kill -9 $$", "was killed by SIGKILL")],
)
def test_a_failing_command_is_never_clean(command, words, folder):
    code, report = check("--exec", "sh", "-c", command)
    assert (code, report["incomplete"]) == (3, [f"the command {words}"])


def test_the_fake_back_end_and_a_daemon_that_ends_with_its_parent_are_clean(folder):
    body = """
        import multiprocessing, torch, torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore
        def serve(pipe):
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            dist.barrier()
            pipe.send("ready")
            pipe.recv()
        ours, theirs = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork")
        fork.Process(target=serve, args=[theirs], daemon=True).start()
        ours.recv()
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
        dist.all_reduce(x := torch.ones(2), async_op=True).wait()
        x + 1
        dist.all_reduce(x)
        x + 2
    """
    code, report = check("--exec", sys.executable, "-c", dedent(body))
    assert (code, report["coverage"]["collectives"]) == (0, 3), report


@pytest.mark.slow
def test_saving_a_checkpoint_from_a_helper_process_is_clean(folder):
    code, report = check(Path(__file__).parents[2] / "cases" / "async_save_process_ok.py")
    assert code == 0, report
