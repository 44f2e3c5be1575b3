import json
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import torch
from commands import run_in_process


@pytest.mark.parametrize("verb", [[], ["generate"], ["parity"], ["check"], ["bench"], ["env"]])
def test_help_does_not_import_torch(verb):
    command = [sys.executable, "-X", "importtime", "-m", "graphfence", *verb, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "Usage" in done.stdout and "typer" in imported and "torch" not in imported


def test_the_version_is_the_projects(capsys):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert run_in_process("--version") == 0
    assert capsys.readouterr().out == f"graphfence {project['version']}\n"


def test_env_names_the_versions_and_the_modes(tmp_path, capsys):
    assert run_in_process("env", "--json", tmp_path / "env") == 0
    facts = json.loads((tmp_path / "env").read_text())
    assert torch.__version__.startswith(facts["versions"]["torch"])
    assert facts["modes"]["cpu"]["eager"] == "available"
    assert "needs a GPU" in facts["modes"]["cpu"]["graph"]
    assert "gloo: yes" in capsys.readouterr().out


def test_a_json_file_that_cannot_be_written_is_refused(tmp_path):
    assert run_in_process("env", "--json", tmp_path / "absent" / "env") == 2


def test_running_out_of_gpu_memory_is_one_line_and_exit_3(capsys):
    full = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.")
    with mock.patch("graphfence.inference.runtime.build.load_shard", side_effect=full):
        assert run_in_process("generate", "random:micro", "--prompt", "a") == 3
    err = capsys.readouterr().err
    assert "Traceback" not in err and "error: rank 0 ran out of memory" in err


def test_a_later_rank_lets_the_first_speak_and_speaks_if_it_is_left_alive(monkeypatch, capsys):
    monkeypatch.setenv("LOCAL_RANK", "1")
    with mock.patch("time.sleep", side_effect=SystemExit(143)):
        assert run_in_process("generate", "random:absent", "--prompt", "a") == 143
    assert capsys.readouterr().err == ""
    with mock.patch("time.sleep"):
        assert run_in_process("generate", "random:absent", "--prompt", "a") == 2
    assert "there is no random:absent" in capsys.readouterr().err


def test_a_script_that_is_nested_without_end_gets_one_line(tmp_path, capsys):
    (tmp_path / "deep.py").write_text("x = " + "-" * 200_000 + "1")
    assert run_in_process("check", tmp_path / "deep.py") == 2
    assert "is not a Python program" in capsys.readouterr().err
