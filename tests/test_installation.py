"""The built package, used from outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from serving import client_of, served

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
PROGRAM = """
import sys, torch, torch.distributed as dist
assert sys.modules["graphfence"].__file__.startswith({site!r})
assert "graphfence" in torch.compiler.list_backends()
dist.init_process_group("gloo")
x = torch.ones(4)
work = dist.all_reduce(x, async_op=True)
x.sum()
work.wait()
gain = torch.nn.Parameter(torch.ones(8))
dist.broadcast(gain.data, src=0)
(gain * dist.get_rank()).sum().backward()
torch.optim.SGD([gain], lr=0.1).step()
"""


def files_under(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in paths if "__pycache__" not in path.parts}


def wheel_of(source):
    subprocess.run([*PIP, "wheel", *OFFLINE, "-w", source / "dist", source], check=True)
    return next(source.glob("dist/*.whl"))


def git_url_of(source):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "all"]):
        subprocess.run(["git", *step], cwd=source, check=True)
    return f"git+{source.as_uri()}"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(package_of):
        source, site = tmp_path / "source", tmp_path / "site"
        shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info"))
        for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
            shutil.copy(ROOT / name, source)
        subprocess.run([*PIP, "install", *OFFLINE, "-t", site, package_of(source)], check=True)
        shutil.rmtree(source)
        assert files_under(site / "graphfence") == files_under(ROOT / "src" / "graphfence")
        (tmp_path / "program.py").write_text(PROGRAM.format(site=str(site)))
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(site))
        monkeypatch.setenv("PATH", str(site / "bin"), prepend=os.pathsep)

    return install


def graphfence(*arguments):
    return subprocess.run(["graphfence", *arguments], capture_output=True, text=True)


def test_a_wheel_generates_and_checks_with_its_html_report_and_its_entry_point(install):
    install(wheel_of)
    done = graphfence("generate", "random:micro", "--prompt", "a", "--max-new-tokens", "2")
    assert done.returncode == 0 and "tokens/s" in done.stderr
    done = graphfence("check", "--ranks", "2", "--replicas", "--html", "report.html", "program.py")
    assert done.returncode == 1, done.stderr
    assert "use-before-wait" in Path("report.html").read_text()
    assert "gain began equal on ranks 0-1" in done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_git_url_serves_and_checks_a_command(install):
    install(git_url_of)
    with served("random:micro", "--device=cpu") as server:
        done = client_of(server.url).completions.create(model="", prompt="a", max_tokens=2)
        assert done.usage.completion_tokens == 2
    done = graphfence("check", "--exec", *TORCHRUN, "--nproc-per-node=2", "program.py")
    assert done.returncode == 1 and "use-before-wait" in done.stdout + done.stderr
