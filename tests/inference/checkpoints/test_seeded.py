"""The `random:` models have real shapes, the same weights as their peer, and varied routing."""

import pytest
import torch
from checkpoints import logits_of, prompt_of, relative_error

from graphfence import LLM
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.seeded import configs as shapes
from graphfence.inference.checkpoints.seeded.peer import seeded_peer
from graphfence.inference.checkpoints.weights import find_weights
from graphfence.inference.kernels.reference import reference

NARROWER = {"hidden_size": 128, "vocab_size": 500, "head_dim": 16, "pad_token_id": None}
NARROWER |= {"intermediate_size": 32, "moe_intermediate_size": 16}


def shrink(monkeypatch, name, **fields):
    monkeypatch.setitem(shapes._CONFIGS, name, shapes._CONFIGS[name] | NARROWER | fields)
    return f"random:{name}"


@pytest.mark.parametrize(
    ("name", "held", "read"),
    [
        ("30b-a3b", 61.1, 6.08),
        ("gpt-oss-20b", 13.7, 3.71),
        ("glm-4.7-flash", 59.9, 7.16),
        # Its five full layers hold their key projections twice, which adds 0.03.
        ("gemma4-26b-a4b", 50.5, 7.67),
    ],
)
def test_the_gigabytes_are_those_of_the_real_model(name, held, read):
    weights = find_weights(open_checkpoint(f"random:{name}"))
    shard = weights.spec.shards(1)[0]
    assert weights.bytes_held(shard, torch.bfloat16) / 1e9 == pytest.approx(held, abs=0.06)
    assert weights.bytes_per_step(shard, torch.bfloat16) / 1e9 == pytest.approx(read, abs=0.01)


@pytest.mark.parametrize(
    ("name", "read", "state"),
    [
        ("qwen3.5-9b", 15.9, 24 * 32),
        ("qwen3.5-27b", 51.2, 48 * 48),
        ("qwen3.5-35b-a3b", 5.9, 30 * 32),
    ],
)
def test_a_recurrent_model_has_the_weights_and_the_state_of_the_real_one(name, read, state):
    """`state` counts the heads of all delta nets, each of which has a memory of 64 KiB."""
    weights = find_weights(open_checkpoint(f"random:{name}"))
    shard = weights.spec.shards(1)[0]
    assert weights.bytes_per_step(shard, torch.bfloat16) / 1e9 == pytest.approx(read, abs=0.05)
    # Beside it a head has its length, and a ring of four rows with five vectors and a decay each.
    head_bytes = (1 << 16) + 4 * (1 + 4 * (5 * 128 + 1))
    assert weights.spec.entry_bytes(shard, torch.bfloat16, paged=False) == state * head_bytes


@pytest.mark.parametrize(
    "name",
    [
        *("30b-a3b", "gpt-oss-20b", "gemma3-12b", "olmo3-7b", "phi4-14b", "glm-4.7-flash"),
        *("gemma4-26b-a4b", "qwen3.5-35b-a3b"),
    ],
)
def test_transformers_is_given_the_same_weights(name, monkeypatch):
    # Qwen3.5 has attention only in every fourth layer.
    model = shrink(monkeypatch, name, num_hidden_layers=4 if "qwen3.5" in name else 2)
    spec = open_checkpoint(model).spec
    peer = seeded_peer(shapes.seeded_config(model), spec, "cpu", torch.float32)
    with LLM(model, device="cpu") as llm:
        assert relative_error(llm.logits(prompt_of(9)), logits_of(peer, prompt_of(9))) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["30b-a3b", "gpt-oss-20b", "gemma4-26b-a4b"])
def test_eight_tokens_use_nearly_as_many_experts_as_chance_would(name, monkeypatch):
    """In each layer of the whole depth. Shared experts would flatter a batch's speed."""
    model, used, route = shrink(monkeypatch, name, hidden_size=512), [], reference.route

    def watched(*arguments, **options):
        routing = route(*arguments, **options)
        eights = routing.experts[64:128].view(8, -1)
        used.append(sum(len(each.unique()) for each in eights) / 8)
        return routing

    monkeypatch.setattr(reference, "route", watched)
    with LLM(model, device="cpu") as llm:
        llm.logits(prompt_of(128, vocabulary=500))
    spec = open_checkpoint(model).spec
    count, chosen = spec.experts.count, spec.experts.chosen
    assert len(used) == len(spec.layers)
    assert min(used) > 0.9 * count * (1 - (1 - chosen / count) ** 8)
