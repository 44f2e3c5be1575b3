"""Masks that are computed during a forward pass, in parallel, or in the background."""

import math
import re
import threading

import pytest

from graphfence import LLM
from graphfence.codec import Codec
from graphfence.inference.engine import masks
from graphfence.inference.engine.engine import Engine
from graphfence.inference.workers.commands import Sample

# Each place allows other tokens than the one before, so a mask that is a step late shows.
PATTERN = "([a-f][0-9][X-Z]){9}"
SCHEMA = {"type": "string", "pattern": f"^{PATTERN}$"}
PROMPTS = [letter * (9 + number) for number, letter in enumerate("abcdef")]
SETTINGS = [
    {"json_schema": SCHEMA if number else None, "seed": number, "temperature": 1.0, "logprobs": 1}
    for number in range(len(PROMPTS))
]


@pytest.fixture(scope="module")
def llm():
    with LLM("random:micro", 1, device="cpu", cache_tokens=4096) as llm:
        yield llm


@pytest.fixture(autouse=True)
def no_mask_is_slow(monkeypatch):
    monkeypatch.setattr(masks, "_SLOW_MASK_SECONDS", math.inf)
    monkeypatch.setattr(masks, "_SLOW_BATCH_SECONDS", math.inf)


def tokens_of(llm):
    outputs = llm.generate(PROMPTS, settings=SETTINGS, max_new_tokens=30)
    assert all(re.fullmatch(f'"{PATTERN}"', each.text) for each in outputs[1:])
    assert all(len(each.logprobs) == len(each.token_ids) for each in outputs)
    return [each.token_ids for each in outputs]


@pytest.mark.parametrize("are_slow", [False, True])
@pytest.mark.parametrize(
    "how", [{"ranks": 1}, {"cache_tokens": 96}, pytest.param({"ranks": 2}, marks=pytest.mark.slow)]
)
def test_steps_in_flight_and_slow_masks_change_no_token(llm, monkeypatch, how, are_slow):
    expected = tokens_of(llm)
    monkeypatch.setattr(Engine, "_depth", lambda _: 3)
    if are_slow:
        monkeypatch.setattr(masks, "_SLOW_MASK_SECONDS", -1)
        monkeypatch.setattr(masks, "_SLOW_BATCH_SECONDS", -1)
    with LLM("random:micro", device="cpu", **how) as ahead:
        assert tokens_of(ahead) == expected
        assert bool(ahead._engine.statistics().preemptions) == ("cache_tokens" in how)


def test_a_request_with_a_schema_is_in_every_step_of_a_full_pipeline(llm, monkeypatch):
    monkeypatch.setattr(Engine, "_depth", lambda _: 3)
    before = llm._engine.statistics().steps
    outputs = llm.generate(["a", "b"], settings=[{}, {"json_schema": SCHEMA}], max_new_tokens=12)
    assert [len(each.token_ids) for each in outputs] == [12, 12]
    assert llm._engine.statistics().steps - before == 12


def test_others_go_on_while_a_slow_mask_is_computed(llm, monkeypatch):
    timed, released = masks._timed_mask, threading.Event()

    def stuck_in_the_background(matcher):
        if threading.current_thread() is not threading.main_thread():
            released.wait()
        return timed(matcher)

    monkeypatch.setattr(masks, "_SLOW_MASK_SECONDS", -1)
    monkeypatch.setattr(masks, "_timed_mask", stuck_in_the_background)
    slow = llm.stream("a", json_schema=SCHEMA, max_new_tokens=30)
    try:
        assert next(slow) == '"'
        assert len(llm.generate("b", max_new_tokens=8, ignore_eos=True).token_ids) == 8
    finally:
        released.set()
    assert re.fullmatch(f'{PATTERN}"', "".join(slow))


def test_masks_reach_the_ranks_that_follow():
    codec, command = Codec([Sample]), Sample(((1, b"\x00\xff"),))
    assert codec.loads(codec.dumps(command)) == command
