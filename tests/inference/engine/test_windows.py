"""Layers with a window give back the pages that they have passed."""

from dataclasses import replace

import pytest
import torch
from checkpoints import greedy_of, logits_of, prompt_of, write_checkpoint
from draft_traffic import answers, traffic
from hypothesis import given
from hypothesis import strategies as st
from on_rank import engine_of, run

from graphfence import LLM
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.seeded.weights import seeded_spec
from graphfence.inference.models import read
from graphfence.inference.runtime.page_layout import by_window
from graphfence.inference.scheduling.request import Request

SLIDING, FULL = "sliding_attention", "full_attention"
# Two tensors and three tables, of which the last is half empty.
MIXED = {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "sliding_window": 20,
}


def spec_of(windows):
    spec = seeded_spec("random:micro")
    attention, [mlp] = spec.layers[0].mixer, spec.layers[0].feed_forwards
    return replace(spec, layers=tuple(read.layers(attention, mlp, windows=windows)))


@given(st.lists(st.sampled_from([0, 8, 8, 8, 100, 10**6]), min_size=1, max_size=70))
def test_no_two_layers_share_a_place_and_none_loses_what_it_sees(windows):
    layout = by_window(spec_of(windows))
    assert len(set(zip(layout.tables, layout.places, strict=True))) == len(windows)
    assert set(layout.tables) == set(range(len(layout.windows)))
    for table, window in zip(layout.tables, windows, strict=True):
        assert layout.windows[table] in (0, window)


@pytest.mark.parametrize(
    ("windows", "tables"),
    [([128, 0] * 12, (0, 128)), ([9] * 32, (9,)), ([0] * 27 + [9], (0,)), ([0] * 32, (0,))],
)
def test_tables_are_made_where_they_save_memory(windows, tables):
    assert by_window(spec_of(windows)).windows == tables


@pytest.mark.parametrize(
    ("family", "fields", "ranks", "length"), [("ministral", MIXED, 2, 130), ("mistral", {}, 1, 900)]
)
def test_a_sequence_outgrows_the_caches_size(family, fields, ranks, length, tmp_path):
    peer, prompt = write_checkpoint(tmp_path, family, **fields), prompt_of(length)
    with LLM(tmp_path, ranks, device="cpu", cache_tokens=96) as llm:
        assert llm.generate(prompt, max_new_tokens=20).token_ids == greedy_of(peer, prompt, 20)
        torch.testing.assert_close(llm.logits(prompt), logits_of(peer, prompt), atol=1e-4, rtol=0)


def assert_greedy(peer, outputs, margin):
    for each in outputs:
        logits = logits_of(peer, each.prompt_ids + each.token_ids)[len(each.prompt_ids) - 1 : -1]
        assert (logits[range(len(logits)), each.token_ids] >= logits.amax(1) - margin).all()


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="plain"),
        pytest.param({"draft": "ngram"}, id="ngram"),
        pytest.param({"mode": "compile"}, id="compile", marks=pytest.mark.slow),
        *(
            pytest.param(
                {"device": "cuda", "dtype": "float16", "mode": mode, "draft": "ngram"},
                id=f"gpu-{mode}",
                marks=pytest.mark.gpu,
            )
            for mode in ("graph", "reduce-overhead")
        ),
    ],
)
def test_prefixes_and_preemption_leave_transformers_tokens(options, tmp_path):
    peer, on_gpu = write_checkpoint(tmp_path, "ministral", **MIXED), "device" in options
    requests = [(Request((n,) * 9, 90), 0) for n in range(3)] + traffic(2, 10, [{}])
    options = {**options, "cache_tokens": 144}
    found, counts = answers(open_checkpoint(str(tmp_path)), requests, options)
    assert counts.preemptions and counts.cached_tokens and not counts.used_tokens
    assert_greedy(peer, found, 0.05 if on_gpu else 1e-4)


def test_the_cache_takes_the_memory_that_its_size_says(tmp_path):
    write_checkpoint(tmp_path, "ministral")
    with engine_of(open_checkpoint(str(tmp_path)), cache_tokens=320) as engine:
        run(engine, [Request((1,), 1)])
        states = engine._workers._runner.cache.states
        tensors = {state["keys"].data_ptr(): state["keys"] for state in states}
    # Two layers of three KV heads, and the null page.
    assert sum(each.numel() for each in tensors.values()) == (2 * 320 + 16) * 3 * 8
