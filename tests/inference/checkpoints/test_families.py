"""The other spellings in which each family's checkpoints come, and what is refused of them."""

import pytest
import torch
from checkpoints import (
    EAGER,
    MORE_FAMILIES,
    against_transformers,
    edit,
    logits_of,
    prompt_of,
    relative_error,
    rope,
    write_checkpoint,
)
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from graphfence import LLM, InputError

PROMPT = prompt_of(30)
WITH_EXPERTS = ["gpt_oss", "granitemoe", "granitemoehybrid", "mixtral", "qwen3_moe"]
YARN_FIELDS = {"factor": 4.0, "original_max_position_embeddings": 1024}
YARN = {"rope_type": "yarn", **YARN_FIELDS}
LONGROPE = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [3.0, 4.0, 5.0]}


def assert_is(folder, peer=None, prompt=PROMPT):
    peer = peer or AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **EAGER)
    with LLM(folder, device="cpu") as llm:
        assert relative_error(llm.logits(prompt), logits_of(peer, prompt)) < 1e-4


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_experts_as_transformers_holds_them_in_memory(family, tmp_path):
    """`save_pretrained` writes the first releases' layout, which for some is expert by expert."""
    peer = write_checkpoint(tmp_path, family)
    tensors = {name: tensor.clone() for name, tensor in peer.state_dict().items()}
    assert any(tensor.dim() == 3 for tensor in tensors.values())
    save_file(tensors, tmp_path / "model.safetensors")
    assert_is(tmp_path, peer)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        (
            "gemma3_text",
            {
                "rope_theta": 200.0,
                "rope_local_base_freq": 20.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "sliding_window_pattern": 2,
            },
        ),
        ("olmo3", {"rope_theta": 50.0, "rope_scaling": YARN, **MORE_FAMILIES["olmo3"]}),
        ("gpt_oss", {"rope_theta": 50.0, "rope_scaling": YARN, "experts_per_token": 3}),
        ("phi3", {"partial_rotary_factor": 0.75, "rope_scaling": {"type": "longrope", **LONGROPE}}),
        ("phi3", {"partial_rotary_factor": 0.75, "rope_scaling": {"type": "su", **LONGROPE}}),
    ],
)
def test_a_config_as_its_makers_publish_it(family, fields, tmp_path):
    write_checkpoint(tmp_path, family)
    edit(tmp_path / "config.json", ["layer_types"], **fields)
    edit(tmp_path / "config.json", ["rope_parameters"])
    assert_is(tmp_path)


def test_ministral_3_with_its_published_rope_past_its_first_period(tmp_path):
    published = AutoConfig.for_model("ministral3").rope_parameters
    lengths = {"original_max_position_embeddings": 8, "max_position_embeddings": 128}
    fields = {"rope_parameters": published | lengths, "max_position_embeddings": 128}
    assert_is(tmp_path, write_checkpoint(tmp_path, "ministral3", sliding_window=None, **fields))


def test_granite_4_with_no_experts_and_no_rope(tmp_path):
    fields = {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "nope"}
    assert_is(tmp_path, write_checkpoint(tmp_path, "granitemoehybrid", **fields))


@pytest.mark.parametrize(
    ("family", "fields", "words"),
    [
        ("granitemoehybrid", {"layer_types": ["attention", "mamba"]}, "mamba.*recurrent state"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("ministral3", rope("yarn", **YARN_FIELDS), "llama_4_scaling_beta = None"),
        ("gpt_oss", {"num_local_experts": 4}, "num_local_experts"),
        ("granitemoe", {"num_local_experts": 6}, "6 experts"),
        ("mixtral", {"num_local_experts": 6}, "num_local_experts"),
        ("mixtral", {"num_local_experts": 10**12}, "the most is 1024"),
        ("mixtral", {"num_experts_per_tok": 0}, "num_experts_per_tok = 0"),
        ("qwen3_moe", {"moe_intermediate_size": 36}, "moe_intermediate_size"),
        ("olmo2", {"model_type": "glm4"}, r"'glm4' is not supported.*graphfence\.parallelize"),
        ("olmo2", {"model_type": "gemma3", "architectures": None}, "text_config"),
    ],
)
def test_what_cannot_run_is_named(family, fields, words, tmp_path):
    write_checkpoint(tmp_path, family)
    edit(tmp_path / "config.json", **fields)
    with pytest.raises(InputError, match=words):
        LLM(tmp_path, device="cpu")


def test_more_ranks_than_an_expert_has_columns(tmp_path):
    write_checkpoint(tmp_path, "qwen3_moe", moe_intermediate_size=2)
    with pytest.raises(InputError, match="experts have 2 columns: use --ranks 2 or fewer"):
        LLM(tmp_path, device="cpu", ranks=3)


@pytest.mark.parametrize("family", ["gpt_oss", "olmo3"])
def test_parity_has_a_row_for_transformers(family, tmp_path):
    write_checkpoint(tmp_path, family)
    runs = against_transformers(tmp_path).runs
    assert runs and all(run.agrees for run in runs)
