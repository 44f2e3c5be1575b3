"""`graphfence check` on scripts: its ways in, and its end when a rank fails or hangs."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from textwrap import dedent

import pytest
from commands import run_in_process
from processes import children, ended

EXAMPLE = Path(__file__).parents[3] / "examples" / "inductor_wait_on_view.py"
START = """\
import os, signal, sys, threading, time
import torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, x = dist.get_rank(), torch.ones(8)
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(body, start=START):
    path = Path("the prógram.py")
    path.write_text(start + dedent(body).lstrip("\n"), "utf-8")
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def check(*arguments):
    code = run_in_process("check", "--json", "report.json", *arguments)
    return code, json.loads(Path("report.json").read_text())


def test_the_example_gets_its_finding_and_the_compiler_is_blamed(capfd):
    code, report = check("--html", "report.html", "--sarif", "report.sarif", EXAMPLE)
    (finding,) = report["findings"]
    assert (code, report["schema"], report["verdict"]) == (1, 1, "findings")
    assert (finding["rule"], finding["ranks"]) == ("write-in-flight", [0, 1])
    lines = EXAMPLE.read_text().splitlines()
    launch, write, wait = (lines[site["line"] - 1] for site in finding["sites"])
    assert "all_gather" in launch and "other =" in write and "wait_tensor" in wait
    assert "the source is correct" in capfd.readouterr().out
    assert ">graphfence: 1 finding</h1>" in Path("report.html").read_text()
    (result,) = json.loads(Path("report.sarif").read_text())["runs"][0]["results"]
    assert result["partialFingerprints"]["graphfence/v1"] == finding["fingerprint"]


def test_a_module_runs_as_python_would_run_it_and_a_slow_rank_is_no_deadlock(capfd):
    body = """
        import os, sys, time
        assert "torch" not in sys.modules and __name__ == "__main__"
        assert sys.argv[1:] == ["--ranks", "a b"]
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        time.sleep(3 * dist.get_rank())
        dist.all_reduce(torch.ones(8))
        dist.destroy_process_group()
        class Late:
            lock = __import__("threading").Lock()
            def __del__(self):
                with self.lock:
                    pass
        Late.lock.acquire(), Late.lock.release()
        os.late = Late()
        sys.exit(0)
    """
    Path("job").mkdir()
    script(body, start="").rename("job/__main__.py")
    code, report = check("-m", "job", "--ranks", "a b")
    assert (code, report["verdict"], report["coverage"]["collectives"]) == (0, "clean", 2)
    assert "Exception ignored" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise MemoryError('no room')", "MemoryError: no room"),
        ("sys.exit(7)", "code 7"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "SIGKILL"),
    ],
)
def test_a_crash_is_no_verdict_and_names_the_rank_that_failed_first(fault, words, capfd):
    others = children(os.getpid()).keys()
    code, report = check(script(f"dist.barrier()\nif rank == 1: {fault}\ndist.all_reduce(x)"))
    (reason,) = report["incomplete"]
    assert (code, report["verdict"]) == (3, "incomplete")
    assert reason.startswith("rank 1 failed first") and words in reason
    assert "".join(capfd.readouterr()).count("Traceback") == fault.startswith("raise")
    assert children(os.getpid()).keys() <= others


def test_a_rank_that_is_slow_to_die_is_blamed_and_not_the_peer_that_lost_it():
    body = """
        import psutil, socket
        dist.barrier()
        if rank == 1:
            for each in psutil.Process().net_connections():
                if each.raddr and each.raddr.port != int(os.environ["MASTER_PORT"]):
                    socket.socket(fileno=os.dup(each.fd)).shutdown(socket.SHUT_RDWR)
            time.sleep(2.5)
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(x)
    """
    code, report = check(script(body))
    assert code == 3 and report["incomplete"][0].startswith("rank 1 failed first: it was killed")


def test_a_finding_survives_a_segfault():
    body = """
        dist.all_reduce(x, async_op=True)
        x.sum()
        os.kill(os.getpid(), signal.SIGSEGV)
    """
    code, report = check(script(body))
    assert (code, report["findings"][0]["rule"]) == (1, "use-before-wait")
    assert "SIGSEGV" in report["incomplete"][0]


def test_a_script_may_name_its_own_port_and_a_group_made_by_one_rank_is_a_deadlock():
    start = f"import os; os.environ['MASTER_PORT'] = '{free_port()}'\n{START}"
    code, report = check(script("dist.barrier() if rank else dist.new_group([0, 1])", start))
    (finding,) = report["findings"]
    assert (code, finding["rule"]) == (1, "deadlock")
    assert "rank 0 blocked in new_group" in finding["message"]


def test_a_script_that_spawns_its_own_ranks_runs_once_and_they_are_checked():
    body = f"""
        import os, torch, torch.distributed as dist
        def main(rank):
            os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
            os.environ.setdefault("MASTER_PORT", "{free_port()}")
            dist.init_process_group("gloo", rank=rank, world_size=3)
            work = dist.all_reduce(x := torch.ones(8), async_op=True)
            x.sum()
            work.wait()
        if __name__ == "__main__":
            torch.multiprocessing.start_processes(main, nprocs=3, start_method="fork")
    """
    code, report = check(script(body, start=""))
    (finding,) = report["findings"]
    assert (code, finding["ranks"], finding["count"], report["incomplete"]) == (1, [0, 1, 2], 3, [])


def test_a_pytorch_without_one_of_our_hooks_gets_no_verdict(monkeypatch):
    Path("sitecustomize.py").write_text(
        "import torch\ndel torch.utils._python_dispatch.TorchDispatchMode.ignore_compile_internals"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)
    code, report = check("--ranks", 1, script("dist.barrier()"))
    assert (code, report["verdict"]) == (3, "incomplete")
    assert "has no torch.utils._python_dispatch.TorchDispatchMode.ignore" in report["incomplete"][0]


def test_a_program_that_shows_nothing_gets_no_verdict():
    code, report = check(script("print('hello')", start=""))
    assert (code, report["verdict"]) == (3, "incomplete")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "give either a script"),
        (["absent.py"], "cannot read the script absent.py"),
        (["-m", "absent"], "no module named 'absent'"),
        ([Path(__file__).parents[3] / "Makefile"], "is not a Python program"),
        (["--ranks", 65, EXAMPLE], "one host runs 1 to 64"),
        (["--dry-run", EXAMPLE], "go with --model"),
        (["--exec", "no such command"], "cannot run no such command"),
        (["--exec", "--ranks", 2, "true"], "leave out --ranks"),
        (["--ignore", "dead-lock", EXAMPLE], "the rules are use-before-wait,"),
        (["--steps", "5:5", EXAMPLE], "A below B"),
        (["--steps", "5", EXAMPLE], "give A:B"),
        (["--timeout", "nan", EXAMPLE], "seconds above 0"),
        (["--baseline", "absent.txt", EXAMPLE], "--write-baseline makes one"),
        (["--write-baseline", EXAMPLE, EXAMPLE], "is not a baseline"),
    ],
)
def test_bad_input_gets_one_error(arguments, words, capsys):
    assert run_in_process("check", *arguments) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_no_rank_outlives_the_command_and_a_signal_that_can_be_caught_leaves_a_report(number, code):
    body = """
        work = dist.all_reduce(x, async_op=True)
        x.sum(), work.wait()
        if rank:
            open("ready1", "w"), dist.barrier()
        open("ready0", "w"), time.sleep(600)
    """
    words = ["-m", "graphfence", "check", "--json", "report.json", script(body)]
    with subprocess.Popen([sys.executable, *words]) as command:
        while command.poll() is None and len(list(Path().glob("ready*"))) < 2:
            time.sleep(0.1)
        ranks = children(command.pid)
        command.send_signal(number)
    assert (command.returncode, len(ranks)) == (code, 2)
    assert ended(ranks)
    if number != signal.SIGKILL:
        report = json.loads(Path("report.json").read_text())
        assert [finding["rule"] for finding in report["findings"]] == ["use-before-wait"]
        assert [line.partition("  ")[0] for line in report["incomplete"][1:]] == [
            "rank 0 was at the prógram.py:9",
            "rank 1 was at the prógram.py:8",
        ]


def test_a_baseline_holds_the_findings_of_a_script_and_its_child_in_another_folder():
    body = """
        import os, sys, torch, torch.distributed as dist
        x = torch.ones(8)
        if os.environ["RANK"] == "0" and os.fork() == 0:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            work = dist.all_reduce(x, async_op=True)
            x.sum(), work.wait()
            os._exit(0)
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(8, dtype=torch.int32) if dist.get_rank() else x)
        if "more" in sys.argv:
            work = dist.all_reduce(x, async_op=True)
            x.zero_(), x.mean(), work.wait()
        dist.get_rank() or os.wait()
    """
    code, report = check("--write-baseline", "known.txt", script(body, start=""))
    rules = [line.split()[0] for line in Path("known.txt").read_text().splitlines()[1:]]
    assert (code, rules) == (0, ["rank-mismatch", "use-before-wait"])
    Path("moved").mkdir()
    moved = script(body, start="\n\n").rename("moved/the prógram.py")
    # The ignored write does not hide the read behind it.
    code, report = check("--baseline", "known.txt", "--ignore", "write-in-flight", moved, "more")
    (new,) = report["findings"]
    assert (code, report["known"], new["sites"][1]["op"]) == (1, 2, "mean")


def test_a_run_that_fails_takes_nothing_out_of_the_baseline():
    known = "# graphfence baseline, version 1\ndeadlock a.py in f: wait() [0123456789abcdef]\n"
    Path("known.txt").write_text(known)
    assert check("--write-baseline", "known.txt", "--exec", "false")[0] == 3
    assert Path("known.txt").read_text() == known


def test_the_findings_of_two_hosts_end_in_one_report():
    body = """
        work = dist.all_reduce(x, async_op=True)
        if rank == 0:
            x.sum()
        else:
            x.zero_()
        work.wait()
        dist.broadcast(x, src=rank)
    """
    port, agents, source = free_port(), [], script(body).read_text("utf-8")
    for host in range(2):
        folder = Path(f"host{host}").absolute()
        folder.mkdir()
        (folder / "train.py").write_text(source)
        command = f"-m torch.distributed.run --nnodes 2 --node-rank {host} --master-port {port}"
        command += " --master-addr 127.0.0.1 -m graphfence check --json report.json train.py"
        env = os.environ | {"TMPDIR": str(folder), "GLOO_SOCKET_IFNAME": "lo"}
        agents.append(subprocess.Popen([sys.executable, *command.split()], cwd=folder, env=env))
    assert [agent.wait() for agent in agents] == [1, 1]
    findings = json.loads(Path("host0/report.json").read_text())["findings"]
    assert {finding["rule"]: finding["ranks"] for finding in findings} == {
        "use-before-wait": [0],
        "write-in-flight": [1],
        "rank-mismatch": [0, 1],
    }
    assert not Path("host1/report.json").exists()
