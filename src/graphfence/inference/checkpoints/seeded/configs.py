"""The `config.json` of each `random:NAME` model."""

from typing import Any

from graphfence.errors import InputError, one_line

PREFIX = "random:"
_SIZES = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "vocab_size", "max_position_embeddings"),
)


def _config(family: str, *sizes: int, **fields: Any) -> dict[str, Any]:
    return {"model_type": family, **dict(zip(_SIZES, sizes, strict=True)), **fields}


def _llama(*sizes: int, tied: bool = False) -> dict[str, Any]:
    return _config(
        "llama", *sizes, rope_theta=500_000.0, rms_norm_eps=1e-5, tie_word_embeddings=tied
    )


def _qwen3_moe(*sizes: int, experts: tuple[int, int, int]) -> dict[str, Any]:
    names = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")
    fields = dict(zip(names, experts, strict=True))
    return _config("qwen3_moe", *sizes, **fields, norm_topk_prob=True, rope_theta=1e6)


def _qwen3_5(
    *sizes: int, value_heads: int, family: str = "qwen3_5_text", **fields: Any
) -> dict[str, Any]:
    """By default every fourth layer is attention, and a delta net has 16 key heads of 128."""
    return _config(family, *sizes, linear_num_value_heads=value_heads, rope_theta=1e7, **fields)


_CONFIGS = {
    "micro": _llama(2, 256, 688, 8, 4, 32, 1000, 2048),
    "1b": _llama(16, 2048, 8192, 32, 8, 64, 128_256, 131_072, tied=True),
    "8b": _llama(32, 4096, 14_336, 32, 8, 128, 128_256, 131_072),
    "70b": _llama(80, 8192, 28_672, 64, 8, 128, 128_256, 131_072),
    "gemma3-12b": _config(
        "gemma3_text", 48, 3840, 15_360, 16, 8, 256, 262_208, 131_072, sliding_window=1024
    ),
    "gemma4-26b-a4b": _config(
        *("gemma4_text", 30, 2816, 2112, 16, 8, 256, 262_144, 262_144),
        sliding_window=1024,
        global_head_dim=512,
        num_global_key_value_heads=2,
        attention_k_eq_v=True,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
        final_logit_softcapping=30.0,
    ),
    "olmo3-7b": _config("olmo3", 32, 4096, 11_008, 32, 32, 128, 100_278, 65_536),
    "phi4-14b": _config("phi3", 40, 5120, 17_920, 40, 10, 128, 100_352, 16_384),
    "micro-experts": _qwen3_moe(2, 256, 688, 8, 4, 32, 1000, 2048, experts=(16, 4, 96)),
    "30b-a3b": _qwen3_moe(48, 2048, 6144, 32, 4, 128, 151_936, 40_960, experts=(128, 8, 768)),
    "qwen3.5-9b": _qwen3_5(32, 4096, 12_288, 16, 4, 256, 248_320, 262_144, value_heads=32),
    "qwen3.5-27b": _qwen3_5(64, 5120, 17_408, 24, 4, 256, 248_320, 262_144, value_heads=48),
    "qwen3.5-35b-a3b": _qwen3_5(
        *(40, 2048, 512, 16, 2, 256, 248_320, 262_144),
        value_heads=32,
        family="qwen3_5_moe_text",
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
    "glm-4.7-flash": _config(
        *("glm4_moe_lite", 47, 2048, 10_240, 20, 20, 64, 154_880, 202_752),
        q_lora_rank=768,
        kv_lora_rank=512,
        qk_nope_head_dim=192,
        v_head_dim=256,
        n_routed_experts=64,
        num_experts_per_tok=4,
        moe_intermediate_size=1536,
        rope_theta=1e6,
    ),
    "gpt-oss-20b": _config(
        *("gpt_oss", 24, 2880, 2880, 64, 8, 64, 201_088, 131_072),
        num_local_experts=32,
        num_experts_per_tok=4,
        quantization_config={"quant_method": "mxfp4"},
    ),
}


def seeded_config(model: str) -> dict[str, Any]:
    fields = _CONFIGS.get(model.removeprefix(PREFIX))
    if fields is None:
        names = ", ".join(PREFIX + name for name in _CONFIGS)
        raise InputError(f"there is no {one_line(model, 100)}: use {names}")
    return dict(fields)
