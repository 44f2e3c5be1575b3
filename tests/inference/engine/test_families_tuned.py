"""The newer families on the tuned ops, end to end: on a GPU, or a few steps in the interpreter."""

import pytest
import torch
from checkpoints import MORE_FAMILIES, logits_of, prompt_of, relative_error, write_checkpoint
from inference.engine.test_on_gpu import (
    Driven,
    assert_as_accurate_as_transformers,
    assert_tokens_that_float32_would_pick,
    forced_logits,
)

from graphfence import LLM
from graphfence.distributed.group import Group
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.load import load_shard
from graphfence.inference.checkpoints.weights import find_weights
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime.build import make_runner
from graphfence.inference.runtime.slots import admit
from graphfence.inference.scheduling.plan import Admission, Plan, SlotState
from graphfence.inference.scheduling.request import Sampling

tuned = pytest.importorskip("graphfence.inference.kernels.tuned")
# Between them, these families have every kind of layer.
COMPILED = ("gpt_oss", "olmo2", "gemma4_text", "qwen3_5_moe_text", "deepseek_v3")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.parametrize(
    ("family", "mode"),
    [*((each, "eager") for each in MORE_FAMILIES), *((each, "compile") for each in COMPILED)],
)
def test_a_batch_and_then_a_lone_decode_in_the_interpreter(family, mode, tmp_path):
    window = {"sliding_window": 2} if "sliding_window" in MORE_FAMILIES[family] else {}
    peer, texts = write_checkpoint(tmp_path, family, **window), [prompt_of(3), prompt_of(3, seed=1)]
    weights = find_weights(open_checkpoint(str(tmp_path)))
    decoder = Decoder(weights.spec, Group(), tuned, torch.device("cpu"), torch.float16)
    load_shard(decoder, weights)
    runner = make_runner(decoder, mode, keeps_logits=True)
    runner.grow(2)
    runner.cache.assign([(1, 0, 1), (2, 0, 2)])
    runner.cache.assign_states([SlotState(slot, entry=slot, source=slot) for slot in (1, 2)])
    admit(runner.slots, [Admission(slot, 0, Sampling()) for slot in (1, 2)], 131)
    for position, slots in enumerate([(1, 2), (1, 2), (1,)]):
        runner.slots.last_tokens[1:3] = torch.tensor(texts)[:, position]
        runner.launch(Plan(decodes=slots, longest=3))
        expected = torch.stack([logits_of(peer, texts[slot - 1])[position] for slot in slots])
        assert relative_error(runner.logits, expected) < 4 * torch.finfo(torch.float16).eps


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_every_family_is_as_accurate_as_in_transformers(family, batch, tmp_path):
    write_checkpoint(tmp_path, family)
    # Many steps, because with experts most of the error is from a few tokens that route otherwise.
    sequences = [prompt_of(1700, row) for row in range(batch)]
    assert_as_accurate_as_transformers(tmp_path, sequences, 100, "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt_oss", "olmo3"])
def test_float32_is_captured_and_gives_transformers_logits(family, tmp_path):
    peer, text = write_checkpoint(tmp_path, family), prompt_of(80)
    driven = Driven(tmp_path, dtype="float32")
    assert relative_error(forced_logits(driven, [text], 70)[0], logits_of(peer, text)[69:]) < 1e-4
    assert driven.runner.mode.stage == "replay"


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 8])
def test_replays_follow_the_routing_and_give_eager_s_bits(batch):
    """A kernel that read the routing too early would have an earlier layer's or step's."""
    texts = [prompt_of(220, row, 1000) for row in range(batch)]
    eager, replayed = (Driven("random:micro-experts", mode) for mode in ("eager", "graph"))
    assert torch.equal(forced_logits(replayed, texts, 20), forced_logits(eager, texts, 20))
    assert replayed.runner.mode.stage == "replay"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "mode", "collectives"),
    [
        ("gpt_oss", "graph", "symmetric"),
        ("gpt_oss", "reduce-overhead", "nccl"),
        ("olmo3", "graph", "symmetric"),
        ("deepseek_v3", "graph", "symmetric"),
    ],
)
def test_two_uneven_ranks_pick_tokens_that_float32_would(family, mode, collectives, tmp_path):
    exact, prompts = write_checkpoint(tmp_path, family), [prompt_of(9), prompt_of(30, seed=1)]
    with LLM(tmp_path, 2, mode=mode, dtype="float16", collectives=collectives) as llm:
        outputs = [*llm.generate(prompts, max_new_tokens=6), llm.generate([5], max_new_tokens=6)]
    for output in outputs:
        assert_tokens_that_float32_would_pick(exact, output.prompt_ids, output.token_ids)
