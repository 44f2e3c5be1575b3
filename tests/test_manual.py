"""What the README and the manual show is what happens."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for path in re.findall(r"\b(?:benchmarks|examples|tests)/[\w/]+\.py", text):
        assert (ROOT / path).exists(), path


def test_the_readme_shows_the_real_report():
    shown = re.search(r"```console\n\$ (.*?)\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    done = python("-m", *shown[1].split())
    assert done.returncode == 1 and shown[2] in done.stdout + done.stderr


def test_the_generate_example():
    done = python("examples/generate.py")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("' Paris") and done.stdout.endswith("logits: [5, 49152]\n")
