"""Recurrent state and its snapshots, on a pretended device whose states hold their text."""

import random

import pytest
from pretend import END, PAGE, Run, plain

from graphfence.inference.scheduling.drafting import Drafting
from graphfence.inference.scheduling.request import Request

DRAFTINGS = [
    None,
    Drafting(5, 1000, 0.01),
    Drafting(3, 1000, 0.01, model_cost=0.02),
    Drafting(4, 1000, 0.01, model_cost=0.02, recurrent=True),
]


def text_of(length, seed=0):
    return tuple(random.Random(seed).choices(range(1, 11), k=length))


def next_request(draw, run):
    """A new prompt, or one that takes over a part of an earlier conversation."""
    start = ()
    if run.requests and draw.random() < 0.8:
        earlier = draw.randrange(len(run.requests))
        prompt = run.requests[earlier].prompt
        whole = (*prompt, *(run.tokens[earlier] or ()))
        start = draw.choice([whole, prompt, prompt[:-2], whole[: draw.randrange(len(whole))]])
    return Request(
        start + text_of(draw.choice([1, 1, 2, 2, 5, 5, 9, 9, 70]), draw.randrange(3)),
        limit=draw.randint(1, 35),
        end_tokens=draw.choice([(), (END,)]),
        grammar=draw.choice([None, None, "any"]),
        cache_scope=draw.choice(["", "", "", "other"]),
    )


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 600), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_any_traffic_gets_the_plain_models_tokens_and_leaks_no_state(seeds):
    preemptions = reuses = 0
    for seed in seeds:
        draw, cancelled, drafting = random.Random(seed), set(), DRAFTINGS[seed % len(DRAFTINGS)]
        has_model = drafting and drafting.model_cost
        run = Run(
            pages=draw.choice([14, 18, 22, 30, 200]),
            slots=draw.choice([1, 4, 9, 9]),
            step_tokens=draw.choice([10, 23, 200]),
            depth=draw.randint(1, 3),
            grows=draw.random() < 0.5,
            drafting=drafting,
            windows=(0,) if has_model else draw.choice([(0,), (0,), (0, 5), (9,)]),
            pages_per_state=draw.choice([1, 4, 1000]),
        )
        run.device.wrong_in = draw.choice([0, 1, 2, 4])
        for _ in range(12):
            run.add(next_request(draw, run))
            for _ in range(draw.choice([0, 0, 0, 1, 4, 20])):
                run.step()
            if run.open and draw.random() < 0.2:
                cancelled.add(owner := draw.choice(run.open))
                run.end(owner)
        run.drain()
        for owner, (request, tokens) in enumerate(zip(run.requests, run.tokens, strict=True)):
            expected = plain(request)
            if owner in cancelled:
                assert tokens == expected[: len(tokens)], seed
            else:
                fits = run.fits(len(request.prompt) + len(expected) - 1)
                assert tokens == (expected if fits else None), seed
        preemptions += run.scheduler.preemptions
        reuses += sum(each.source != each.entry for plan in run.plans for each in plan.states)
    assert preemptions > 10 and reuses > 100


def prefilled(run, *prompts, limit=1, **fields):
    """How many tokens of these prompts had to be computed."""
    first = len(run.plans)
    for prompt in prompts:
        run.add(Request(prompt, limit, **fields))
    run.drain()
    assert run.tokens[-1] == plain(run.requests[-1])
    return sum(len(chunk.tokens) for plan in run.plans[first:] for chunk in plan.chunks)


@pytest.mark.parametrize("drafting", DRAFTINGS)
@pytest.mark.parametrize("answer", range(20, 25))
def test_a_next_turn_starts_at_the_last_full_page_of_the_answer(answer, drafting):
    run = Run(pages=100, depth=3, drafting=drafting, pages_per_state=1000)
    talk = text_of(10)
    prefilled(run, talk, limit=answer)
    for turn in range(3):
        talk += tuple(run.tokens[-1])
        # The last token of an answer is never taken in.
        left = 1 + (len(talk) - 1) % PAGE
        talk += text_of(6, seed=turn)
        assert prefilled(run, talk, limit=answer) == left + 6


@pytest.mark.parametrize("length", range(40, 40 + PAGE))
def test_a_next_turn_that_rewrites_the_answer_starts_near_the_end_of_the_prompt(length):
    run = Run(pages=100, depth=3, pages_per_state=1000)
    talk = text_of(length)
    prefilled(run, talk, limit=30)
    for turn in range(3):
        talk = (*talk[:-PAGE], 0, *text_of(20, seed=turn))
        assert prefilled(run, talk, limit=30) < 21 + PAGE


def test_a_shared_prefix_is_reused_up_to_the_grid_and_then_up_to_the_branch():
    run = Run(pages=400, step_tokens=100, pages_per_state=10)
    shared = text_of(50 * PAGE)
    found = [prefilled(run, shared + (last,) * 30) for last in range(3)]
    assert found == [50 * PAGE + 30, (50 - 32) * PAGE + 30, 30]


def test_prompts_that_come_together_wait_a_step_for_each_others_snapshots():
    run = Run(pages=400, step_tokens=1000, pages_per_state=10)
    assert prefilled(run, *[text_of(10 * PAGE + 1)] * 4) == 10 * PAGE + 1 + 3 * (PAGE + 1)
    assert len(run.plans) == 2


def test_a_snapshot_serves_only_its_own_scope():
    run = Run(pages=100, pages_per_state=4)
    prompt = text_of(5 * PAGE)
    found = [prefilled(run, prompt, cache_scope=scope) for scope in ("a", "b", "", "a", "b")]
    assert found == [5 * PAGE] * 3 + [PAGE] * 2


def test_a_snapshot_is_evicted_with_its_page():
    run = Run(pages=10, pages_per_state=1)
    prefilled(run, text_of(5 * PAGE))
    [first] = run.scheduler.states.pool._by_hash
    prefilled(run, text_of(10 * PAGE, seed=1))
    assert first not in run.scheduler.states.pool._by_hash


def test_the_oldest_snapshot_is_evicted_though_its_pages_stay():
    run = Run(pages=100, pages_per_state=1000)
    prompts = [text_of(3 * PAGE, seed) for seed in range(6)]
    for prompt in prompts:
        prefilled(run, prompt)
    # One of the six entries is needed to run, which leaves five snapshots.
    assert [prefilled(run, each) for each in prompts[::-1]] == [PAGE] * 5 + [3 * PAGE]


@pytest.mark.parametrize("grows", [False, True])
def test_no_more_sequences_run_than_there_are_states(grows):
    run = Run(pages=100, slots=20, step_tokens=100, grows=grows, pages_per_state=50)
    prefilled(run, *(text_of(2, seed) for seed in range(20)), limit=5)
    assert max(len(plan.decodes) for plan in run.plans) == 6 + 100 // 50


def test_a_large_batch_does_not_evict_the_snapshot_of_its_shared_prefix():
    run = Run(pages=400, slots=5, step_tokens=100, pages_per_state=400)
    prompt = text_of(10 * PAGE)
    assert prefilled(run, *[prompt] * 15, limit=30) == 10 * PAGE + 14 * PAGE


def test_a_preempted_sequence_resumes_from_a_snapshot():
    run = Run(pages=20, pages_per_state=1)
    computed = prefilled(run, text_of(6 * PAGE), text_of(9 * PAGE, seed=1), limit=4 * PAGE)
    assert run.scheduler.preemptions == 1
    assert computed < (6 + 9 + 9) * PAGE
