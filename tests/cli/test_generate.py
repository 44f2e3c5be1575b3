"""`graphfence generate`, as a user runs it."""

import json
import os
import signal
import socket
import subprocess
import sys
from dataclasses import asdict

import pytest
from commands import run_in_process
from processes import children, ended

from graphfence import LLM

GENERATE = ["generate", "random:micro", "--device", "cpu"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}


def expected(*prompts, **settings):
    with LLM("random:micro", device="cpu") as llm:
        return [asdict(output) for output in llm.generate(list(prompts), **settings)]


def test_a_batch_is_printed_timed_and_written(tmp_path, capsys):
    arguments = ["--prompt", "[b]a", "--prompt", "é", "--max-new-tokens", "5", "--top-k", "9"]
    assert run_in_process(*GENERATE, *arguments, "--seed", "4", "--json", tmp_path / "out") == 0
    result, (out, err) = json.loads((tmp_path / "out").read_text()), capsys.readouterr()
    assert result["schema"] == 1
    assert result["outputs"] == expected("[b]a", "é", max_new_tokens=5, top_k=9, seed=4)
    assert out == "".join(f"[{i + 1}] {o['text']}\n" for i, o in enumerate(result["outputs"]))
    timings = result["timings"]
    assert timings["tokens_per_second"] == pytest.approx(2 * 4 / timings["decode_seconds"])
    for words in ("loading", "load ", "compile ", "prefill ", "decode ", "tokens/s", "GB/s"):
        assert words in err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--prompt", ""], "a prompt is empty"),
        (["--prompt", "a" * 3000], "context is 2048"),
        (["--ranks", "9"], "use --ranks 8 or fewer"),
        (["--ranks", "0"], "use --ranks 1 or more"),
        (["--mode", "graph"], "needs a GPU"),
        (["--mode", "fast"], "there is no mode 'fast'"),
        (["--dtype", "int8"], "there is no dtype 'int8'"),
        (["--collectives", "nccl"], "need a GPU"),
        (["--temperature", "-1"], "temperature is -1"),
        (["--system", "Be brief."], "no chat template"),
        (["--json-schema", "{type: object}"], "--json-schema is not JSON"),
        (["--json-schema", "absent.json"], "No such file"),
        (["--json-schema", '{"uniqueItems": true}'], "cannot be enforced"),
        (["--logit-bias", "[" * 100_000], "nested too deeply"),
        (["--logprobs", "1"], "add --json FILE"),
        (["--output", "out.jsonl"], "for --prompt, use --json"),
    ],
)
def test_bad_input_is_one_line_and_exit_2_before_loading(arguments, words, capsys):
    assert run_in_process(*GENERATE, "--prompt", "a", "--ranks", "2", *arguments) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and words in line


def test_each_setting_has_its_flag(tmp_path):
    schema = {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2}
    schema["items"] |= {"minimum": 1, "maximum": 999}
    (tmp_path / "schema").write_text(json.dumps(schema), "utf-8-sig")
    settings = {"min_p": 0.1, "seed": 1, "logprobs": 2, "max_new_tokens": 30}
    settings |= {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.2}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    flags += ["--json-schema", tmp_path / "schema", "--logit-bias", '{"44": 2}', "--ignore-eos"]
    flags += ["--stop", "x", "--stop", "0, ", "--json", tmp_path / "out"]
    assert run_in_process(*GENERATE, "--prompt", "a", *flags) == 0
    outputs = expected("a", **settings, json_schema=schema, logit_bias={44: 2}, stop=["x", "0, "])
    assert json.loads((tmp_path / "out").read_text())["outputs"] == json.loads(json.dumps(outputs))


def test_a_prompt_that_fails_costs_the_others_nothing(tmp_path, capsys):
    flags = ["--max-new-tokens=2", "--cache-tokens=256", "--json", tmp_path / "out"]
    assert run_in_process(*GENERATE, "--prompt", "a" * 999, "--prompt", "b", *flags) == 2
    out, err = capsys.readouterr()
    failed, other = json.loads((tmp_path / "out").read_text())["outputs"]
    assert "cache" in failed["error"] and [other] == expected("b", max_new_tokens=2)
    assert out == f"[2] {other['text']}\n" and "error: prompt 1 of 2: " in err


def test_cut_text_is_noted_and_cut_json_fails(tmp_path, capsys):
    flags = [*GENERATE, "--prompt=a", "--max-new-tokens=4", "--json", tmp_path / "out"]
    assert run_in_process(*flags) == 0
    assert "note: the answer was cut short by the token limit" in capsys.readouterr().err
    for more, text in (([], '"abc'), (["--stop=b"], '"a')):
        assert run_in_process(*flags, '--json-schema={"const": "abcdef"}', *more) == 2
        [output] = json.loads((tmp_path / "out").read_text())["outputs"]
        assert "JSON" in output["error"] and output["partial_text"] == text


def test_a_reader_that_leaves_costs_the_file_nothing(tmp_path, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    flags = ["--prompt", "a", "--max-new-tokens=9", "--json", tmp_path / "out"]
    with open(writer, "w") as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        assert run_in_process(*GENERATE, *flags) == 0
    assert json.loads((tmp_path / "out").read_text())["outputs"] == expected("a", max_new_tokens=9)


def test_a_terminal_shows_a_progress_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    expected("a", "b", "c", max_new_tokens=1)
    assert "3/3" in capsys.readouterr().err


def test_two_hosts_that_share_no_folder(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        where = ["--master-addr=127.0.0.1", f"--master-port={listener.getsockname()[1]}"]
    settings = ["--prompt", "a", "--max-new-tokens", "6", "--top-p", "0.9", "--seed", "1"]
    agents = []
    for host in ("0", "1"):
        (tmp_path / host).mkdir()
        command = [*TORCHRUN, "--nnodes=2", f"--node-rank={host}", *where, "-m", "graphfence"]
        command += [*GENERATE, *settings, "--json", "out"]
        env = {**os.environ, "TMPDIR": str(tmp_path / host), "GLOO_SOCKET_IFNAME": "lo"}
        agents.append(subprocess.Popen(command, cwd=tmp_path / host, env=env, **PIPES))
    printed = [agent.communicate() for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0], printed
    outputs = json.loads((tmp_path / "0" / "out").read_text())["outputs"]
    assert outputs == expected("a", max_new_tokens=6, top_p=0.9, seed=1)
    assert printed[0][0] and not printed[1][0] and "2 x cpu" in printed[0][1]


@pytest.mark.parametrize(
    ("victim", "number", "code"),
    [
        ("rank 1", signal.SIGSEGV, 3),
        ("parent", signal.SIGKILL, -signal.SIGKILL),
        ("parent, with rank 1 stuck", signal.SIGINT, 130),
    ],
)
def test_a_signal_ends_the_run_and_leaves_nothing(victim, number, code, tmp_path):
    command = [sys.executable, "-m", "graphfence", *GENERATE, "--ranks", "2", "--prompt", "a"]
    parent = subprocess.Popen(
        [*command, "--max-new-tokens", "2000"],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        errors="replace",
        **PIPES,
    )
    assert any("generating" in line for line in parent.stderr)
    assert parent.stdout.buffer.read(1)
    pids = {rank: pid for pid, rank in children(parent.pid).items()}
    if "stuck" in victim:
        os.kill(pids[1], signal.SIGSTOP)
    os.kill(pids[1] if victim == "rank 1" else parent.pid, number)
    out, err = parent.communicate()
    assert parent.returncode == code and "Traceback" not in err
    if victim == "rank 1":
        assert err == "error: rank 1 failed first: it was killed by SIGSEGV\n"
        assert out.endswith("\n")
    assert ended(pids.values()) and not list(tmp_path.iterdir())
