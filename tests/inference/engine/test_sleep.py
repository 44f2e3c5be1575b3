"""`sleep` frees what a trainer needs, and `wake` gives the same model back."""

import weakref

import pytest
import torch
from checkpoints import ALL_FAMILIES, write_checkpoint
from trainers import PROMPT, answers, mostly_slow

from graphfence import LLM, GraphfenceError, InputError
from graphfence.inference.runtime.runner import Runner
from graphfence.inference.workers import local

SLOW = pytest.mark.slow


def cache_of(llm):
    states = llm._engine._workers._runner.cache.states
    return [weakref.ref(each.untyped_storage()) for state in states for each in state.values()]


@pytest.mark.parametrize("family", mostly_slow(ALL_FAMILIES, ["qwen2", "qwen3_5_text"]))
def test_each_family_frees_its_cache_and_answers_as_before(family, tmp_path, monkeypatch):
    write_checkpoint(tmp_path, family)
    # Eager mode needs no collection, which is slow in a process that has run many tests.
    monkeypatch.setattr("gc.collect", lambda: 0)
    with LLM(tmp_path, device="cpu") as llm:
        before, cache = answers(llm), cache_of(llm)
        llm.sleep()
        assert cache and not any(each() is not None for each in cache)
        llm.wake()
        assert answers(llm) == before
        assert llm._engine.statistics().cached_tokens == 0


@SLOW
def test_compiled_code_does_not_keep_the_cache():
    with LLM("random:micro", device="cpu", mode="compile") as llm:
        before, cache = answers(llm), cache_of(llm)
        llm.sleep()
        assert not any(each() is not None for each in cache)
        llm.wake()
        assert answers(llm) == before


def test_a_call_while_asleep_is_refused_and_spawned_ranks_wake_with_their_draft():
    options = {"draft": "random:micro", "cache_tokens": 256}
    with LLM("random:micro", 2, device="cpu", exact=True, **options) as llm:
        before, text = answers(llm), llm.generate("a", max_new_tokens=20).text
        start = next(stream := llm.stream("a", max_new_tokens=20))
        llm.wake(), llm.sleep(), llm.sleep()
        assert start + "".join(stream) == text
        for call in (
            lambda: llm.generate(PROMPT),
            lambda: next(llm.stream("a")),
            lambda: llm.logits(PROMPT),
            lambda: llm.score(PROMPT, [1]),
            lambda: llm.update_weights({}),
        ):
            with pytest.raises(InputError, match=r"asleep: call wake\(\)"):
                call()
        llm.wake(), llm.wake()
        assert answers(llm) == before and llm._engine.statistics().cache_tokens == 256
        llm.sleep()
    with pytest.raises(InputError, match="closed"):
        llm.wake()


def out_of_memory(*_, **__):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    "shortage",
    [
        (Runner, "__init__", out_of_memory),
        (local, "affordable_pages", lambda *_: 3),
    ],
    ids=["weights", "cache"],
)
def test_with_no_room_it_sleeps_on_and_can_wake_later(shortage, monkeypatch):
    with LLM("random:micro", device="cpu", cache_tokens=256) as llm:
        before = answers(llm)
        llm.sleep()
        with monkeypatch.context() as patch, pytest.raises(GraphfenceError, match="still asleep"):
            patch.setattr(*shortage)
            llm.wake()
        with pytest.raises(InputError, match="asleep"):
            llm.generate(PROMPT)
        llm.wake()
        assert answers(llm) == before


@pytest.mark.gpu
@pytest.mark.parametrize("weights", [None, "int4"])
@pytest.mark.parametrize("mode", ["eager", "compile", "reduce-overhead", "graph"])
def test_a_gpu_gets_its_memory_back(mode, weights):
    with LLM("random:micro", mode=mode, weights=weights, cache_tokens=1 << 20, exact=True) as llm:
        before = answers(llm)
        for _ in range(2):
            assert answers(llm) == answers(llm) == before
            parameters = list(llm._engine._workers._runner.decoder.parameters())
            cache = sum(each().nbytes() for each in {*cache_of(llm)})
            awake = torch.cuda.memory_reserved()
            llm.sleep()
            assert not any(each.is_cuda for each in parameters)
            assert torch.cuda.memory_reserved() <= awake - 0.9 * cache
            llm.wake()
        assert answers(llm) == before
