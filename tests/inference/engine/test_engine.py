"""Requests that join, end and fail alone, and an engine that outlives its callers' accidents."""

import itertools
import os
import signal
import subprocess
import sys
import threading
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from checkpoints import greedy_of, prompt_of, write_checkpoint

from graphfence import LLM, GraphfenceError, InputError
from graphfence.inference.kernels.reference import Reference
from graphfence.inference.scheduling.plan import Plan

LONG = {"max_new_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module", params=[1, 2], ids=["in process", "workers"])
def micro(request):
    with LLM("random:micro", request.param, device="cpu") as llm:
        yield llm


def tokens_of(outputs):
    return [output.token_ids for output in outputs]


@pytest.mark.parametrize(
    ("settings", "released"),
    [
        (
            {"temperature": 1.5, "seed": 2**40 + 7},
            [[997, 797, 129, 970, 320, 172], [41, 607, 181, 699, 854, 509]],
        ),
        (
            {"top_k": 20, "top_p": 0.8, "seed": 3},
            [[312, 37, 660, 849, 98, 118], [83, 765, 94, 94, 995, 233]],
        ),
    ],
)
def test_seeded_draws_are_those_of_the_first_release_in_any_slot(micro, settings, released):
    other = micro.stream("z", **LONG)
    next(other)
    assert tokens_of(micro.generate(["one", "three"], max_new_tokens=6, **settings)) == released


def test_streams_take_turns_in_one_thread(micro):
    streams = [micro.stream(prompt, max_new_tokens=12) for prompt in "abc"]
    texts = map("".join, zip(*itertools.zip_longest(*streams, fillvalue=""), strict=True))
    assert list(texts) == [micro.generate(prompt, max_new_tokens=12).text for prompt in "abc"]


def test_an_abandoned_stream_gives_its_pages_back(micro):
    stream = micro.stream("a" * 100, **LONG)
    next(stream)
    assert micro._engine.statistics().used_tokens >= 100
    del stream
    micro.generate("b", max_new_tokens=1)
    assert micro._engine.statistics().used_tokens == 0


def test_a_next_turn_takes_in_only_what_is_new(micro):
    first = micro.generate(prompt_of(50, seed=8), max_new_tokens=30)
    before = micro._engine.statistics().cached_tokens
    micro.generate(first.prompt_ids + first.token_ids + [1, 2], max_new_tokens=1)
    # The whole pages among the 79 tokens that went in.
    assert micro._engine.statistics().cached_tokens - before == 64


def test_the_cache_grows_under_a_running_stream(micro):
    expected, stream = micro.generate("a", max_new_tokens=40), micro.stream("a", max_new_tokens=40)
    first, before = next(stream), micro._engine.statistics().cache_tokens
    micro.generate([prompt_of(1100, seed) for seed in range(2)], max_new_tokens=2)
    assert micro._engine.statistics().cache_tokens > before
    assert first + "".join(stream) == expected.text


@pytest.mark.parametrize("seconds", [0.01, 0.04, 0.1])
def test_ctrl_c_cancels_its_call_and_nothing_else(micro, seconds):
    expected, stream = (
        micro.generate("b", max_new_tokens=100),
        micro.stream("b", max_new_tokens=100),
    )
    first = next(stream)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()
        micro.generate(["a", "c" * 300], **LONG)
    assert first + "".join(stream) == expected.text
    assert micro._engine.statistics().used_tokens == 0


FORKS = """
import os, sys
from graphfence import LLM, InputError

llm = LLM("random:micro", 2, device="cpu")
expected, stream = llm.generate("a", max_new_tokens=30), llm.stream("a", max_new_tokens=30)
first = next(stream)
if not (child := os.fork()):
    for call in (lambda: llm.generate("b"), lambda: list(stream)):
        try:
            call()
        except InputError as error:
            print("forked child" in str(error), flush=True)
    sys.exit(0)
print(os.waitpid(child, 0)[1], first + "".join(stream) == expected.text)
"""


def test_a_forked_child_is_refused_and_its_exit_leaves_the_parent_alone():
    done = subprocess.run(
        [sys.executable, "-c", FORKS], capture_output=True, text=True, timeout=200
    )
    assert (done.returncode, done.stdout.split()) == (0, ["True", "True", "0", "True"]), done.stderr


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        (prompt_of(65, vocabulary=130), "needs room for 65 tokens, but the whole cache holds 64"),
        (prompt_of(60, vocabulary=130), "needs room for 65 tokens"),
        ([130] * 40, "new token 0 are not finite"),
    ],
    ids=["too long", "outgrows it", "not finite"],
)
def test_a_request_fails_alone_and_leaves_nothing_in_its_pages(prompt, words, tmp_path):
    peer = write_checkpoint(tmp_path, "llama")
    peer.model.embed_tokens.weight.data[130] = torch.nan
    peer.lm_head.weight.data[130] = 0
    peer.save_pretrained(tmp_path)
    with LLM(tmp_path, device="cpu", cache_tokens=64) as llm:
        with pytest.raises(InputError, match=words) as raised:
            llm.generate([[1], prompt, [2]], max_new_tokens=10)
        first, failed, last = raised.value.outputs
        assert failed is None
        assert tokens_of([first, last]) == [greedy_of(peer, [token], 10) for token in (1, 2)]
        assert llm.generate([3] * 33, max_new_tokens=20).token_ids == greedy_of(peer, [3] * 33, 20)


@pytest.mark.parametrize(("tokens", "words"), [(10**13, "does not fit"), (0, "1 or more")])
def test_a_cache_that_cannot_be_is_refused(tokens, words):
    with pytest.raises(InputError, match=words):
        LLM("random:micro", device="cpu", cache_tokens=tokens)


def test_running_out_of_memory_fails_the_call_and_not_the_model():
    with LLM("random:micro", device="cpu") as llm:
        expected, full = llm.generate("a" * 40, max_new_tokens=3), torch.OutOfMemoryError("full")
        with (
            mock.patch.object(Reference, "gate_up", side_effect=full),
            pytest.raises(GraphfenceError, match="ran out of memory"),
        ):
            llm.generate("b" * 40)
        # Its pages were named as they were planned, and never filled.
        assert llm.generate("b" * 40, max_new_tokens=1).token_ids == [
            llm.logits("b" * 40)[-1].argmax()
        ]
        assert llm.generate("a" * 40, max_new_tokens=3) == expected


def test_a_second_thread_launches_on_the_ranks_own_stream():
    """A stand-in for a second GPU: a thread's current device follows its current stream."""
    entered, stream = [], object()

    def enter(given):
        entered.append((given, threading.current_thread()))
        return nullcontext()

    with LLM("random:micro", device="cpu", cache_tokens=16) as llm:
        runner = llm._engine._workers._runner
        with (
            mock.patch.object(runner, "_stream", stream),
            mock.patch.multiple("torch.cuda", stream=enter, current_blas_handle=lambda: 1),
        ):
            thread = threading.Thread(target=runner.launch, args=(Plan(decodes=(1,)),))
            thread.start()
            thread.join()
    assert entered == [(stream, thread)]
