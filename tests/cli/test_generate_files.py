"""`graphfence generate --input --output`."""

import codecs
import fcntl
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import asdict
from pathlib import Path

import pytest
from checkpoints import greedy_of, write_checkpoint
from commands import run_in_process

from graphfence import LLM
from graphfence.inference.jsonl.lines import read_lines
from graphfence.inference.jsonl.rows import Rows

FLAGS = ["--device", "cpu", "--max-new-tokens", "4", "--temperature", "1", "--seed", "3"]
FILES = ["--input", "in.jsonl", "--output", "out.jsonl"]
LINES = [
    {"id": "first", "prompt": "é\u2028"},
    {"id": 7, "prompt": [5, 6], "max_new_tokens": 2, "logprobs": 1},
    {"id": "last", "prompt": "b", "temperature": 0},
]
TEXT = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)
IN, OUT = Path("in.jsonl"), Path("out.jsonl")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    IN.write_text(TEXT, "utf-8")


def run(*arguments, model="random:micro"):
    return run_in_process("generate", model, *FLAGS, *FILES, *arguments)


def rows(text=None):
    lines = (OUT.read_text() if text is None else text).splitlines()
    return sorted(map(json.loads, lines), key=lambda row: row["index"])


def outputs(found):
    return [{k: v for k, v in row.items() if k not in ("id", "index", "stamp")} for row in found]


def from_python(lines):
    own = [{k: v for k, v in line.items() if k not in ("id", "prompt")} for line in lines]
    with LLM("random:micro", device="cpu") as llm:
        prompts = [line["prompt"] for line in lines]
        results = llm.generate(prompts, settings=own, max_new_tokens=4, temperature=1, seed=3)
    return json.loads(json.dumps([asdict(output) for output in results]))


def tokens(found):
    return [row["token_ids"] for row in found]


def test_rows_are_what_python_returns():
    assert run() == 0
    assert [row["id"] for row in rows()] == ["first", 7, "last"]
    assert outputs(rows()) == from_python(LINES)


def test_a_file_as_people_save_it_gives_the_same_rows(capfd):
    assert run() == 0
    expected, gappy = rows(), "\n \n" + TEXT.replace("\n", "\n\n").rstrip("\n")
    for data in (
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\n\ufeff").encode(),
        TEXT.encode("utf-16"),
        gappy.encode(),
        "\n".join(json.dumps(dict(reversed(line.items()))) for line in LINES).encode(),
    ):
        IN.write_bytes(data)
        OUT.unlink()
        assert run() == 0 and rows() == expected
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_text, args=(TEXT, "utf-8"), daemon=True).start()
    capfd.readouterr()
    assert run_in_process("generate", "random:micro", *FLAGS, "--input", "pipe") == 0
    assert rows(capfd.readouterr().out) == expected


def test_a_bad_line_gets_an_error_row_and_the_rest_go_on(capsys, monkeypatch):
    monkeypatch.setattr("graphfence.inference.jsonl.lines.MAX_LINE_CHARACTERS", 500_000)
    bad = {
        b'{"prompt": "a"': "not JSON at character 15",
        b'"a"': "not a JSON object",
        b'{"prompt": "\xe9"}': "not UTF-8",
        b'{"prompt": ' + b"[" * 200_000 + b"]" * 200_000 + b"}": "nested too deeply",
        b'{"prompt": "' + b"a" * 1_200_000 + b'"}': "at most 500,000 characters",
        b'{"text": "a"}': 'either "prompt" or "messages"',
        b'{"messages": "a"}': "must be a list",
        b'{"prompt": "a", "id": [1]}': "the id is [1]",
        b'{"prompt": "a", "max_tokens": 1}': "did you mean max_new_tokens?",
        b'{"prompt": "' + b"a" * 1000 + b'"}': "cache",
    }
    good = b'{"prompt": "a", "id": null, "stop": null, "max_new_tokens": 2.0}'
    IN.write_bytes(b"\n".join([b"", *bad, good]))
    for _ in range(2):
        assert run("--cache-tokens", "256") == 2
        *failed, last = rows()
        for number, (row, words) in enumerate(zip(failed, bad.values(), strict=True), start=2):
            assert row["id"] == number and words in row["error"] and "text" not in row
        assert last["id"] == 12 and len(last["token_ids"]) == 2
        assert "error: 10 of 11 lines have an error" in capsys.readouterr().err


def test_ids_that_repeat_all_run_and_resume(capsys):
    IN.write_text('{"prompt": "a", "id": 2}\n{"prompt": "b"}\n')
    assert run() == 0 and "repeats ids, such as 2" in capsys.readouterr().err
    expected = rows()
    OUT.write_text(json.dumps(expected[1]) + "\n")
    assert run() == 0 and rows() == expected and [row["id"] for row in expected] == [2, 2]


def test_it_resumes_from_wherever_a_write_was_cut():
    assert run() == 0
    expected, whole = rows(), OUT.read_bytes()
    end = whole.index(b"\n")
    cuts = [whole[:at] for at in (3, end - 1, end, end + 1, end + 30, len(whole))]
    resaved = codecs.BOM_UTF8 + whole[:end] + b"\r\n\r\n"
    for data in (*cuts, whole[: end + 1] + b"\0" * 9, resaved):
        OUT.write_bytes(data)
        assert run() == 0
        found = rows("\n".join(filter(None, OUT.read_text("utf-8-sig").splitlines())))
        assert tokens(found) == tokens(expected)


def test_added_lines_run_and_a_finished_file_loads_nothing(capsys):
    assert run() == 0
    kept = OUT.read_text()
    IN.write_text(TEXT + '{"prompt": "added"}\n', "utf-8")
    assert run() == 0 and [row["id"] for row in rows()] == ["first", 7, "last", 4]
    assert OUT.read_text().startswith(kept)
    capsys.readouterr()
    assert run() == 0 and "loading" not in capsys.readouterr().err


def test_a_line_with_its_own_seed_draws_alike_at_any_place():
    IN.write_text('{"prompt": "a", "seed": 7}\n' * 2 + '{"prompt": "a"}\n' * 2)
    assert run() == 0
    first, second, third, fourth = tokens(rows())
    assert first == second and third != fourth


def test_a_failed_line_runs_again_after_the_remedy_that_its_error_names():
    lines = [
        {"prompt": "a" * 100},
        {"prompt": "b", "json_schema": {"const": "abcdef"}},
        {"prompt": "c", "top_p": 2},
        {"prompt": "d"},
    ]
    IN.write_text("\n".join(map(json.dumps, lines)))
    assert run("--cache-tokens", "32") == 2
    cache, cut, invalid, good = rows()
    assert "raise --cache-tokens" in cache["error"] and "top_p" in invalid["error"]
    assert "raise max_new_tokens on this line" in cut["error"] and cut["partial_text"] == '"abc'
    lines[1]["max_new_tokens"], lines[2]["top_p"] = 9, 1
    IN.write_text("\n".join(map(json.dumps, lines)))
    assert run("--cache-tokens", "256") == 0
    assert [row["id"] for row in rows()] == [1, 2, 3, 4]
    assert rows()[1]["text"] == '"abcdef"' and rows()[3] == good


@pytest.fixture
def after_the_first_row(monkeypatch):
    """Makes lines run one at a time, and does something once the first has its row."""
    monkeypatch.setattr("graphfence.inference.engine.running._MOST_GENERATIONS", 1)

    def arrange(action):
        add, waiting = Rows.add, [action]

        def add_and_act(*arguments):
            add(*arguments)
            if waiting:
                waiting.pop()()

        monkeypatch.setattr(Rows, "add", add_and_act)

    return arrange


def save(path, text, by_renaming):
    """Editors either rename a new file over the old one, or write the old one anew."""
    Path("saved" if by_renaming else path).write_text(text, "utf-8")
    if by_renaming:
        os.replace("saved", path)


def test_rows_are_rescued_from_an_output_that_was_replaced(after_the_first_row, capsys):
    after_the_first_row(lambda: save(OUT, OUT.read_text(), by_renaming=True))
    assert run() == 3
    [rescued] = Path().glob("out.jsonl.rescued-*")
    assert f"All 2 finished rows are in {rescued}" in capsys.readouterr().err
    assert [row["id"] for row in rows(rescued.read_text())] == ["first", 7]
    assert run() == 0 and outputs(rows()) == from_python(LINES)


def test_an_output_that_was_emptied_stops_the_run(after_the_first_row, capsys):
    after_the_first_row(lambda: save(OUT, "", by_renaming=False))
    assert run() == 3 and "another program wrote" in capsys.readouterr().err
    assert run() == 0 and outputs(rows()) == from_python(LINES)


@pytest.mark.parametrize("by_renaming", [False, True])
def test_an_edit_of_the_input_stops_the_run(by_renaming, after_the_first_row, capsys):
    edited = TEXT.replace('"id": 7', '"id": 8')
    after_the_first_row(lambda: save(IN, edited, by_renaming))
    assert run() == 3 and "in.jsonl changed during the run" in capsys.readouterr().err
    assert [row["id"] for row in rows()] == ["first"]
    assert run() == 0 and [row["id"] for row in rows()] == ["first", 8, "last"]


def test_saving_the_input_unchanged_does_not(after_the_first_row):
    after_the_first_row(lambda: save(IN, TEXT, by_renaming=True))
    assert run() == 0 and len(rows()) == 3


def test_a_hyphen_means_the_standard_streams(monkeypatch, capfd):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode())))
    assert run("--input", "-", "--output", "-") == 0
    assert outputs(rows(capfd.readouterr().out)) == from_python(LINES)
    assert os.listdir() == ["in.jsonl"]


def test_openai_batch_lines_are_read():
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 12}}}
    bodies = [
        {"prompt": "a", "max_tokens": 2, "n": 1, "stop": None, "user": "me", "logprobs": 1},
        {"prompt": "b", "max_completion_tokens": 3.0, "response_format": schema},
        {"prompt": "c", "n": 2},
    ]
    envelope = {"method": "POST", "url": "/v1/completions"}
    lines = [
        {"custom_id": f"request-{number}", **envelope, "body": {"model": "any", **body}}
        for number, body in enumerate(bodies)
    ]
    IN.write_text("\n".join(map(json.dumps, lines)))
    assert run() == 2 and [row["id"] for row in rows()] == [each["custom_id"] for each in lines]
    ours = [
        {"prompt": "a", "max_new_tokens": 2, "logprobs": 1},
        {"prompt": "b", "max_new_tokens": 3, "json_schema": {"const": 12}},
    ]
    assert outputs(rows()[:2]) == from_python(ours)
    assert "n is not supported" in rows()[2]["error"]


def test_an_openai_chat_request_becomes_our_settings():
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    body = {"messages": messages, "logprobs": True, "top_logprobs": 2, "seed": -1}
    [line] = read_lines(io.StringIO(json.dumps({"custom_id": "a", "body": body})), "file")
    prompt, settings = line.prompt_and_settings()
    assert [message["role"] for message in prompt] == ["system", "user"]
    assert settings == {"logprobs": 2, "seed": 2**63 - 1}


def test_what_is_not_this_runs_is_refused_and_left_as_it_was(capsys):
    assert run() == 0
    ours = OUT.read_text()
    for given, there, arguments, words in [
        (TEXT.replace('"b"', '"c"'), ours + '{"id', [], "another input (its id is 'last')"),
        (TEXT.split("\n")[0], ours, [], "answers another input"),
        (TEXT, ours, ["--seed", "4"], "other settings"),
        (TEXT, ours, ["--dtype", "bfloat16"], "another model, adapter, dtype"),
        (TEXT, ours, ["--weights", "int8"], "--weights or --exact"),
        (TEXT, ours, ["--exact"], "--weights or --exact"),
        (TEXT, ours.replace('"stamp": "2', '"stamp": "3'), [], "another version"),
        (TEXT, "my notes", [], "not a row that graphfence wrote"),
        (TEXT, '{"id": 1, "text": "a"}', [], "not a row that graphfence wrote"),
        (TEXT, ours[:20] + "\n" + ours, [], "line 1 of out.jsonl is not a row"),
        (TEXT, ours, ["--input", "out.jsonl"], "the same file"),
        (TEXT, ours, ["--input", "absent"], "could not read absent"),
        (TEXT, ours, ["--prompt", "a"], "either --prompt or --input"),
        (TEXT, ours, ["--top-p", "2"], "top_p is 2"),
        (json.dumps(LINES, indent=1), "", [], "one JSON document"),
    ]:
        IN.write_text(given, "utf-8")
        OUT.write_text(there)
        capsys.readouterr()
        assert run(*arguments) == 2
        [line] = capsys.readouterr().err.splitlines()
        assert words in line and OUT.read_text() == there


def test_a_folder_counts_by_its_weights_and_not_by_its_name(capsys):
    peer = write_checkpoint("model", "llama")
    IN.write_text('{"prompt": [1]}')
    assert run(model="model") == 0
    shutil.move("model", "moved")
    assert run(model="moved") == 0 and len(rows()) == 1
    peer.model.layers[1].mlp.up_proj.weight.data[50, 30] *= 2
    peer.save_pretrained("moved")
    assert run(model="moved") == 2 and "another model" in capsys.readouterr().err


def test_an_adapter_is_merged_and_makes_another_model(capsys):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=["up_proj"], lora_alpha=64, init_lora_weights=False)
    peer = write_checkpoint("model", "llama")
    plain = greedy_of(peer, [1], 4)
    adapted = get_peft_model(peer, config)
    adapted.save_pretrained("lora")
    IN.write_text('{"prompt": [1], "temperature": 0}')
    assert run("--adapter", "lora", model="model") == 0
    assert rows()[0]["token_ids"] == greedy_of(peer, [1], 4) != plain
    assert run(model="model") == 2 and "another model" in capsys.readouterr().err


def test_a_second_run_at_once_is_refused(capsys):
    with open(OUT, "w") as first:
        fcntl.flock(first, fcntl.LOCK_EX)
        assert run() == 2 and "another run is writing" in capsys.readouterr().err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_one_line(capsys):
    assert run("--output", "/dev/full") == 3
    assert capsys.readouterr().err.endswith("could not write /dev/full: No space left on device\n")


def test_after_ctrl_c_and_a_kill_nothing_is_lost_or_done_twice():
    lines = [
        {"prompt": f"line {number}", "max_new_tokens": 1 + number % 5} for number in range(1500)
    ]
    IN.write_text("".join(json.dumps(line) + "\n" for line in lines))
    OUT.touch()
    command = [sys.executable, "-m", "graphfence", "generate", "random:micro", *FLAGS, *FILES]
    for number, code in ((signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)):
        before = OUT.read_text()
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        while process.poll() is None and OUT.stat().st_size < len(before) + 2000:
            time.sleep(0.02)
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1] and process.returncode == code
        assert OUT.read_text().startswith(before)
    assert run() == 0
    assert [row["id"] for row in rows()] == list(range(1, 1501))
    assert tokens(rows()[:300]) == tokens(from_python(lines[:300]))


@pytest.mark.slow
def test_under_torchrun_the_first_rank_resumes_for_all():
    assert run() == 0
    expected = rows()
    OUT.write_text(json.dumps(expected[0]) + "\n")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", "-m", "graphfence", "generate", "random:micro"]
    for _ in range(2):
        subprocess.run([*command, *FLAGS, *FILES], check=True)
        assert tokens(rows()) == tokens(expected)
