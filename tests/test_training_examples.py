"""The examples for trainers do what they say, on a tiny model."""

import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from checkpoints import write_checkpoint, write_tokenizer

from graphfence import LLM

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
TEMPLATE = "{% for m in messages %}{{ m.content }} {% endfor %}"
TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d")
ON_LOOPBACK = ("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")


@pytest.fixture
def folder(tmp_path):
    write_checkpoint(tmp_path / "model", "llama", eos_token_id=2)
    write_tokenizer(tmp_path / "model", chat_template=TEMPLATE)
    return tmp_path / "model"


def python(*arguments):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | offline, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_reward_rises_under_grpo(folder):
    flags = "--model", folder, "--steps=5", "--learning-rate=0.03"
    said = python(*TORCHRUN, *ON_LOOPBACK, "examples/grpo.py", *flags)
    rewards = list(map(float, said.rpartition("mean reward by step:")[2].split()))
    # The rollouts can change only through update_weights. The best reward is -1, and the worst -32.
    assert len(rewards) == 5 and rewards[0] < -16 and rewards[-1] > -2, rewards


def test_rays_replicas_give_the_answers_of_one_model(folder, tmp_path):
    lines = [
        {"id": number, "prompt": "ab" * (1 + number % 5) + "c" * number} for number in range(12)
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = "--model", folder, "--cpu", "--batch-size=3", "--max-new-tokens=5"
    python("examples/ray_batch.py", tmp_path / "in.jsonl", tmp_path / "out", *flags)
    files = (tmp_path / "out").iterdir()
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    with LLM(folder, device="cpu", exact=True) as llm:
        for line, row in zip(lines, sorted(rows, key=lambda row: row["id"]), strict=True):
            settings = {"temperature": 0.7, "seed": zlib.crc32(line["prompt"].encode())}
            output = llm.generate(line["prompt"], chat=True, max_new_tokens=5, **settings)
            assert row == {**line, "text": output.text, "token_ids": output.token_ids}
