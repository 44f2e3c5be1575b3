"""The built package, used from outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PROGRAM = """
import sys, torch, torch.distributed as dist
assert sys.modules["graphfence"].__file__.startswith({site!r})
assert "graphfence" in torch.compiler.list_backends()
dist.init_process_group("gloo")
x = torch.ones(4)
work = dist.all_reduce(x, async_op=True)
x.sum()
work.wait()
"""


def test_generate_the_html_report_and_the_entry_point(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "-t", site, source], check=True
    )
    shutil.rmtree(source)

    def graphfence(*arguments):
        command, env = [site / "bin" / "graphfence", *arguments], {**os.environ, "PYTHONPATH": site}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    done = graphfence("generate", "random:micro", "--prompt", "a", "--max-new-tokens", "2")
    assert done.returncode == 0 and "tokens/s" in done.stderr
    (tmp_path / "program.py").write_text(PROGRAM.format(site=str(site)))
    done = graphfence("check", "--ranks", "2", "--html", "report.html", "program.py")
    assert done.returncode == 1, done.stderr
    assert "use-before-wait" in (tmp_path / "report.html").read_text()
