"""The families with other norms, fused tensors or experts give transformers' answer."""

import pytest
import torch
from checkpoints import (
    MORE_FAMILIES,
    greedy_of,
    logits_of,
    prompt_of,
    relative_error,
    write_checkpoint,
)
from on_rank import serve
from rank_pool import on_ranks
from transformers import AutoModelForCausalLM, AutoTokenizer

from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.scheduling.request import Request

PROMPTS = (prompt_of(21), prompt_of(1, seed=1), prompt_of(40, seed=2))
NEW_TOKENS = 8
SLOW = pytest.mark.slow


def expected_of(peer, prompts):
    logits = [logits_of(peer, prompt) for prompt in prompts]
    return prompts, logits, [greedy_of(peer, prompt, NEW_TOKENS) for prompt in prompts]


def assert_equals_transformers(model, peer, rank_counts, mode="eager", prompts=PROMPTS):
    assert_gives(model, expected_of(peer, prompts), rank_counts, mode)


def assert_gives(model, expected, rank_counts, mode="eager"):
    prompts, logits, tokens = expected
    requests = [
        [Request(tuple(prompt), NEW_TOKENS) for prompt in prompts],
        [Request(tuple(prompt), 0, keeps_logits=True) for prompt in prompts],
    ]
    arguments = open_checkpoint(str(model)), requests, mode
    for ranks in rank_counts:
        found = on_ranks(serve, *arguments, ranks=ranks) if ranks > 1 else [serve(*arguments)]
        for our_tokens, our_logits in found:
            assert our_tokens == tokens
            for ours, theirs in zip(our_logits, logits, strict=True):
                assert relative_error(ours, theirs) < 1e-4


@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_each_family_at_1_3_and_4_ranks(family, tmp_path, caplog):
    peer = write_checkpoint(tmp_path, family, shard_size="60KB")
    assert_equals_transformers(tmp_path, peer, (1, 3, 4))
    assert "no use for" not in caplog.text


@pytest.mark.parametrize(
    "family",
    [each if each == "gpt_oss" else pytest.param(each, marks=SLOW) for each in MORE_FAMILIES],
)
def test_each_family_compiled(family, tmp_path):
    peer = write_checkpoint(tmp_path, family)
    assert_equals_transformers(tmp_path, peer, (2,), "compile", PROMPTS[:1])


def test_all_ranks_give_a_tie_to_the_lower_experts(tmp_path):
    peer = write_checkpoint(tmp_path, "mixtral")
    for layer in peer.model.layers:
        layer.mlp.gate.weight.data[:] = 0
    peer.save_pretrained(tmp_path)
    # transformers' `topk` has no rule for ties, so it is left with only the experts that win.
    fewer = write_checkpoint(tmp_path / "fewer", "mixtral", num_local_experts=3)
    theirs = peer.state_dict()
    fewer.load_state_dict({name: theirs[name][: len(x)] for name, x in fewer.state_dict().items()})
    assert_equals_transformers(tmp_path, fewer, (1, 3), prompts=PROMPTS[:1])


@SLOW
@pytest.mark.parametrize(
    "model",
    [
        "ibm-granite/granite-4.0-350m",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "allenai/OLMo-2-0425-1B-Instruct",
    ],
)
def test_trained_weights(model):
    prompt = AutoTokenizer.from_pretrained(model).encode("The old town lies by the river, and")
    peer = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    expected = expected_of(peer, (prompt,))
    del peer
    assert_gives(model, expected, (1, 3, 4))
