"""With `exact`, nothing but a request itself decides its bits."""

import copy
import functools
import random
from dataclasses import replace

import pytest
import torch
from checkpoints import ALL_FAMILIES, SMOL, logits_of, prompt_of, relative_error, write_checkpoint
from exact_runs import Circumstances, alone, answers
from rank_pool import on_ranks
from transformers import AutoModelForCausalLM, AutoTokenizer

from graphfence import LLM, InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.scheduling.request import Request, Sampling

SAMPLINGS = [
    Sampling(),
    Sampling(1.3, seed=5),
    Sampling(0.9, 30, 0.9, seed=6),
    Sampling(1.1, seed=7, presence_penalty=0.5, repetition_penalty=1.2),
]


def requests_of(seed, count=8, vocabulary=131):
    """They share prefixes, repeat themselves, and reach past a chunk of attention."""
    draw = random.Random(seed)
    starts = [prompt_of(length, length, vocabulary) for length in (35, 125, 0)]
    prompts = [
        starts[n % 3] + prompt_of(draw.randint(1, 4), n, vocabulary) * 3 for n in range(count)
    ]
    return [
        Request(tuple(prompt), draw.randint(2, 9), SAMPLINGS[n % 4], logprobs=3)
        for n, prompt in enumerate(prompts)
    ]


def under(circumstances, checkpoint, requests, ranks):
    if ranks == 1:
        return [answers(circumstances, checkpoint, requests)]
    return on_ranks(answers, circumstances, checkpoint, requests, ranks=ranks, device="cpu")


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def written(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, write_checkpoint(folder, family)

    return written


@pytest.mark.parametrize(("seed", "family"), list(enumerate(ALL_FAMILIES)))
def test_a_request_s_bits_do_not_follow_its_circumstances(seed, family, folder_of):
    checkpoint, requests = open_checkpoint(str(folder_of(family)[0])), requests_of(seed, 5)
    dtype, ranks = ["float32", "bfloat16"][seed % 2], [2, 3, 4, 8, 1][seed % 5]
    given = Circumstances(seed, dtype=dtype, cache_tokens=176)
    expected = alone(given, checkpoint, requests)
    for found, statistics in under(given, checkpoint, requests, ranks):
        assert found == expected
        assert statistics.cached_tokens > 0


@pytest.mark.parametrize(("ranks", "dtype"), [(1, "float32"), (3, "bfloat16")])
def test_preemption_changes_nothing_and_without_exact_the_bits_differ(ranks, dtype, folder_of):
    checkpoint = open_checkpoint(str(folder_of("llama")[0]))
    requests = [replace(each, prompt=each.prompt[-14:], limit=22) for each in requests_of(0, 4)]
    given = Circumstances(1, dtype=dtype, cache_tokens=96)
    [(found, statistics), *_] = under(given, checkpoint, requests, ranks)
    assert statistics.preemptions > 0 and found == alone(given, checkpoint, requests)
    given = replace(given, exact=False)
    [(found, _), *_] = under(given, checkpoint, requests, ranks)
    assert found != alone(given, checkpoint, requests)


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("llama", 1),
        *(pytest.param(family, 2, marks=pytest.mark.slow) for family in ALL_FAMILIES),
    ],
)
def test_compiling_changes_nothing(family, ranks, folder_of):
    checkpoint = open_checkpoint(str(folder_of(family)[0]))
    requests = [replace(each, sampling=SAMPLINGS[2]) for each in requests_of(0, 3)]
    given = Circumstances(0, "compile", "bfloat16")
    for found, _ in under(given, checkpoint, requests, ranks):
        assert found == alone(given, checkpoint, requests)


def test_scoring_a_text_gives_the_logprobs_with_which_it_was_drawn(folder_of):
    checkpoint, requests = open_checkpoint(str(folder_of("qwen3")[0])), requests_of(3, 4)
    drawn = alone(Circumstances(), checkpoint, requests)
    texts = [
        replace(request, prompt=request.prompt + tuple(answer.tokens), limit=1, scores_prompt=True)
        for request, answer in zip(requests, drawn, strict=True)
    ]
    [(scored, _), *_] = under(Circumstances(), checkpoint, texts, 3)
    for answer, text in zip(drawn, scored, strict=True):
        assert text.prompt_logprobs[-len(answer.tokens) :] == answer.logprobs


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_is_no_less_accurate_than_the_default(dtype, folder_of):
    """The judge is float64: in float32 transformers would share the default's roundings."""
    errors = torch.zeros(2)
    for family in ALL_FAMILIES:
        (folder, peer), prompt = folder_of(family), prompt_of(40)
        expected = logits_of(copy.deepcopy(peer).double(), prompt)
        for exact in (False, True):
            with LLM(folder, device="cpu", dtype=dtype, exact=exact) as llm:
                errors[int(exact)] += relative_error(llm.logits(prompt), expected)
    assert errors[1] <= errors[0]


def test_logprobs_are_transformers_and_ties_have_one_order(tmp_path):
    peer = write_checkpoint(tmp_path, "llama")
    peer.lm_head.weight.data[1::2] = peer.lm_head.weight.data[0]
    peer.save_pretrained(tmp_path)
    request = Request(tuple(prompt_of(9)), 12, SAMPLINGS[1], logprobs=20)
    [([found], _), *_] = under(Circumstances(), open_checkpoint(str(tmp_path)), [request], 8)
    expected = logits_of(peer, [*request.prompt, *found.tokens[:-1]])[-12:].log_softmax(-1)
    assert found.logprobs == pytest.approx(expected[range(12), found.tokens].tolist(), abs=1e-5)
    for row, best in zip(found.top_logprobs, expected.topk(20).values, strict=True):
        assert [value for _, value in row] == pytest.approx(best.tolist(), abs=1e-5)
        assert list(row) == sorted(row, key=lambda pair: (-pair[1], pair[0]))
    assert any(len({value for _, value in row}) < 20 for row in found.top_logprobs)


@pytest.mark.parametrize(("bias", "fits"), [(2.0**20, True), (2.0**40, False)])
def test_an_outlier_fits_and_an_overflow_is_an_error(bias, fits, tmp_path):
    peer = write_checkpoint(tmp_path, "llama")
    peer.model.layers[0].mlp.down_proj.bias.data[3] = bias
    peer.save_pretrained(tmp_path)
    with LLM(tmp_path, device="cpu", exact=True) as llm:
        if fits:
            assert relative_error(llm.logits([1, 2]), logits_of(peer, [1, 2])) < 1e-5
            return
        for call in (llm.generate, llm.logits):
            with pytest.raises(InputError, match="overflow"):
                call([1, 2])


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "cos", "sin"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_pytorch_s_functions_treat_every_element_alike(name, dtype):
    x = torch.rand(1000, dtype=dtype, generator=torch.Generator().manual_seed(0)) * 20
    function = getattr(torch, name)
    assert torch.equal(function(x), torch.cat([function(part) for part in x.split(3)]))


@pytest.mark.slow
def test_trained_weights():
    prompt = AutoTokenizer.from_pretrained(SMOL).encode("The old town lies by")
    requests = [Request(tuple(prompt[n:]), 4, SAMPLINGS[n], logprobs=3) for n in range(3)]
    expected = alone(Circumstances(), open_checkpoint(SMOL), requests)
    for ranks in (3, 8):
        assert under(Circumstances(), open_checkpoint(SMOL), requests, ranks)[0][0] == expected
    theirs = logits_of(AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float64), prompt)
    errors = []
    for exact in (False, True):
        with LLM(SMOL, device="cpu", exact=exact) as llm:
            errors.append(relative_error(llm.logits(prompt), theirs))
    assert errors[1] <= errors[0]
