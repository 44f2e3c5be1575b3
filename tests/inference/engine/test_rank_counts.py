"""Every rank of every rank count gives transformers' answer."""

import functools
import math
import random
from dataclasses import replace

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
from on_rank import answer_of, engine_of, run, serve
from rank_pool import on_ranks
from torch.utils._python_dispatch import TorchDispatchMode
from trainers import mostly_slow
from transformers import AutoModelForCausalLM, AutoTokenizer

from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.scheduling.request import Request, Sampling

RANKS = [1, 2, 4, 8]
PROMPTS = (prompt_of(21), prompt_of(1, seed=1), prompt_of(40, seed=2))
NEW_TOKENS = 8


def call_of(prompts, limit, sampling=None, **fields):
    return [
        Request(tuple(prompt), limit, replace(sampling or Sampling(), index=index), **fields)
        for index, prompt in enumerate(prompts)
    ]


def answers_of_each_rank(model, requests, ranks, mode="eager"):
    checkpoint = open_checkpoint(str(model))
    if ranks == 1:
        return [serve(checkpoint, requests, mode)]
    return on_ranks(serve, checkpoint, requests, mode, ranks=ranks)


def expected_of(peer, prompts):
    logits = [logits_of(peer, prompt) for prompt in prompts]
    return prompts, logits, [greedy_of(peer, prompt, NEW_TOKENS) for prompt in prompts]


def assert_equals_transformers(model, expected, ranks, mode="eager"):
    prompts, logits, tokens = expected
    requests = [call_of(prompts, NEW_TOKENS), call_of(prompts, 0, keeps_logits=True)]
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


@pytest.mark.parametrize("family", mostly_slow(FAMILIES, ["qwen3"]))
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
    request = call_of(PROMPTS, NEW_TOKENS, Sampling(1.0, top_p=0.9, seed=3))
    [alone] = answers_of_each_rank(tmp_path, [request], 1)
    assert answers_of_each_rank(tmp_path, [request], 4) == [alone] * 4


@pytest.mark.parametrize("sampling", [Sampling(1.5, seed=1), Sampling(1.5, 40, 0.95, seed=2)])
def test_all_ranks_draw_one_rank_s_tokens_and_stop_together(sampling, tmp_path):
    write_checkpoint(tmp_path, "qwen2")
    stop = tuple(range(0, 131, 9))
    request = call_of(PROMPTS, 100, sampling, end_tokens=stop)
    [alone] = answers_of_each_rank(tmp_path, [request], 1)
    assert len(set(map(len, alone[0]))) > 1
    for tokens in alone[0]:
        assert [token in stop for token in tokens] == [False] * (len(tokens) - 1) + [True]
    assert answers_of_each_rank(tmp_path, [request], 4) == [alone] * 4


def test_draws_follow_the_softmax_of_the_top_k(tmp_path):
    best = logits_of(write_checkpoint(tmp_path, "llama"), [5])[0].topk(4)
    requests = [call_of([[5]] * 64, 1, Sampling(0.5, 4, seed=seed)) for seed in range(16)]
    [answers, _] = answers_of_each_rank(tmp_path, requests, 2)
    drawn = [tokens[0] for answer in answers for tokens in answer]
    assert set(drawn) == set(best.indices.tolist())
    for token, chance in zip(best.indices, (best.values / 0.5).softmax(0), strict=True):
        deviation = math.sqrt(len(drawn) * chance * (1 - chance))
        assert abs(drawn.count(token) - len(drawn) * chance) < 4 * deviation


def under_pressure(checkpoint, requests):
    with engine_of(checkpoint, cache_tokens=320) as engine:
        return list(map(answer_of, run(engine, requests))), engine.statistics()


@functools.cache
def ragged(folder):
    """200 requests that begin in one of four ways, and transformers' tokens for them."""
    peer, draw = write_checkpoint(folder, "llama"), random.Random(0)
    starts = [prompt_of(length, seed=length) for length in (0, 16, 37, 70)]
    prompts = [draw.choice(starts) + prompt_of(draw.randint(1, 30), 100 + n) for n in range(200)]
    limits = [draw.randint(1, 40) for _ in prompts]
    longest = max(map(len, prompts))
    tokens = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    out = peer.generate(tokens, attention_mask=mask, max_new_tokens=40, do_sample=False)
    expected = [row[longest:][:limit] for row, limit in zip(out.tolist(), limits, strict=True)]
    return [Request(tuple(p), limit) for p, limit in zip(prompts, limits, strict=True)], expected


@pytest.mark.parametrize("ranks", [1, 3])
def test_ragged_requests_that_share_prefixes_in_a_cache_too_small(ranks, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / "ragged"
    requests, expected = ragged(folder)
    arguments = open_checkpoint(str(folder)), requests
    found = (
        on_ranks(under_pressure, *arguments, ranks=3) if ranks > 1 else [under_pressure(*arguments)]
    )
    for tokens, statistics in found:
        assert tokens == expected
        assert statistics.preemptions > 0 and statistics.cached_tokens > 2000
        assert (statistics.used_tokens, statistics.cache_tokens) == (0, 320)


def scores_of(checkpoint, requests):
    with engine_of(checkpoint) as engine:
        run(engine, [replace(request, scores_prompt=False) for request in requests])
        return [
            (each.token_ids, each.prompt_logprobs + each.logprobs, each.top_logprobs)
            for each in run(engine, requests)
        ]


def test_log_probabilities_of_a_cached_prompt_and_its_answer_on_narrow_shards(tmp_path):
    peer = write_checkpoint(tmp_path, "llama")
    sampling = Sampling(2.0, seed=1, presence_penalty=1.0)
    requests = call_of(PROMPTS, 5, sampling, logprobs=20, scores_prompt=True)
    found, *others = on_ranks(scores_of, open_checkpoint(str(tmp_path)), requests, ranks=8)
    assert others == [found] * 7
    for prompt, (tokens, logprobs, best) in zip(PROMPTS, found, strict=True):
        text = prompt + tokens
        expected = logits_of(peer, text[:-1]).log_softmax(-1)
        assert logprobs == pytest.approx(
            expected[range(len(text) - 1), text[1:]].tolist(), abs=1e-4
        )
        top = expected[-5:].topk(20)
        assert [[token for token, _ in row] for row in best] == top.indices.tolist()
        torch.testing.assert_close(torch.tensor(best)[..., 1], top.values, atol=1e-4, rtol=0)


def summed_dtypes(checkpoint):
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "all_reduce" in op.name():
                seen.add((len(args[0]), args[0].dtype))
            return op(*args, **(kwargs or {}))

    with engine_of(checkpoint, dtype="bfloat16") as engine, Watch():
        run(engine, [Request((1, 2, 3), 2)])
    return seen


def test_prefill_and_decode_sum_across_ranks_in_float32():
    seen, _ = on_ranks(summed_dtypes, open_checkpoint("random:micro"))
    assert seen == {(3, torch.float32), (1, torch.float32)}
