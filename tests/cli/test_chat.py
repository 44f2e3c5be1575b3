"""`graphfence chat`. transformers says what each answer must be."""

import io
import os
import pty
import signal
import subprocess
import sys

import pytest
from checkpoints import greedy_of, write_checkpoint, write_tokenizer
from commands import run_in_process

from graphfence.inference.engine.engine import Engine

TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
IN_A_JOB = [*TORCHRUN, "--nproc-per-node=2", "-m", "graphfence", "chat", "--device=cpu"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def answer(folder):
    peer = write_checkpoint(folder, "llama")
    tokenizer = write_tokenizer(folder, chat_template=TEMPLATE)

    def answer(*turns, count=5):
        roles = ["system", *["user", "assistant"] * len(turns)]
        messages = [{"role": r, "content": c} for r, c in zip(roles, ["be", *turns], strict=False)]
        prompt = tokenizer.apply_chat_template(messages)["input_ids"]
        return tokenizer.decode(greedy_of(peer, prompt, count), skip_special_tokens=True)

    return answer


@pytest.fixture
def chat(folder, answer, monkeypatch, capsys):
    def chat(text, typed=False):
        monkeypatch.setattr(sys, "stdin", io.StringIO(text))
        monkeypatch.setattr(sys.stdin, "isatty", lambda: typed)
        capsys.readouterr()
        code = run_in_process("chat", folder, "--device=cpu", "--max-new-tokens=5", "--system=be")
        return code, *capsys.readouterr()

    return chat


def test_each_turn_sees_those_before_it_until_they_are_cleared(chat, answer):
    first = answer("one")
    second, alone = answer("one", first, "two"), answer("two")
    code, out, err = chat("\ufeffone\r\n\ntwo\n/clear\ntwo\n/exit\nthree\n")
    assert (code, out) == (0, f"{first}\n{second}\n{alone}\n") and second != alone
    assert "the answer was cut at 5 tokens" in err


def test_a_turn_that_does_not_fit_is_left_out(chat, answer):
    code, out, err = chat("z" * 5000 + "\none\n", typed=True)
    assert (code, out) == (0, f"> > {answer('one')}\n> \n") and "context is 4096" in err
    assert chat("z" * 5000 + "\none\n")[:2] == (2, "")


def test_ctrl_c_stops_an_answer_and_the_conversation_goes_on(chat, answer, monkeypatch):
    run_until, calls = Engine.run_until, []

    def interrupted(engine, ready):
        calls.append(engine.statistics().new_tokens)
        if len(calls) == 2:
            raise KeyboardInterrupt
        run_until(engine, ready)

    monkeypatch.setattr(Engine, "run_until", interrupted)
    code, out, _ = chat("one\ntwo\n", typed=True)
    part = answer("one", count=calls[1])
    assert (code, out) == (0, f"> {part}\n> {answer('one', part, 'two')}\n> \n")


def test_a_model_with_no_template_is_refused_before_it_loads(capsys):
    assert run_in_process("chat", "random:micro", "--device=cpu") == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "no chat template" in line


@pytest.mark.slow
def test_under_torchrun_rank_0_reads_and_prints(folder, answer):
    command = [*IN_A_JOB, folder, "--max-new-tokens=5", "--system=be"]
    done = subprocess.run(command, input="one\ntwo\n", capture_output=True, text=True)
    first = answer("one")
    assert (done.returncode, done.stdout) == (0, f"{first}\n{answer('one', first, 'two')}\n")


@pytest.mark.slow
def test_under_torchrun_no_rank_has_to_be_killed_after_a_refusal():
    done = subprocess.run([*IN_A_JOB, "random:micro"], input="", capture_output=True, text=True)
    assert done.stderr.count("no chat template") == 1 and "forcefully" not in done.stderr


@pytest.mark.slow
def test_under_torchrun_ctrl_c_in_an_answer_ends_every_rank(folder, answer):
    keyboard, terminal = pty.openpty()
    command = [*IN_A_JOB, folder, "--max-new-tokens=4000", "--ignore-eos"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, stdin=terminal, **pipes) as job:
        os.write(keyboard, b"one\n")
        assert len(job.stdout.read(10)) == 10
        job.send_signal(signal.SIGINT)
        said = job.communicate()[1].decode()
    os.close(keyboard)
    os.close(terminal)
    assert "Ctrl-C ends" in said and "forcefully" not in said and "error:" not in said
