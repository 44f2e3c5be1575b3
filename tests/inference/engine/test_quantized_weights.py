"""Narrow weights with the engine's other options."""

from dataclasses import replace

import pytest
import torch
from checkpoints import prompt_of, relative_error, write_checkpoint
from exact_runs import Circumstances, alone, answers
from quantizers import RECORDED
from rank_pool import on_ranks
from safetensors.torch import load_file

from graphfence import LLM, InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.config import read_config
from graphfence.inference.checkpoints.quantized.config import REPACKINGS
from graphfence.inference.checkpoints.seeded.configs import seeded_config
from graphfence.inference.checkpoints.weights import find_weights
from graphfence.inference.runtime.exact import exact_spec, require_whole_words
from graphfence.inference.scheduling.request import Request, Sampling

REQUESTS = [
    Request(tuple(prompt_of(4) * 3), 4, Sampling(), logprobs=2),
    Request(tuple(prompt_of(5, seed=1)), 3, Sampling(1.0, seed=5)),
]


@pytest.mark.parametrize("case", [*REPACKINGS, "gptq4-desc-act", "gptq4-experts"])
def test_exact_bits_at_3_ranks_with_a_draft_are_those_of_1_without(case, tmp_path):
    if case in REPACKINGS:
        write_checkpoint(tmp_path, "llama", intermediate_size=300, num_hidden_layers=1)
        checkpoint = open_checkpoint(str(tmp_path), weights=case)
    else:
        checkpoint = open_checkpoint(str(RECORDED / case))
    given = Circumstances(draft="ngram")
    expected = alone(given, checkpoint, REQUESTS)
    for found, _ in on_ranks(answers, given, checkpoint, REQUESTS, ranks=3):
        assert found == expected


def test_exact_kernels_refuse_heads_that_begin_inside_a_word():
    weights = find_weights(open_checkpoint("random:micro", weights="int4"))
    require_whole_words(replace(weights, spec=exact_spec(weights.spec, tuned=True)))
    _, spec = read_config(seeded_config("random:micro") | {"head_dim": 12})
    with pytest.raises(InputError, match="this model's is 12"):
        require_whole_words(replace(weights, spec=exact_spec(spec, tuned=True)))


@pytest.mark.slow
def test_compiled_on_two_ranks():
    folder = RECORDED / "gptq4-desc-act"
    with LLM(folder, 2, device="cpu", mode="compile") as llm:
        found = llm.logits(prompt_of(19))
    assert relative_error(found, load_file(folder / "logits.safetensors")["logits"]) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [*REPACKINGS, "gptq4-desc-act", "gptq4-experts", "gptq8-v2", "awq"]
)
def test_a_gpu_has_the_cpu_s_answers_at_every_batch_size(case):
    model, weights = ("random:micro", case) if case in REPACKINGS else (RECORDED / case, None)
    prompts = [prompt_of(length, length) for length in (1, 7, 50, 200)]
    with LLM(model, weights=weights, device="cpu") as llm:
        expected = [llm.logits(prompt) for prompt in prompts]
    with LLM(model, weights=weights, device="cuda", dtype="float16") as llm:
        for prompt, logits in zip(prompts, expected, strict=True):
            found = llm.logits(prompt).cpu()
            # By the median, since a router's near tie may fall either way.
            errors = (found - logits).norm(dim=-1) / logits.norm(dim=-1)
            assert errors.median() < 20 * torch.finfo(torch.float16).eps


ALL_FP8 = {"weights": "fp8", "activations": "fp8", "kv_cache_dtype": "fp8"}


@pytest.mark.parametrize(
    ("device", "mode", "ranks"),
    [
        ("cpu", "eager", 3),
        pytest.param("cpu", "compile", 2, marks=pytest.mark.slow),
        pytest.param("cuda", "graph", 3, marks=pytest.mark.gpu),
        pytest.param("cuda", "reduce-overhead", 1, marks=pytest.mark.gpu),
    ],
)
def test_exact_holds_with_fp8_activations_and_an_fp8_cache(device, mode, ranks):
    checkpoint = open_checkpoint("random:micro-experts", **ALL_FP8)
    dtype = "float32" if device == "cpu" else "bfloat16"
    given = Circumstances(device=device, mode=mode, dtype=dtype)
    expected = alone(given, checkpoint, REQUESTS)
    if ranks == 1:
        assert answers(given, checkpoint, REQUESTS)[0] == expected
        return
    for found, _ in on_ranks(answers, given, checkpoint, REQUESTS, ranks=ranks, device=device):
        assert found == expected


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["random:micro", "random:micro-experts"])
def test_fp8_on_a_gpu_costs_no_more_accuracy_than_its_definition(model):
    prompts = [prompt_of(length, length) for length in (1, 50, 200)]

    def logits(**options):
        with LLM(model, **options) as llm:
            return torch.cat([llm.logits(prompt) for prompt in prompts])

    unrounded = logits(device="cpu", weights="fp8")
    defined, found = (logits(device=device, **ALL_FP8) for device in ("cpu", "cuda"))
    assert relative_error(found, unrounded) < 1.25 * relative_error(defined, unrounded)
