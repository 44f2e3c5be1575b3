"""With real ranks, of which one freezes or gets stuck, nothing waits for ever."""

import os
import signal
from contextlib import suppress

import openai
import pytest
from processes import children, ended
from serving import client_of, served, wait_for

from graphfence import LLM, RankError
from graphfence.distributed.launch.ranks import QUIET, Ranks

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

MICRO = ("random:micro", "--device", "cpu", "--cache-tokens", "2048")
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2")
ENDLESS = {"prompt": "a", "max_tokens": 2000, "stream": True, "extra_body": {"ignore_eos": True}}

# The command line, in which rank 1 meets a fault in the middle of its third step.
FAULTY = """
# May be forked.
import itertools, os, signal, threading
from graphfence.cli.app import main
from graphfence.inference.workers.local import Local

launch, steps = Local.launch, itertools.count()

def faulty(self, plan):
    if os.environ["RANK"] == "1" and next(steps) == 2:
        {fault}
    launch(self, plan)

Local.launch = faulty
main()
"""


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("GRAPHFENCE_HEARTBEAT_TIMEOUT", "2")


def freeze(ranks, rank):
    os.kill(next(pid for pid, each in ranks.items() if each == rank), signal.SIGSTOP)


def test_llm_names_a_frozen_rank_even_while_it_is_blocked_in_sending_to_it(impatient):
    before = children(os.getpid())
    with LLM("random:micro", 2, device="cpu", cache_tokens=8192) as llm:
        ranks = {pid: rank for pid, rank in children(os.getpid()).items() if pid not in before}
        freeze(ranks, 1)
        # These make a plan that is larger than a socket's buffer.
        bias = dict.fromkeys(range(256), 0.5)
        with pytest.raises(RankError, match="rank 1 stopped responding"):
            llm.generate(["a"] * 400, logit_bias=bias, max_new_tokens=1)
        assert ended(ranks)


@pytest.mark.parametrize(
    ("options", "launcher"),
    [(("--ranks", "2"), ()), pytest.param((), TORCHRUN, marks=pytest.mark.slow)],
    ids=["spawned", "torchrun"],
)
def test_a_frozen_rank_fails_open_requests_and_ends_the_server(impatient, options, launcher):
    with served(*MICRO, *options, launcher=launcher) as server:
        ranks = children(server.pid)
        try:
            stream = client_of(server.url).completions.create(model=MICRO[0], **ENDLESS)
            freeze(ranks, 1)
            with pytest.raises(openai.APIError, match="rank 1 stopped responding"):
                list(stream)
            # torchrun has its own exit code, and itself waits 30 s for the frozen rank.
            assert server.wait(120) == (1 if launcher else 3) and ended(ranks)
        finally:
            for pid in ranks:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        assert "error: rank 1 stopped responding" in server.stderr.read()


def test_a_second_signal_ends_a_server_that_waits_for_a_frozen_rank(monkeypatch):
    monkeypatch.setenv("GRAPHFENCE_HEARTBEAT_TIMEOUT", "1000")
    with served(*MICRO, "--ranks", "2") as server:
        ranks = children(server.pid)
        stream = client_of(server.url).completions.create(model=MICRO[0], **ENDLESS)
        freeze(ranks, 1)
        server.send_signal(signal.SIGTERM)
        server.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="the server was stopped"):
            list(stream)
        server.wait(60)
        assert ended(ranks)


@pytest.mark.parametrize(
    ("fault", "limit", "words"),
    [
        ("os.kill(os.getpid(), signal.SIGSTOP)", "HEARTBEAT", "stopped responding"),
        ("threading.Event().wait()", "STEP", "got stuck in a step"),
    ],
    ids=["frozen", "stuck"],
)
def test_a_rank_of_a_job_that_is_blocked_in_a_collective_exits_and_names_its_peer(
    fault, limit, words, capfd
):
    program = [
        "-c",
        FAULTY.format(fault=fault),
        "generate",
        *MICRO,
        "--prompt",
        "a",
        "--ignore-eos",
    ]
    # `Ranks` gives its processes the environment that torchrun does.
    with Ranks(program, 2, {f"GRAPHFENCE_{limit}_TIMEOUT": "3"}, QUIET) as job:
        wait_for(lambda: any(end.rank == 0 for end in job.exits()))
        assert {end.code for end in job.exits()} == {3}
    assert f"error: rank 1 {words}" in capfd.readouterr().err
