"""Longrope gives transformers' answers on both sides of its switch, and across it."""

import pytest
from checkpoints import (
    against_transformers,
    logits_of,
    prompt_of,
    relative_error,
    write_checkpoint,
)
from exact_runs import Circumstances, alone, answers
from on_rank import answer_of, engine_of, run, serve
from rank_pool import on_ranks

from graphfence import LLM
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.scheduling.plan import STEP_TOKENS
from graphfence.inference.scheduling.request import Request

SLOW = pytest.mark.slow
SWITCH = 37
TEXT = prompt_of(60)


def write(folder, switch=SWITCH, window=None):
    lengths = {"original_max_position_embeddings": switch, "max_position_embeddings": 4 * switch}
    return write_checkpoint(folder, "phi3", sliding_window=window, **lengths)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("longrope")
    return folder, write(folder)


def recomputed(peer, prompt, count):
    """Greedy tokens and their log-probabilities, each from the whole text before it."""
    text, logprobs = list(prompt), []
    for _ in range(count):
        best = logits_of(peer, text)[-1].log_softmax(0).max(0)
        text.append(best.indices.item())
        logprobs.append(best.values.item())
    return text[len(prompt) :], logprobs


def test_a_prompt_s_length_chooses_the_frequencies_of_all_its_tokens(model):
    folder, peer = model
    with LLM(folder, device="cpu") as llm:
        found = [llm.logits(TEXT[:length]) for length in (SWITCH, SWITCH + 1)]
        whole = prompt_of(4 * SWITCH)
        assert relative_error(llm.logits(whole), logits_of(peer, whole)) < 1e-4
    for logits in found:
        assert relative_error(logits, logits_of(peer, TEXT[: len(logits)])) < 1e-4
    assert relative_error(found[0], found[1][:-1]) > 0.01


@pytest.mark.parametrize("draft", [None, "ngram", pytest.param("itself", marks=SLOW)])
def test_sequences_cross_the_switch_in_one_batch_and_share_only_their_own_pages(draft, model):
    folder, peer = model
    draft = str(folder) if draft == "itself" else draft
    with engine_of(open_checkpoint(str(folder)), draft=draft) as engine:
        # The first two calls have the same first two pages, on the two sides of the switch.
        for lengths, cached in [((33,), [0]), ((40,), [32]), ((33, 36, 37, 38, 50), None)]:
            requests = [Request(tuple(TEXT[:length]), 8, logprobs=0) for length in lengths]
            found = run(engine, requests)
            for request, generation in zip(requests, found, strict=True):
                tokens, logprobs = recomputed(peer, request.prompt, 8)
                assert answer_of(generation) == tokens
                assert generation.logprobs == pytest.approx(logprobs, abs=1e-4)
            assert cached in (None, [each.cached_tokens for each in found])


def test_a_long_prompt_finds_none_of_a_short_one_s_pages(model):
    with engine_of(open_checkpoint(str(model[0]))) as engine:
        calls = [run(engine, [Request(tuple(TEXT[:length]), 1)]) for length in (33, 40, 35, 50)]
    assert [generation.cached_tokens for [generation] in calls] == [0, 0, 32, 32]


@pytest.mark.parametrize(
    ("ranks", "mode", "window"),
    [
        (1, "eager", 20),
        pytest.param(3, "eager", None, marks=SLOW),
        pytest.param(4, "eager", 20, marks=SLOW),
        pytest.param(1, "compile", None, marks=SLOW),
    ],
)
def test_several_turns_give_the_tokens_of_transformers(ranks, mode, window, tmp_path):
    peer, text, calls, expected = write(tmp_path, window=window), [], [], []
    for turn in range(3):
        text += prompt_of(12, seed=turn)
        calls.append([Request(tuple(text), 9)])
        expected.append([recomputed(peer, text, 9)[0]])
        text += expected[-1][0]
    arguments = open_checkpoint(str(tmp_path)), calls, mode
    for found in on_ranks(serve, *arguments, ranks=ranks) if ranks > 1 else [serve(*arguments)]:
        assert found == expected


@SLOW
def test_preemption_and_chunks_leave_exact_bits_alone(model):
    checkpoint = open_checkpoint(str(model[0]))
    requests = [Request(tuple(TEXT[start:30]), 22, logprobs=1) for start in (0, 0, 3, 9)]
    given = Circumstances(1, cache_tokens=112)
    found, statistics = answers(given, checkpoint, requests)
    assert statistics.preemptions > 0 and found == alone(given, checkpoint, requests)


@SLOW
def test_a_chunk_that_ends_before_the_switch_is_rotated_for_its_whole_prompt(tmp_path):
    peer, prompt = write(tmp_path, switch=STEP_TOKENS + 5), prompt_of(STEP_TOKENS + 9)
    with LLM(tmp_path, device="cpu") as llm:
        assert relative_error(llm.logits(prompt), logits_of(peer, prompt)) < 1e-4


@pytest.mark.parametrize("switch", [10, 26])
def test_parity_agrees_with_transformers_wherever_the_switch_is(switch, tmp_path):
    write(tmp_path, switch)
    assert {run.agrees for run in against_transformers(tmp_path).runs} == {True}


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["graph", "reduce-overhead"])
def test_a_captured_step_follows_the_switch(mode, model):
    folder, peer = model
    with LLM(folder, mode=mode, dtype="float32") as llm:
        found = llm.generate([TEXT[:20], TEXT[:30], TEXT[:40]], max_new_tokens=24)
    for output in found:
        assert output.token_ids == recomputed(peer, output.prompt_ids, 24)[0]
