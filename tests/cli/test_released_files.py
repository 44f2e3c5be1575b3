"""Files that release 0.1.0 wrote still open. `released/README.md` says how they were made."""

import json
import shutil
from pathlib import Path

import pytest
from commands import run_in_process

TESTS = Path(__file__).parents[1]
MODELS = {"seeded": "random:micro", "folder": TESTS / "inference/checkpoints/recorded/awq"}
FLAGS = ["--device=cpu", "--max-new-tokens=3", "--input=prompts.jsonl"]


@pytest.fixture(autouse=True)
def _among_copies(tmp_path, monkeypatch):
    # A baseline names a file by its path from the root of its repository.
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(shutil.copytree(TESTS / "cli/released", tmp_path / "tests/cli/released"))


@pytest.mark.parametrize("kind", MODELS)
def test_rows_resume_and_only_the_cache_error_is_replaced(kind):
    output = Path(f"{kind}-rows.jsonl")
    kept = [row for row in output.read_text().splitlines() if "needs more cache" not in row]
    with open("prompts.jsonl", "a") as file:
        file.write('{"id": "added", "prompt": [3]}\n')
    # The second run opens a file with stamps of both versions. One line has a misspelled field.
    for _ in range(2):
        assert run_in_process("generate", MODELS[kind], *FLAGS, "--output", output) == 2
        lines = output.read_text().splitlines()
        assert len(kept) == 3 and lines[:3] == kept
        added = {row["id"]: len(row["token_ids"]) for row in map(json.loads, lines[3:])}
        assert added == {"needs more cache": 3, "added": 3} and len(lines) == 5


def test_rows_of_other_weights_are_still_refused(capsys):
    shutil.copytree(MODELS["folder"], "model")
    weights = Path("model/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-2000] + bytes(2000))
    assert run_in_process("generate", "model", *FLAGS, "--output=folder-rows.jsonl") == 2
    assert "is from another model" in capsys.readouterr().err


def test_a_baseline_still_accepts_its_finding():
    assert run_in_process("check", "--baseline=baseline.txt", "--json=report", "racy.py") == 0
    assert json.loads(Path("report").read_text())["known"] == 1
