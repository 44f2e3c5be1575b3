"""The scheduler against a plain model, on a pretended device whose cache rows hold their text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pretend import END, PAGE, Run, plain

from graphfence.inference.scheduling.drafting import Drafting
from graphfence.inference.scheduling.request import Request

requests = st.builds(
    Request,
    prompt=st.builds(
        lambda start, length, rest: (start,) * length + tuple(rest),
        st.integers(1, 2),
        st.integers(0, 20),
        st.lists(st.integers(0, 10), min_size=1, max_size=9),
    ),
    limit=st.integers(1, 25),
    end_tokens=st.sampled_from([(), (END,)]),
    grammar=st.sampled_from([None, None, "any"]),
)
# A request comes, so many steps pass, or (None) the youngest is cancelled.
events = st.lists(st.one_of(requests, requests, st.integers(1, 6), st.none()), max_size=30)


draftings = st.builds(
    Drafting,
    tokens=st.integers(1, 6),
    context=st.sampled_from([30, 100]),
    row_cost=st.just(0.01),
    model_cost=st.sampled_from([0, 0.02]),
)


@settings(max_examples=500)
@given(
    events,
    st.integers(1, 24),
    st.integers(1, 6),
    st.integers(7, 30),
    st.integers(1, 3),
    st.booleans(),
    st.none() | draftings,
    st.sampled_from([(0,), (0,), (2,), (9,), (0, 5), (0, 6, 6), (0, 0, 4, 13), (3, 8)]),
)
def test_any_traffic_gets_the_plain_models_tokens_and_leaks_nothing(
    events, pages, slots, step_tokens, depth, grows, drafting, windows
):
    if drafting and drafting.model_cost:
        windows = (0,)
    run, cancelled = Run(pages, slots, step_tokens, depth, grows, drafting, windows), set()
    for event in events:
        if isinstance(event, Request):
            run.add(event)
        elif event is not None:
            for _ in range(event):
                run.step()
        elif run.open:
            cancelled.add(run.open[-1])
            run.end(run.open[-1])
    run.drain()
    for owner, (request, tokens) in enumerate(zip(run.requests, run.tokens, strict=True)):
        expected = plain(request)
        fits = run.fits(len(request.prompt) + len(expected) - 1)
        if owner in cancelled:
            assert tokens == expected[: len(tokens)]
        else:
            assert tokens == (expected if fits else None)


def test_prompts_that_come_together_compute_their_prefix_once():
    run = Run(pages=40, step_tokens=100)
    for last in range(4):
        run.add(Request((7,) * 16 + (last,), 1))
    run.drain()
    assert run.device.computed == 16 + 4


@pytest.mark.parametrize("windows", [(0,), (5,), (0, 5), (0, 0, 4, 13)])
def test_requests_of_different_scopes_share_no_page_in_any_table(windows):
    run = Run(pages=100, step_tokens=100, windows=windows)
    prompt = (7,) * 17
    # The last scope is spelled as the bytes of the prompt's first page.
    scopes = ["", "first", "second", "\x07\0\0\0" * PAGE]
    for scope in scopes:
        run.add(Request(prompt, 3, cache_scope=scope))
    run.step()
    pages = [page for each in run.scheduler.running.values() for t in each.tables for page in t]
    assert len(set(pages)) == len(pages) == len(scopes) * len(windows) * -(-17 // PAGE)
    run.drain()
    for scope, computed in (("third", 17), ("first", 1), ("", 1)):
        run.device.computed = 0
        run.add(Request(prompt, 1, cache_scope=scope))
        run.drain()
        assert run.device.computed == computed


def test_a_next_turn_computes_only_what_is_new():
    run = Run(pages=40, depth=3)
    run.add(Request((7,) * 10, 15))
    run.drain()
    run.add(Request((*(7,) * 10, *run.tokens[0], 1, 2), 1))
    run.device.computed = 0
    run.drain()
    # The last token of the answer was never taken in.
    assert run.device.computed == 3


def test_decodes_go_on_beside_a_long_prompt():
    run = Run(pages=40)
    run.add(Request((1,), 30))
    run.step()
    run.add(Request((2,) * 55, 1))
    for _ in range(5):
        run.step()
    assert list(map(len, run.tokens)) == [6, 1]


def test_a_full_cache_preempts_the_youngest():
    run = Run(pages=6)
    for token in (1, 2):
        run.add(Request((token,) * 5, 18))
    while not run.scheduler.preemptions:
        run.step()
    assert (list(run.scheduler.running), list(run.scheduler.waiting)) == ([0], [1])


@pytest.mark.parametrize("drafting", [None, Drafting(3, 1000, 0.01)])
def test_a_window_holds_few_pages_however_long_the_prompt_and_the_answer(drafting):
    run = Run(pages=500, drafting=drafting, windows=(0, 8, 8))
    run.add(request := Request((1,) * 100, 100))
    run.drain()
    assert run.tokens == [plain(request)]
    # Of a window's tables, each has the window, and two pages that it covers in part.
    assert 200 // PAGE < run.most_held <= 200 // PAGE + 1 + 2 * (8 // PAGE + 2)


def test_a_prefix_is_found_where_its_window_has_passed_but_not_once_that_is_gone():
    run = Run(pages=14, windows=(0, 5))
    for prompt, computed in (((7,) * 40, 40), ((7,) * 16 + (1,), 1)):
        run.device.computed = 0
        run.add(Request(prompt, 1))
        run.drain()
        assert run.device.computed == computed
    # This takes the pages that were let go first: the window's early ones.
    run.add(Request((8,) * 20, 1))
    for prompt, computed in (((7,) * 40 + (2,), 1), ((7,) * 8 + (3,), 9)):
        run.drain()
        run.device.computed = 0
        run.add(Request(prompt, 1))
        run.drain()
        assert run.device.computed == computed
    assert run.tokens == list(map(plain, run.requests))


def drafted_run(wrong_in, requests=1, model_cost=0.2):
    run = Run(1000, 64, 64, depth=3, drafting=Drafting(4, 1000, 0.02, model_cost))
    run.device.wrong_in = wrong_in
    for number in range(requests):
        run.add(Request((number % 11,), 500 if requests == 1 else 20))
    run.drain()
    return run


def test_a_right_draft_gives_all_its_tokens_in_every_step():
    assert len(drafted_run(wrong_in=0).plans) <= 2 + 500 // 5


def test_a_draft_that_is_never_right_is_tried_now_and_then():
    plans = drafted_run(wrong_in=1).plans
    # A drafted step costs 4 * (0.2 + 0.02) plain ones more.
    assert 0 < 0.88 * sum(plan.drafts > 0 for plan in plans) <= 0.03 * len(plans)
    assert any(plan.drafts for plan in plans[-100:])


def test_drafting_resumes_when_it_pays_again():
    run = Run(1000, depth=3, drafting=Drafting(4, 1000, 0.02, 0.2))
    run.device.wrong_in = 1
    run.add(Request((1,), 900))
    for _ in range(100):
        run.step()
    run.device.wrong_in = 0
    run.drain()
    assert len(run.plans) < 100 + 60 + 800 // 5


def test_a_larger_batch_drafts_less_and_then_nothing():
    found = [drafted_run(0, requests).plans[1].drafts for requests in (8, 16, 32, 33)]
    assert found == [4, 3, 1, 0]


def test_the_draft_model_takes_in_a_shared_prefix_once():
    run = Run(pages=40, step_tokens=100, drafting=Drafting(2, 100, 0.01, 0.1))
    for last in range(3):
        run.add(Request((7,) * 16 + (last,), 5))
        run.drain()
    assert sum(len(chunk.tokens) for plan in run.plans for chunk in plan.catch_up) == 16
