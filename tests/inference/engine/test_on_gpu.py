"""The tuned path, end to end. GRAPHFENCE_TEST_MODEL names a folder to use instead of SmolLM2."""

import os

import pytest
import torch
from checkpoints import FAMILIES, SMOL, logits_of, prompt_of, relative_error, write_checkpoint
from graphfence.inference.engine.request import Sampling
from transformers import AutoModelForCausalLM, AutoTokenizer

from graphfence import LLM
from graphfence.inference.checkpoints.checkpoint import find_weights, open_checkpoint
from graphfence.inference.runtime.build import load_decoder, make_runner
from graphfence.inference.runtime.job import alone
from graphfence.inference.runtime.options import MODES, resolve_options

pytestmark = pytest.mark.gpu
TEXT = (
    "The river runs past the old town and into the sea. In the spring the water is high, and "
    "people come from far away to see it. There is a small school on the hill where children "
    "learn to read and write. When the day is over they walk home, and the light goes out. "
)


def runner_for(model, mode="graph", dtype="bfloat16"):
    options = resolve_options(mode, "cuda", dtype)
    weights = find_weights(open_checkpoint(str(model)))
    return make_runner(load_decoder(weights, options, alone(options)), mode)


def forced_logits(runner, sequences, start):
    """[sequences, tokens, vocabulary]: a prefill of `start` tokens, then a step for each other."""
    prompts = [tokens[:start] for tokens in sequences]
    runner.begin(prompts, len(sequences[0]) - start + 1)
    found = [runner.prefill(prompts).clone()]
    for column in torch.tensor(sequences, device="cuda").T[start:]:
        runner.state.tokens.copy_(column[:, None])
        found.append(runner.decode().clone())
    return torch.stack(found, dim=1).cpu()


def assert_as_accurate_as_transformers(model, sequences, start, dtype):
    def theirs(dtype):
        peer = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).cuda()
        return torch.stack([logits_of(peer, tokens)[start - 1 :] for tokens in sequences])

    exact = theirs("float32")
    ours = relative_error(forced_logits(runner_for(model, dtype=dtype), sequences, start), exact)
    allowed = relative_error(theirs(dtype), exact)
    print(f"{dtype}, batch {len(sequences)}: ours {ours:.5f}, transformers {allowed:.5f}")
    assert ours <= 1.25 * allowed


@pytest.mark.parametrize(("dtype", "batch"), [("bfloat16", 1), ("bfloat16", 4), ("float16", 1)])
def test_trained_weights_are_as_accurate_as_in_transformers(dtype, batch):
    model = os.environ.get("GRAPHFENCE_TEST_MODEL", SMOL)
    vocabulary = open_checkpoint(model).spec.vocabulary
    tokens = [t for t in AutoTokenizer.from_pretrained(model).encode(TEXT * 4) if t < vocabulary]
    sequences = [tokens[7 * row :][:160] for row in range(batch)]
    assert_as_accurate_as_transformers(model, sequences, 40, dtype)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_as_accurate_as_in_transformers(family, tmp_path):
    write_checkpoint(tmp_path, family)
    assert_as_accurate_as_transformers(tmp_path, [prompt_of(2100)], 2060, "bfloat16")


@pytest.mark.parametrize("mode", ["reduce-overhead", "graph"])
def test_the_third_call_replays_and_all_three_equal_eager(mode):
    eager, runner = runner_for("random:micro", "eager"), runner_for("random:micro", mode)
    for seed, stage in enumerate(["warm-up", "record", "replay"]):
        prompts, found = [prompt_of(20, seed)], []
        for each in (eager, runner):
            each.begin(prompts, 2)
            found.append(torch.cat([each.prefill(prompts).clone(), each.decode().clone()]))
        assert runner.mode.stage == stage
        assert relative_error(found[1], found[0]) < 2 * torch.finfo(torch.bfloat16).eps
    runner.close()


@pytest.mark.parametrize("batch", [1, 8])
def test_a_thousand_replays_give_the_same_bits(batch):
    runner, prompts = runner_for("random:1b"), [prompt_of(600, row) for row in range(batch)]
    runner.begin(prompts, 8, Sampling(0.8, 50, 0.9, seed=1))
    runner.prefill(prompts)
    state, first = runner.state, None
    tokens, positions = state.tokens.clone(), state.positions.clone()
    for _ in range(1000):
        state.tokens.copy_(tokens)
        state.positions.copy_(positions)
        found = torch.cat([runner.decode(), state.tokens], dim=1)
        first = found if first is None else first
        assert torch.equal(found, first)


@pytest.mark.parametrize("collectives", ["nccl", "symmetric"])
@pytest.mark.parametrize("mode", MODES)
def test_two_uneven_ranks_pick_tokens_that_float32_would(mode, collectives, tmp_path):
    exact = write_checkpoint(tmp_path, "llama")
    prompts = [prompt_of(9), prompt_of(30, seed=1)]
    with LLM(tmp_path, 2, mode=mode, collectives=collectives) as llm:
        greedy = llm.generate(prompts, max_new_tokens=6)
        drawn = llm.generate(prompts, max_new_tokens=6, top_k=3, seed=0)
    for outputs, top_k in ((greedy, 1), (drawn, 3)):
        for output in outputs:
            logits = logits_of(exact, output.prompt_ids + output.token_ids)[-7:-1]
            chosen = logits[range(6), output.token_ids]
            assert (chosen > logits.topk(top_k).values[:, -1] - 0.05 * logits.std()).all()
