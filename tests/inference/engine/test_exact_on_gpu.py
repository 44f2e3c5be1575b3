"""`exact` on the tuned path. GRAPHFENCE_TEST_MODEL names a folder to use instead of SmolLM2."""

import functools
import os
import random
from dataclasses import replace

import pytest
import torch
from checkpoints import ALL_FAMILIES, SMOL, logits_of, prompt_of, relative_error, write_checkpoint
from exact_runs import Circumstances, alone, answers
from inference.engine.test_exact import requests_of
from inference.engine.test_on_gpu import TEXT
from rank_pool import on_ranks
from transformers import AutoModelForCausalLM, AutoTokenizer

from graphfence import LLM
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.seeded import configs as shapes
from graphfence.inference.runtime.options import MODES

pytestmark = pytest.mark.gpu
MODEL = os.environ.get("GRAPHFENCE_TEST_MODEL", SMOL)
ON_GPU = Circumstances(device="cuda", dtype="bfloat16", cache_tokens=320, collectives="nccl")


@functools.cache
def trained():
    checkpoint, requests = open_checkpoint(MODEL), requests_of(0, 12, 4000)
    return checkpoint, requests, alone(ON_GPU, checkpoint, requests)


def under(circumstances, checkpoint, requests, ranks):
    if ranks == 1:
        return [answers(circumstances, checkpoint, requests)[0]]
    found = on_ranks(answers, circumstances, checkpoint, requests, ranks=ranks, device="cuda")
    return [each for each, _ in found]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_trained_weights_give_the_same_bits(ranks, mode):
    checkpoint, requests, expected = trained()
    # Where eight ranks take turns on one card, an all-reduce lasts 0.16 s.
    given, count = replace(ON_GPU, seed=ranks, mode=mode), 4 if ranks == 8 else None
    assert under(given, checkpoint, requests[:count], ranks) == [expected[:count]] * ranks


@pytest.mark.parametrize(
    ("ranks", "changes"), [(2, {"collectives": "symmetric"}), (1, {"draft": "ngram"})]
)
def test_the_collectives_and_a_draft_change_nothing(ranks, changes):
    checkpoint, requests, expected = trained()
    given = replace(ON_GPU, mode="graph", **changes)
    assert under(given, checkpoint, requests, ranks) == [expected] * ranks


def test_without_exact_the_bits_differ():
    (checkpoint, requests, _), given = trained(), replace(ON_GPU, exact=False)
    assert under(given, checkpoint, requests, 1) != [alone(given, checkpoint, requests)]


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_each_family(family, tmp_path):
    write_checkpoint(tmp_path, family)
    checkpoint, requests = open_checkpoint(str(tmp_path)), requests_of(1, 4)
    expected = alone(ON_GPU, checkpoint, requests)
    assert under(replace(ON_GPU, mode="graph"), checkpoint, requests, 3) == [expected] * 3


@pytest.mark.parametrize("exact", [True, False])
def test_a_thousand_repeats_under_changing_load(exact):
    draw, found = random.Random(0), set()
    prompt = AutoTokenizer.from_pretrained(MODEL).encode(TEXT)
    with LLM(MODEL, exact=exact) as llm:
        for repeats in [1] * 20 + [2, 4, 8, 16, 24, 44] * 10:
            others = [prompt_of(draw.randint(1, 900), n, 4000) for n in range(draw.randint(0, 40))]
            prompts = draw.sample([prompt] * repeats + others, repeats + len(others))
            counts = [64 if each is prompt else draw.randint(1, 80) for each in prompts]
            limits = [{"max_new_tokens": count} for count in counts]
            outputs = llm.generate(prompts, settings=limits, temperature=0, logprobs=0)
            for each, output in zip(prompts, outputs, strict=True):
                if each is prompt:
                    found.add((tuple(output.token_ids), tuple(output.logprobs)))
    assert (len(found) == 1) == exact


def test_the_tiles_of_a_large_model_give_the_same_bits(monkeypatch):
    monkeypatch.setitem(shapes._CONFIGS["8b"], "num_hidden_layers", 2)
    prompts, found = [prompt_of(150, seed, 4000) for seed in range(400)], []
    for batch in (1, 12, 40, 200, 400):
        with LLM("random:8b", exact=True) as llm:
            first, *_ = llm.generate(prompts[:batch], max_new_tokens=48, temperature=0, logprobs=2)
        found.append((first.token_ids, first.logprobs))
    assert found == [found[0]] * 5


def test_it_is_no_less_accurate_than_the_default():
    tokens = AutoTokenizer.from_pretrained(MODEL).encode(TEXT * 4)
    expected = logits_of(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), tokens)
    errors = []
    for exact in (False, True):
        with LLM(MODEL, mode="eager", exact=exact) as llm:
            errors.append(relative_error(llm.logits(tokens), expected))
    assert errors[1] <= errors[0]
