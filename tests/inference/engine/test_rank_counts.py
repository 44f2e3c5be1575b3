"""Every rank of every rank count gives transformers' answer."""

import functools
import math

import pytest
import torch
from checkpoints import (
    FAMILIES,
    SMOL,
    greedy_of,
    logits_of,
    prompt_of,
    relative_error,
    write_checkpoint,
)
from on_rank import serve
from rank_pool import on_ranks
from transformers import AutoModelForCausalLM, AutoTokenizer

from graphfence.inference.checkpoints.checkpoint import find_weights, open_checkpoint
from graphfence.inference.engine.request import Request, Sampling

RANKS = [1, 2, 4, 8]
PROMPTS = (prompt_of(21), prompt_of(1, seed=1), prompt_of(40, seed=2))
NEW_TOKENS = 8


def answers_of_each_rank(model, requests, ranks, mode="eager"):
    weights = find_weights(open_checkpoint(str(model)))
    if ranks == 1:
        return [serve(weights, requests, mode)]
    return on_ranks(serve, weights, requests, mode, ranks=ranks)


def expected_of(peer, prompts):
    logits = [logits_of(peer, prompt) for prompt in prompts]
    return prompts, logits, [greedy_of(peer, prompt, NEW_TOKENS) for prompt in prompts]


def assert_equals_transformers(model, expected, ranks, mode="eager"):
    prompts, logits, tokens = expected
    requests = [Request(prompts, (NEW_TOKENS,) * len(prompts)), Request(prompts, ())]
    for our_tokens, our_logits in answers_of_each_rank(model, requests, ranks, mode):
        assert our_tokens == tokens
        for ours, theirs in zip(our_logits, logits, strict=True):
            assert relative_error(ours, theirs) < 1e-4


@functools.cache
def smol():
    peer = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    return expected_of(peer, (AutoTokenizer.from_pretrained(SMOL).encode("The old town lies by"),))


@pytest.mark.parametrize(
    ("ranks", "mode"),
    [*((ranks, "eager") for ranks in RANKS), pytest.param(2, "compile", marks=pytest.mark.slow)],
)
def test_trained_weights(ranks, mode):
    assert_equals_transformers(SMOL, smol(), ranks, mode)


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_a_batch_of_unequal_prompts(family, ranks, tmp_path):
    peer = write_checkpoint(tmp_path, family, shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_equals_transformers(tmp_path, expected_of(peer, PROMPTS), ranks)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_compiled(family, tmp_path):
    peer = write_checkpoint(tmp_path, family)
    assert_equals_transformers(tmp_path, expected_of(peer, PROMPTS[:1]), 2, "compile")


def test_a_bias_counts_once(tmp_path):
    peer = write_checkpoint(tmp_path, "llama")
    for layer in peer.model.layers:
        layer.self_attn.o_proj.bias.data *= 20
        layer.mlp.down_proj.bias.data *= 20
    peer.save_pretrained(tmp_path)
    assert_equals_transformers(tmp_path, expected_of(peer, PROMPTS[:1]), 4)


def test_a_tied_head_is_gathered_once(tmp_path):
    peer = write_checkpoint(tmp_path, "llama", tie_word_embeddings=True)
    assert_equals_transformers(tmp_path, expected_of(peer, PROMPTS[:1]), 4)


def test_eight_ranks_share_two_kv_heads(tmp_path):
    peer = write_checkpoint(tmp_path, "llama", num_attention_heads=12, num_key_value_heads=2)
    assert_equals_transformers(tmp_path, expected_of(peer, PROMPTS[:1]), 8)


def test_padding_of_the_vocabulary_is_never_drawn(tmp_path):
    peer = write_checkpoint(tmp_path, "llama", num_hidden_layers=1)
    peer.model.layers[0].mlp.down_proj.bias.data[0] = 1e3
    peer.lm_head.weight.data[:, 0] -= 10
    peer.save_pretrained(tmp_path)
    assert logits_of(peer, PROMPTS[0]).max() < -20, "a padding logit of 0 would win"
    request = Request(PROMPTS, (NEW_TOKENS,) * 3, Sampling(1.0, top_p=0.9, seed=3))
    [alone] = answers_of_each_rank(tmp_path, [request], 1)
    assert answers_of_each_rank(tmp_path, [request], 4) == [alone] * 4


@pytest.mark.parametrize("sampling", [Sampling(1.5, seed=1), Sampling(1.5, 40, 0.95, seed=2)])
def test_all_ranks_draw_one_rank_s_tokens_and_stop_together(sampling, tmp_path):
    write_checkpoint(tmp_path, "qwen2")
    stop = frozenset(range(0, 131, 9))
    request = Request(PROMPTS, (100,) * 3, sampling, stop)
    [alone] = answers_of_each_rank(tmp_path, [request], 1)
    assert len(set(map(len, alone[0]))) > 1
    for tokens in alone[0]:
        assert [token in stop for token in tokens] == [False] * (len(tokens) - 1) + [True]
    assert answers_of_each_rank(tmp_path, [request], 4) == [alone] * 4


def test_draws_follow_the_softmax_of_the_top_k(tmp_path):
    best = logits_of(write_checkpoint(tmp_path, "llama"), [5])[0].topk(4)
    requests = [Request(((5,),) * 64, (1,) * 64, Sampling(0.5, 4, seed=seed)) for seed in range(16)]
    [answers, _] = answers_of_each_rank(tmp_path, requests, 2)
    drawn = [tokens[0] for answer in answers for tokens in answer]
    assert set(drawn) == set(best.indices.tolist())
    for token, chance in zip(best.indices, (best.values / 0.5).softmax(0), strict=True):
        deviation = math.sqrt(len(drawn) * chance * (1 - chance))
        assert abs(drawn.count(token) - len(drawn) * chance) < 4 * deviation
