"""Every field of every family's config, changed in turn: transformers' logits, or a refusal.

A new family is an entry of `FAMILIES`. A field with no value to try fails until `VALUES` has one.
"""

import dataclasses
import json

import pytest
import torch
from checkpoints import (
    ALL_FAMILIES,
    EAGER,
    FAMILIES,
    MORE_FAMILIES,
    edit,
    logits_of,
    prompt_of,
    relative_error,
    rope,
    write_checkpoint,
)
from transformers import AutoConfig, AutoModelForCausalLM
from wrappers import WRAPPERS

from graphfence import LLM, InputError
from graphfence.inference.models.family import families

PROMPT = prompt_of(20)
FULL, SLIDING = "full_attention", "sliding_attention"
ORIGINAL = {"original_max_position_embeddings": 16}
YARN = {"factor": 4.0, **ORIGINAL}
ROPES = [
    rope("default"),
    rope("default", partial_rotary_factor=0.5),
    rope("linear", factor=3.0),
    rope("dynamic", factor=3.0),
    rope("llama3", factor=4.0, low_freq_factor=2.0, high_freq_factor=3.0, **ORIGINAL),
    rope("yarn", **YARN, beta_fast=2.0, beta_slow=0.5, truncate=False),
    rope("yarn", **YARN, attention_factor=0.7),
    rope("yarn", **YARN, mscale=2.0, mscale_all_dim=0.5),
]
# For fields that are neither a switch nor a number, or where any other number will not do.
VALUES = {
    "architectures": [["LlamaForTokenClassification"], None],
    "attn_logit_softcapping": [2.0],
    "dtype": ["float16"],
    "final_logit_softcapping": [2.0],
    "head_dim": [12],
    "hidden_act": ["gelu", "swish"],
    "hidden_activation": ["gelu", "silu", "gelu_new"],
    "id2label": [{"0": "a"}],
    "label2id": [{"a": 0}],
    "layer_types": [[FULL, SLIDING], [SLIDING, FULL], [FULL, "chunked_attention"], None],
    "linear_conv_kernel_dim": [1, 5],
    "linear_num_key_heads": [1, 10],
    # transformers requires their product to stay, even where no layer has a use for them.
    "mamba_d_head": ["auto"],
    "mamba_expand": [],
    "mamba_n_heads": [],
    "max_window_layers": [0, 2],
    "mlp_layer_types": [["dense", "sparse"], ["sparse", "sparse"]],
    "mlp_only_layers": [[], [1], [0, 1]],
    "no_rope_layer_interval": [1, 2],
    "no_rope_layers": [[0, 1], [1], None],
    "num_attention_heads": [18],
    "num_experts_per_tok": [1, 5, 7],
    "num_key_value_heads": [3, 9],
    "position_embedding_type": ["nope", None],
    "problem_type": ["regression"],
    "q_lora_rank": [7, None],
    "rms_norm_eps": [0.1],
    "rope_parameters": [each["rope_parameters"] for each in ROPES],
    "sliding_window": [3, None, 0],
    "time_step_limit": [[0.0, 1.0]],
    "top_k_experts": [1, 5, 7],
    "transformers_version": ["4.30.0"],
    **{f"{token}_token_id": [3] for token in ("bos", "eos", "pad")},
}
# In place of `VALUES`, for one family.
OWN_VALUES = {
    "gemma4_text": {
        "layer_types": [[FULL, SLIDING, SLIDING, FULL], [FULL] * 4],
        "num_kv_shared_layers": [0, 1],
        "rope_parameters": [
            rope("default")["rope_parameters"],
            *(
                dict.fromkeys((FULL, SLIDING), each["rope_parameters"])
                for each in (*ROPES, rope("proportional", partial_rotary_factor=0.7, factor=2.0))
            ),
        ],
        "use_bidirectional_attention": ["all", "vision"],
    }
}
# What transformers reads from any config.json, or from another family's.
UNDECLARED = {
    "attention_bias": [True],
    "attention_chunk_size": [4],
    "configuration_files": [["config.4.0.0.json"]],
    "is_causal": [False],
    "mlp_bias": [True],
    "partial_rotary_factor": [0.5],
    "per_layer_config": [{"1": {"rms_norm_eps": 0.1}}],
    "quantization_config": [{"quant_method": "fp8"}],
    "rope_scaling": [{"type": "linear", "factor": 5.0}],
    "rope_theta": [7.0],
    "transformers_weights": ["other.safetensors"],
    **{name: VALUES[name][:1] for name in ("head_dim", "layer_types", "sliding_window")},
}
# These shape the tensors, so the weights are written again to suit them.
SHAPING = {"head_dim", "num_attention_heads", "num_hidden_layers", "num_key_value_heads"}
SHAPING |= {"hidden_size", "intermediate_size", "vocab_size", "attention_bias", "mlp_bias"}
SHAPING |= {"num_experts", "num_local_experts", "decoder_sparse_step", "mlp_only_layers"}
SHAPING |= {"moe_intermediate_size", "shared_intermediate_size"}
SHAPING |= {"linear_conv_kernel_dim", "linear_key_head_dim", "linear_value_head_dim"}
SHAPING |= {"linear_num_key_heads", "linear_num_value_heads", "shared_expert_intermediate_size"}
SHAPING |= {"n_routed_experts", "n_shared_experts", "first_k_dense_replace", "mlp_layer_types"}
SHAPING |= {"q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"}
SHAPING |= {"attention_k_eq_v", "enable_moe_block", "num_kv_shared_layers", "use_double_wide_mlp"}
SHAPING |= {"hidden_size_per_layer_input", "vocab_size_per_layer_input"}
# A refusal would be an easy way out, so these must run.
SUPPORTED = SHAPING | {"rms_norm_eps", "max_window_layers", "rope_theta", "rope_scaling"}
SUPPORTED |= {"routed_scaling_factor", "rope_interleave", "n_group"}
SUPPORTED |= {"norm_topk_prob", "query_pre_attn_scalar", "swiglu_alpha", "swiglu_limit"}
SUPPORTED |= {"position_embedding_type", "no_rope_layer_interval"}


def changes(config):
    declared = {field.name for field in dataclasses.fields(config)}
    listed = VALUES | OWN_VALUES.get(config.model_type, {})
    for name in sorted(declared):
        if name in listed:
            yield from ((name, other) for other in listed[name])
        else:
            value = getattr(config, name)
            assert isinstance(value, bool | int | float), f"VALUES has nothing for {name}"
            yield name, not value if isinstance(value, bool) else value * 2 or type(value)(1)
    for name in sorted(UNDECLARED.keys() - declared):
        values = UNDECLARED[name]
        if (config.model_type, name) == ("ministral3", "rope_scaling"):
            values = [{**config.rope_parameters, "llama_4_scaling_beta": 0.9}]
        if (config.model_type, name) == ("gemma4_text", "rope_scaling"):
            values = [dict.fromkeys((FULL, SLIDING), rope("linear", factor=5.0)["rope_parameters"])]
        if (config.model_type, name) == ("phi3", "rope_scaling"):
            values = [{**config.rope_parameters, "short_factor": [2.0, 1.0, 3.0]}]
        yield from ((name, other) for other in values)


def following(family, name):
    """The lists whose lengths follow this field."""
    own = ALL_FAMILIES[family]
    if name == "num_attention_heads" and "kv_lora_rank" in own:
        return {"num_key_value_heads": VALUES[name][0]}
    if name == "num_hidden_layers":
        lists = "layer_types", "mlp_layer_types", "no_rope_layers"
        return {each: own[each] * 2 for each in lists if each in own}
    return rope("default", partial_rotary_factor=0.5) if family == "phi3" else {}


def fault(folder, name, may_refuse):
    try:
        with LLM(folder, device="cpu") as llm:
            found = llm.logits(PROMPT)
    except InputError as error:
        return None if name in str(error) and may_refuse else f"refused: {error}"
    peer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **EAGER)
    peer.config.return_dict, peer.config.use_cache = True, False
    error = relative_error(found, logits_of(peer, PROMPT))
    return None if error < 1e-4 else f"off by {error:.1e}"


def test_every_family_is_tried():
    assert {*ALL_FAMILIES, *WRAPPERS} == set(families())


@pytest.mark.parametrize(
    "family", [*FAMILIES, *(pytest.param(each, marks=pytest.mark.slow) for each in MORE_FAMILIES)]
)
def test_each_field_is_applied_or_refused_by_name(family, tmp_path):
    config = write_checkpoint(tmp_path / "same", family).config
    original, faults = (tmp_path / "same" / "config.json").read_text(), {}
    for index, (name, value) in enumerate(changes(config)):
        folder = tmp_path / "same"
        # In Gemma 4, a layer's type decides the size of its heads.
        if name in SHAPING or (family, name) == ("gemma4_text", "layer_types"):
            fields = {name: value, **following(family, name)}
            write_checkpoint(folder := tmp_path / str(index), family, **fields)
        else:
            (folder / "config.json").write_text(original)
            # Where it is stated, it overrules the fields that it is derived from.
            derived = ["layer_types"] * (name in ("max_window_layers", "use_sliding_window"))
            derived += ["no_rope_layers"] * (name == "no_rope_layer_interval")
            edit(folder / "config.json", derived, **{name: value})
        # In latent attention other fields decide these two, and transformers fails if they differ.
        is_implied = name in ("num_key_value_heads", "head_dim") and hasattr(config, "kv_lora_rank")
        faults[name, json.dumps(value)] = fault(folder, name, name not in SUPPORTED or is_implied)
    assert {change: found for change, found in faults.items() if found} == {}


@pytest.mark.parametrize("name", ["head_dim", "num_key_value_heads", "rope_parameters"])
def test_a_field_that_is_left_out_has_transformers_default(name, tmp_path):
    write_checkpoint(tmp_path, "granite")
    edit(tmp_path / "config.json", [name])
    assert fault(tmp_path, name, may_refuse=False) is None


def test_mistral_with_layer_types_slides_only_where_they_say(tmp_path):
    write_checkpoint(tmp_path, "mistral")
    edit(tmp_path / "config.json", layer_types=[FULL, SLIDING])
    assert AutoConfig.from_pretrained(tmp_path).model_type == "ministral"
    assert fault(tmp_path, "layer_types", may_refuse=False) is None


@pytest.mark.parametrize(
    "fields",
    [
        {"attention_bias": True},
        {"head_dim": 12},
        {"head_dim": 10**12},
        {"hidden_size": 144},
        {"intermediate_size": 100},
        {"num_hidden_layers": 10**12},
        {"num_key_value_heads": 9},
        {"vocab_size": 100},
    ],
    ids=str,
)
def test_a_field_that_the_weights_contradict_is_named(fields, tmp_path):
    write_checkpoint(tmp_path, "qwen3")
    edit(tmp_path / "config.json", **fields)
    with pytest.raises(InputError, match=next(iter(fields))):
        LLM(tmp_path, device="cpu")
