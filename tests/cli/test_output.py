"""No result is lost: it is printed first, and a file is written whole or left as it was."""

import errno
import json
import os
import resource
import stat
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from commands import run_in_process

from graphfence.cli.output import deliver, write_whole
from graphfence.errors import GraphfenceError
from graphfence.parity.results import Outcome, Run

needs_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
MICRO = ["random:micro", "--device", "cpu"]
DELIVER = """
import sys, pathlib
from graphfence.cli.output import deliver, writable
deliver("printed \\N{SNOWMAN}", (writable(pathlib.Path(sys.argv[1])), lambda: "saved\\n"))
"""


def deliver_to(path, **options):
    command = [sys.executable, "-c", DELIVER, path]
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    return subprocess.run(command, env=env, stderr=subprocess.PIPE, text=True, **options)


@needs_full
@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["env"], "versions:"),
        (["generate", *MICRO, "--prompt=a", "--prompt=b", "--max-new-tokens=1"], "[2]"),
        (["bench", *MICRO, "--against=none", "--context=1", "--new-tokens=8"], "tokens/s"),
        (["parity", *MICRO], "every run agrees"),
        (["check", "--model=random:micro", "--dry-run", "--mode=eager"], "2 ranks"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_every_command_prints_though_its_file_fails(command, words, capsys):
    agrees = Outcome((Run(2, "eager", "decode", "replay", False, 0.0, 1.0, "logits", True),))
    with mock.patch("graphfence.parity.job.compare_on", return_value=agrees):
        assert run_in_process(*command, "--json", "/dev/full") == 3
    out, err = capsys.readouterr()
    assert words in out and "Traceback" not in err
    assert err.splitlines()[-1] == "error: could not write /dev/full: No space left on device"


def test_a_write_that_fails_half_way_keeps_the_old_file_and_stops_no_other(tmp_path):
    old, new, other = tmp_path / "old", tmp_path / "new", tmp_path / "other"
    old.write_text("before")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(GraphfenceError, match=r"old: File too large; .*new: File too large$"):
            deliver("", (old, lambda: "x" * 200), (new, lambda: "x" * 200), (other, lambda: "y"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "old": "before",
        "other": "y",
    }


def test_links_and_modes_stay(tmp_path):
    file, link, new, plain = (tmp_path / name for name in ("file", "link", "new", "plain"))
    link.symlink_to(file)
    write_whole(link, "through a dangling link")
    file.chmod(0o640)
    write_whole(link, "again")
    assert link.is_symlink() and file.read_text() == "again"
    assert stat.S_IMODE(file.stat().st_mode) == 0o640
    write_whole(new, "")
    plain.touch()
    assert new.stat().st_mode == plain.stat().st_mode


def test_a_pipe_and_an_open_descriptor_are_written_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_whole(pipe, "piped")
        assert reader.read() == "piped" and pipe.is_fifo()
    with open(tmp_path / "held", "w+") as held:
        write_whole(Path(f"/dev/fd/{held.fileno()}"), "held")
        assert held.read() == "held"


def test_a_mounted_file_is_written_in_place(tmp_path):
    with mock.patch.object(Path, "replace", side_effect=OSError(errno.EBUSY, "busy")):
        write_whole(tmp_path / "mounted", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]


def test_standard_output_as_the_file_loses_neither_text(tmp_path):
    assert deliver_to("/dev/stdout", stdout=subprocess.PIPE).stdout == "printed \\u2603\nsaved\n"
    with open(tmp_path / "log", "w") as log:
        deliver_to("/dev/stdout", stdout=log)
    assert (tmp_path / "log").read_text() == "printed \\u2603\nsaved\n"


@needs_full
def test_the_file_is_written_though_printing_fails(tmp_path):
    with open("/dev/full", "w") as full:
        done = deliver_to(tmp_path / "first", stdout=full)
    assert done.stderr.endswith("could not write standard output: No space left on device\n")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed:
        done = deliver_to(tmp_path / "second", stdout=closed)
    assert (done.returncode, done.stderr) == (0, "")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["saved\n"] * 2


@pytest.mark.parametrize(
    "name",
    ["absent/out", "file/out", "loop", pytest.param("x" * 5000, id="long"), "~nobody-at-all/x"],
)
def test_a_path_that_cannot_be_written_is_refused_first_in_one_line(
    name, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    Path("loop").symlink_to("loop")
    assert run_in_process("env", "--json", name) == 2
    out, err = capsys.readouterr()
    assert not out and err.startswith("error: ") and err.count("\n") == 1 and len(err) < 400


def test_a_home_folder_that_the_shell_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert run_in_process("env", "--json=~/env.json") == 0
    assert json.loads((tmp_path / "env.json").read_text())["schema"] == 1
