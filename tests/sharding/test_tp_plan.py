"""`parallelize` with no plan, against the whole transformers model that it started from."""

import copy
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
from checkpoints import SMOL
from rank_pool import on_ranks
from tiny_families import compare, relative_error, tiny
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from graphfence import InputError, parallelize

# Of 6 query heads, 2 ranks get 4 and 2. Each of the 2 KV heads is needed by some of 3 ranks.
SHAPES = [(2, {"num_key_value_heads": 3}), (3, {})]
FAMILIES = ["llama", "qwen3_moe", "gemma3_text", "phi3", "olmo2", "gpt_oss"]
MORE_FAMILIES = ["qwen2", "mixtral", "cohere", "glm4", "llama4_text", "starcoder2", "olmoe"]


@pytest.mark.parametrize(("ranks", "changes"), SHAPES)
@pytest.mark.parametrize(
    "family", [*FAMILIES, *(pytest.param(each, marks=pytest.mark.slow) for each in MORE_FAMILIES)]
)
def test_a_family_generates_and_trains_like_the_whole_model(family, ranks, changes):
    results = on_ranks(compare, family, changes, ranks=ranks)
    for result in results:
        assert result["logits"] < 1e-5 and result["same tokens"]
        assert result["training"] < 1e-4
    assert sum(result["share"] for result in results) / ranks < 0.7


def test_tied_embeddings_are_sharded_and_stay_tied():
    for result in on_ranks(compare, "llama", {"tie_word_embeddings": True}):
        assert result["tied"] and result["share"] < 0.53 and not result["warnings"]
        assert result["logits"] < 1e-5 and result["training"] < 1e-4


def test_latent_attention_generates_and_refuses_to_train():
    for result in on_ranks(compare, "deepseek_v2"):
        assert result["logits"] < 1e-5 and result["same tokens"]
        assert "cannot be trained" in result["training"]


def test_with_no_process_group_it_is_one_rank():
    assert compare("llama")["logits"] < 1e-5


class NormOverAllFeatures(nn.Module):
    def forward(self, x):
        return F.rms_norm(x, x.shape[-1:])


def refusal_of(case):
    model = tiny("llama", intermediate_size=4096).bfloat16()
    plan = dict(model.tp_plan)
    if case == "unknown style":
        plan["model.layers.*.mlp.up_proj"] = "sequence_parallel"
    elif case == "no row layer":
        del plan["model.layers.*.mlp.down_proj"]
    elif case == "half a pair":
        del plan["model.layers.*.mlp.up_proj"]
    elif case == "mixed features":
        model.model.layers[1].mlp.act_fn = NormOverAllFeatures()
    elif case == "hook on one rank" and torch.distributed.get_rank() == 1:
        model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: None)
    model._tp_plan = plan
    tokens = torch.arange(3, 12)[None]
    before, layers, state = model(tokens).logits, list(model.modules()), torch.get_rng_state()
    with pytest.raises(InputError) as refusal:
        parallelize(model)
    assert list(model.modules()) == layers and torch.equal(torch.get_rng_state(), state)
    assert torch.equal(model(tokens).logits, before)
    return str(refusal.value)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("unknown style", "'model.layers.*.mlp.up_proj': 'sequence_parallel'"),
        ("no row layer", "model.layers.0.mlp.gate_proj: no rowwise layer"),
        ("half a pair", "model.layers.0.mlp does not run on its shards"),
        ("mixed features", "model.layers.1.mlp.down_proj is not given its part"),
        ("hook on one rank", "model.layers.1.mlp.up_proj: its hooks"),
    ],
)
def test_all_ranks_refuse_by_name_and_leave_the_model_as_it_was(case, words):
    first, second = on_ranks(refusal_of, case)
    assert words in first and first == second


def test_more_ranks_than_heads_are_refused():
    for said in on_ranks(compare, "llama", {"num_attention_heads": 2}, ranks=3):
        assert "3 ranks, but 2 heads" in said


def test_a_module_with_no_tp_plan_or_no_weights_is_refused():
    with pytest.raises(InputError, match=r"Sequential .* has no tp_plan"):
        parallelize(nn.Sequential(nn.Linear(2, 2)))
    with pytest.raises(InputError, match="needs real weights"):
        parallelize(tiny("llama").to("meta"))


def error_with_an_image():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=tiny("gemma3_text").config.to_dict(),
        vision_config={**vision, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=100,
    )
    whole = AutoModelForImageTextToText.from_config(config).eval()
    nn.init.normal_(whole.model.multi_modal_projector.mm_input_projection_weight)
    sharded = parallelize(copy.deepcopy(whole))
    assert sharded.num_parameters() < 0.7 * whole.num_parameters()
    tokens = torch.tensor([[5, 100, 100, 100, 100, 7, 8]])
    inputs = {"pixel_values": torch.randn(1, 3, 8, 8), "token_type_ids": (tokens == 100).long()}
    return relative_error(sharded(tokens, **inputs).logits, whole(tokens, **inputs).logits)


@pytest.mark.slow
def test_a_model_that_also_sees_images():
    assert max(on_ranks(error_with_an_image)) < 1e-5


@torch.no_grad()
def errors_of_a_real_model():
    whole = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    # In a few dozen tokens, one that rounding has tipped can be most of the error.
    text = " ".join(topics.values())[:60_000]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(SMOL).encode(text)[:2048]).view(16, 128)
    wanted, narrow = whole(tokens).logits, copy.deepcopy(whole).bfloat16()
    rounding = relative_error(narrow(tokens).logits, wanted)
    errors = [relative_error(parallelize(each)(tokens).logits, wanted) for each in (whole, narrow)]
    return *errors, rounding


@pytest.mark.slow
def test_a_real_model_in_float32_and_bfloat16():
    for wide, narrow, rounding in on_ranks(errors_of_a_real_model):
        assert wide < 1e-5 and narrow < 1.25 * rounding
