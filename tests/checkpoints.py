"""Tiny checkpoints of each family, written by transformers, in which nothing divides."""

import copy
import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GptOssConfig

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# transformers' grouped product takes only rows of a multiple of 16 bytes.
EAGER = {"experts_implementation": "eager"}
SIZES = {
    "vocab_size": 131,
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 4096,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **fields}}


FAMILIES = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        **rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=32,
        ),
    },
    "mistral": {"sliding_window": 5, "num_key_value_heads": 1, **rope("linear", factor=2.0)},
    "ministral": {
        "head_dim": 8,
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen2": {
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 7,
        "max_window_layers": 1,
    },
    "qwen3": {"head_dim": 24, **rope("yarn", factor=4.0, original_max_position_embeddings=1024)},
    "granite": {
        "num_key_value_heads": 9,
        "attention_bias": True,
        "mlp_bias": True,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.4,
        "logits_scaling": 2.0,
    },
}
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_TWO_ROPES = {
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0},
    }
}
_MULTIPLIERS = {key: value for key, value in FAMILIES["granite"].items() if key != "mlp_bias"}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 37}
_LONGROPE = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [3.0, 4.0, 5.0]}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 12,
    # At 3 and 4 ranks, shards begin inside a group of value heads.
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 10,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
    **rope("default", partial_rotary_factor=0.5),
}
_GATED_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 37,
    "shared_expert_intermediate_size": 53,
}
_SIGMOID_EXPERTS = {
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.7,
    "moe_intermediate_size": 37,
}
_LATENT = {
    "num_key_value_heads": 9,
    "kv_lora_rank": 21,
    "qk_nope_head_dim": 11,
    "qk_rope_head_dim": 6,
    "v_head_dim": 13,
    "attention_bias": True,
}
# These differ from Llama in more than numbers: in their norms, fused tensors or experts.
MORE_FAMILIES = {
    "gemma3_text": {"head_dim": 12, "query_pre_attn_scalar": 20, **_WINDOWS, **_TWO_ROPES},
    # It has at once what the small and the large models have, and two layers that share caches.
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": _WINDOWS["layer_types"] * 2,
        "sliding_window": 5,
        "head_dim": 6,
        "global_head_dim": 10,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "attention_bias": True,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 7,
        "vocab_size_per_layer_input": 270,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 3,
        "moe_intermediate_size": 37,
        "final_logit_softcapping": 3.0,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
            "full_attention": rope("proportional", partial_rotary_factor=0.4)["rope_parameters"],
        },
    },
    "gpt_oss": {
        "head_dim": 12,
        # Low enough to matter. Older releases of transformers have 7, whatever the config says.
        "swiglu_limit": 1.5 if hasattr(GptOssConfig, "swiglu_limit") else 7.0,
        **_WINDOWS,
        **_EXPERTS,
        **rope("yarn", factor=4.0, original_max_position_embeddings=1024, truncate=False),
    },
    "granitemoe": {**_MULTIPLIERS, **_EXPERTS},
    "granitemoehybrid": {
        **_MULTIPLIERS,
        **_EXPERTS,
        "layer_types": ["attention", "attention"],
        "position_embedding_type": "rope",
        "shared_intermediate_size": 53,
        "mamba_n_heads": 2,
    },
    "ministral3": {
        "head_dim": 12,
        "sliding_window": 5,
        # The factor on the queries changes every second token.
        **rope("yarn", factor=2048.0, original_max_position_embeddings=2, llama_4_scaling_beta=0.4),
    },
    "mixtral": {"head_dim": 8, "sliding_window": 5, **_EXPERTS},
    "olmo2": {"attention_bias": True},
    "olmo3": {**_WINDOWS, **_TWO_ROPES},
    "phi3": {
        "sliding_window": 5,
        "max_position_embeddings": 8192,
        "original_max_position_embeddings": 4096,
        **rope("longrope", partial_rotary_factor=0.75, **_LONGROPE),
    },
    "qwen3_5_moe_text": {**_DELTA_NET, **_GATED_EXPERTS, "linear_conv_kernel_dim": 2},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_next": {
        **_DELTA_NET,
        **_GATED_EXPERTS,
        "layer_types": ["full_attention", "linear_attention"],
        "linear_conv_kernel_dim": 3,
        "mlp_only_layers": [0],
        "norm_topk_prob": False,
    },
    "qwen3_moe": {
        "head_dim": 12,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 37,
        "mlp_only_layers": [0],
    },
    "deepseek_v3": {
        **_SIGMOID_EXPERTS,
        **_LATENT,
        "q_lora_rank": 19,
        "first_k_dense_replace": 1,
        "n_shared_experts": 2,
        **rope(
            "yarn",
            factor=4.0,
            original_max_position_embeddings=1024,
            mscale=0.7,
            mscale_all_dim=1.3,
        ),
    },
    "glm4_moe": {**_SIGMOID_EXPERTS, "head_dim": 12, "use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": {
        **_SIGMOID_EXPERTS,
        **_LATENT,
        "q_lora_rank": None,
        "rope_interleave": False,
        "n_group": 1,
        "topk_group": 1,
        "mlp_layer_types": ["sparse", "dense"],
    },
    "smollm3": {"no_rope_layers": [1, 0], "use_sliding_window": True, **_WINDOWS},
}
ALL_FAMILIES = FAMILIES | MORE_FAMILIES


def write_checkpoint(folder, family, shard_size="1GB", **overrides):
    """Returns transformers' float32 model. bfloat16 holds its weights exactly."""
    torch.manual_seed(0)
    fields = copy.deepcopy({**SIZES, **ALL_FAMILIES[family], **overrides})
    config = AutoConfig.for_model(family, **fields)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **EAGER).eval()
    for name, parameter in model.named_parameters():
        # transformers starts biases at 0 and gains at 1, which would hide their misuse.
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.15)
        if name.endswith("A_log"):
            # Some heads of a delta net forget within a token, and some remember hundreds.
            parameter.data += torch.linspace(-6, 1, len(parameter))
        parameter.data.copy_(parameter.data.bfloat16())
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            # As in trained models, these are too large and too close together for bfloat16.
            buffer.normal_(10.0, 0.15)
    randomize_layer_scalars(model)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model


def randomize_layer_scalars(model):
    """Gemma 4 keeps them in buffers, which start at 1."""
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.copy_(buffer.uniform_(0.5, 1.5).bfloat16())


def edit(path, drop=(), **fields):
    old = json.loads(path.read_text())
    path.write_text(json.dumps({key: old[key] for key in old if key not in drop} | fields))


def against_transformers(model, **options):
    """The outcome of parity's row for transformers."""
    from graphfence.inference.checkpoints.checkpoint import open_checkpoint
    from graphfence.inference.checkpoints.weights import find_weights
    from graphfence.parity.one_rank import run_one_rank

    checkpoint = open_checkpoint(str(model), activations="full", **options)
    weights, cpu = find_weights(checkpoint), torch.device("cpu")
    return run_one_rank(weights, cpu, torch.float32, checkpoint.origin).outcome


def prompt_of(length, seed=0, vocabulary=131):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(vocabulary, (length,), generator=generator).tolist()


@torch.no_grad()
def logits_of(model, tokens):
    return model(torch.tensor([tokens], device=model.device)).logits[0].float().cpu()


def greedy_of(model, prompt, count):
    tokens = torch.tensor([prompt], device=model.device)
    out = model.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False
    )
    return out[0, len(prompt) :].tolist()


def relative_error(found, expected):
    assert found.shape == expected.shape
    return ((found - expected).norm() / expected.norm()).item()


def write_tokenizer(folder, **options):
    """Llama 2's kind, in 131 tokens: a space is "▁", and a rare character falls back to bytes."""
    from transformers import LlamaTokenizer

    letters = list("▁abcdefghijklmnopqrstuvwxyz")
    merges = [(first, second) for first in "▁aeiou" for second in "abcdefghijklmno"]
    fallback = [f"<0x{value:02X}>" for value in "\n東é0123456".encode()[:11]]
    tokens = ["<unk>", "<s>", "</s>", *letters, *map("".join, merges), *fallback]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = LlamaTokenizer(vocabulary, merges, add_bos_token=True, **options)
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_config(folder, family="llama", **overrides):
    """A checkpoint with no weights."""
    AutoConfig.for_model(family, **{**SIZES, **overrides}).save_pretrained(folder)
