"""No command writes an output over an input of its own run, or two outputs to one file."""

import os
from pathlib import Path

import pytest
from checkpoints import write_config, write_tokenizer
from commands import run_in_process

FILES = {
    "program.py": "print(1)\n",
    "data.json": "{}",
    "template": "{{ messages }}",
    "in.jsonl": '{"prompt": [1]}\n',
    "known": "# graphfence baseline, version 1\n",
    "model/model.safetensors": "weights",
    "draft/config.json": "{}",
}
# Each command is followed by the file that it also reads.
COMMANDS = [
    "check --json OUT program.py | program.py",
    "check --html OUT -m program | program.py",
    "check --sarif OUT --exec python program.py | program.py",
    "check --json OUT program.py --config=data.json | data.json",
    "check --json OUT --baseline known program.py | known",
    "check --json OUT --sarif data.json program.py | data.json",
    "check --json OUT --model model | model/config.json",
    "parity --json OUT program.py | program.py",
    "parity model --json OUT | model/model.safetensors",
    "bench model --json OUT | model/config.json",
    "generate model --input in.jsonl --output OUT | in.jsonl",
    "generate model --input in.jsonl --output OUT | model/model.safetensors",
    "generate random:micro --prompt a --json-schema data.json --json OUT | data.json",
    "bench model --chat-template template --json OUT | template",
    "generate random:micro --prompt a --draft draft --json OUT | draft/config.json",
]


@pytest.fixture(autouse=True)
def _among_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    write_config(Path("model"))
    write_tokenizer(Path("model"))


@pytest.mark.parametrize("case", COMMANDS)
def test_an_input_is_refused_as_an_output_under_any_name(case, capsys):
    command, name = case.split(" | ")
    before = Path(name).read_bytes()
    os.symlink(name, "symbolic")
    os.link(name, "hard")
    for output in (name, os.path.abspath(name), "symbolic", "hard"):
        assert run_in_process(*command.replace("OUT", output).split()) == 2
        assert "are the same file" in capsys.readouterr().err
    assert Path(name).read_bytes() == before


def test_a_module_that_the_program_may_import_is_not_overwritten(capsys):
    Path("helper.py").write_text("x = 1\n")
    assert run_in_process("check", "--json=helper.py", "program.py") == 2
    assert "overwrite the Python file helper.py" in capsys.readouterr().err


def test_two_outputs_that_do_not_exist_yet_must_differ(capsys):
    os.symlink("report", "link")
    assert run_in_process("check", "--json=report", "--html=link", "program.py") == 2
    assert "--json and --html are the same file" in capsys.readouterr().err
    assert not os.path.exists("report")
