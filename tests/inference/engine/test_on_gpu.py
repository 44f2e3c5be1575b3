"""The tuned path, end to end. GRAPHFENCE_TEST_MODEL names a folder to use instead of SmolLM2."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checkpoints import (
    EAGER,
    FAMILIES,
    SMOL,
    logits_of,
    prompt_of,
    relative_error,
    write_checkpoint,
)
from on_rank import answer_of, engine_of, run
from transformers import AutoModelForCausalLM, AutoTokenizer

from graphfence import LLM
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.weights import find_weights
from graphfence.inference.kernels.batch import PAGE_TOKENS
from graphfence.inference.runtime.build import load_decoder, make_runner
from graphfence.inference.runtime.job import alone
from graphfence.inference.runtime.options import MODES, resolve_options
from graphfence.inference.scheduling.plan import Plan
from graphfence.inference.scheduling.request import Request, Sampling
from graphfence.inference.scheduling.scheduler import Scheduler

pytestmark = pytest.mark.gpu
PAGES = 512
TEXT = (
    "The river runs past the old town and into the sea. In the spring the water is high, and "
    "people come from far away to see it. There is a small school on the hill where children "
    "learn to read and write. When the day is over they walk home, and the light goes out. "
)


class Driven:
    """A runner whose steps the test asks for one by one."""

    def __init__(self, model, mode="graph", dtype="bfloat16"):
        options = resolve_options(mode, "cuda", dtype)
        weights = find_weights(open_checkpoint(str(model)))
        self.runner = make_runner(load_decoder(weights, options, alone(options)), mode, True)
        self.runner.grow(PAGES)

    def prefill(self, prompts, sampling=Sampling(), room=200):  # noqa: B008
        """The logits after each prompt. One at a time, so that none decodes yet."""
        per_state, self.slots, found = self.runner.cache.layout.pages_per_state, [], []
        scheduler = Scheduler(PAGE_TOKENS, PAGES, pages_per_state=per_state)
        self.longest, spare = max(map(len, prompts)) + room, range(room // PAGE_TOKENS + 1)
        for row, prompt in enumerate(prompts):
            # With a limit of 1 it keeps its slot, and its pages for `room` tokens more.
            scheduler.add(row, Request(tuple(prompt), 1, sampling))
            while step := scheduler.plan():
                self.runner.launch(step.plan)
            running = scheduler.running[row]
            more = [(running.slot, len(running.pages) + n, scheduler.pages.take()) for n in spare]
            self.runner.cache.assign(more)
            self.slots.append(running.slot)
            found.append(self.runner.logits[:1].clone())
        return torch.cat(found)

    def decode(self, tokens=None):
        if tokens is not None:
            self.runner.slots.last_tokens[self.slots] = tokens.int()
        self.runner.launch(Plan(decodes=tuple(self.slots), longest=self.longest))
        return self.runner.logits[: len(self.slots)].clone()


def forced_logits(driven, sequences, start):
    """[sequences, tokens, vocabulary]: a prefill of `start` tokens, then a step for each other."""
    prompts = [tokens[:start] for tokens in sequences]
    found = [driven.prefill(prompts, room=len(sequences[0]) - start)]
    found += map(driven.decode, torch.tensor(sequences, device="cuda").T[start:])
    return torch.stack(found, dim=1).cpu()


def assert_as_accurate_as_transformers(model, sequences, start, dtype):
    def theirs(dtype):
        peer = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype), **EAGER)
        peer.cuda()
        return torch.stack([logits_of(peer, tokens)[start - 1 :] for tokens in sequences])

    exact = theirs("float32")
    ours = relative_error(forced_logits(Driven(model, dtype=dtype), sequences, start), exact)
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
    eager, driven = Driven("random:micro", "eager"), Driven("random:micro", mode)
    for seed, stage in enumerate(["warm-up", "record", "replay"]):
        prompts = [prompt_of(20, seed)]
        found = [torch.cat([each.prefill(prompts), each.decode()]) for each in (eager, driven)]
        assert driven.runner.mode.stage == stage
        assert relative_error(found[1], found[0]) < 2 * torch.finfo(torch.bfloat16).eps
    driven.runner.close()


@pytest.mark.parametrize("batch", [1, 8])
def test_a_thousand_replays_give_the_same_bits(batch):
    driven = Driven("random:1b")
    driven.prefill([prompt_of(600, row) for row in range(batch)], Sampling(0.8, 50, 0.9, seed=1))
    slots, first = driven.runner.slots, None
    tokens, positions = slots.last_tokens.clone(), slots.last_positions.clone()
    for _ in range(1000):
        slots.last_tokens.copy_(tokens)
        slots.last_positions.copy_(positions)
        found = torch.cat([driven.decode().flatten(), slots.last_tokens])
        first = found if first is None else first
        assert torch.equal(found, first)


def assert_tokens_that_float32_would_pick(exact, prompt, tokens, top_k=1):
    logits = logits_of(exact, [*prompt, *tokens])[len(prompt) - 1 : -1]
    chosen = logits[range(len(tokens)), tokens]
    assert (chosen > logits.topk(top_k).values[:, -1] - 0.05 * logits.std()).all()
    return logits


@pytest.mark.parametrize(
    ("mode", "dtype", "cache_tokens"),
    [
        ("graph", "float16", None),
        ("graph", "float16", 640),
        ("graph", "float32", 640),
        ("reduce-overhead", "float16", None),
    ],
)
def test_ragged_requests_with_settings_of_their_own(mode, dtype, cache_tokens, tmp_path):
    # The windowed family gives pages back, which takes the pressure off a small cache.
    family = "llama" if cache_tokens else "qwen2"
    exact, draw = write_checkpoint(tmp_path, family).cuda(), random.Random(0)
    samplings = [Sampling(), Sampling(1.0, 3), Sampling(logit_bias=((7, 1000.0),))]
    requests = [
        Request(
            tuple(prompt_of(draw.choice([0, 40, 300])) + prompt_of(draw.randint(1, 60), 1 + n)),
            draw.randint(1, 90),
            samplings[n % 3],
            logprobs=draw.choice([None, 0]),
        )
        for n in range(200)
    ]
    with engine_of(open_checkpoint(str(tmp_path)), mode, cache_tokens, dtype, "cuda") as engine:
        generations = run(engine, requests)
        assert bool(engine.statistics().preemptions) == bool(cache_tokens)
    for request, generation in zip(requests, generations, strict=True):
        tokens = answer_of(generation)
        assert len(tokens) == request.limit
        if request.sampling.logit_bias:
            assert set(tokens) == {7}
            continue
        top_k = request.sampling.top_k or 1
        logits = assert_tokens_that_float32_would_pick(exact, request.prompt, tokens, top_k)
        if request.logprobs is not None:
            expected = logits.log_softmax(1)[range(len(tokens)), tokens].tolist()
            assert generation.logprobs == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("mode", ["reduce-overhead", "graph"])
def test_threads_on_streams_of_their_own_get_one_threads_tokens(mode):
    def answer(length):
        with torch.cuda.stream(torch.cuda.Stream()):
            return llm.generate(prompt_of(length, length), max_new_tokens=20).token_ids

    with LLM("random:micro", mode=mode, dtype="float32") as llm, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(1, 13))) == list(map(answer, range(1, 13)))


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
            assert_tokens_that_float32_would_pick(exact, output.prompt_ids, output.token_ids, top_k)


def test_a_new_length_of_prompt_is_captured_in_its_first_call_and_gives_eager_s_logits():
    prompts = [prompt_of(length) for length in (100, 300, 700)]
    graphs, eager = Driven("random:micro"), Driven("random:micro", "eager")
    assert torch.equal(graphs.prefill(prompts), eager.prefill(prompts))
    captured = [shape for shape in graphs.runner.mode._graphs if shape[0] == "forward"]
    # Only the first length is warmed up.
    assert len(captured) == 2
