"""Tiny multimodal checkpoints, written by transformers, around the text models of `checkpoints`."""

import copy

import torch
from checkpoints import ALL_FAMILIES, EAGER, SIZES, randomize_layer_scalars, rope
from transformers import AutoConfig, AutoModelForImageTextToText

_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "image_size": 32,
}
_QWEN_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "depth": 1,
    "out_hidden_size": 72,
    "num_position_embeddings": 4,
    "deepstack_visual_indexes": [0],
}
_QWEN_TEXT = {"head_dim": 12, **rope("default", mrope_section=[2, 2, 2], mrope_interleaved=True)}


def text_config(family):
    return {"model_type": family, **ALL_FAMILIES[family]}


# Each wrapper's own fields, with a `text_config` that is added to `SIZES`.
WRAPPERS = {
    "gemma3": {
        "text_config": text_config("gemma3_text"),
        "vision_config": _VISION,
        "mm_tokens_per_image": 4,
    },
    "qwen3_5": {"text_config": text_config("qwen3_5_text"), "vision_config": _QWEN_VISION},
    "qwen3_5_moe": {"text_config": text_config("qwen3_5_moe_text"), "vision_config": _QWEN_VISION},
    "gemma4": {
        "text_config": text_config("gemma4_text")
        | {"use_bidirectional_attention": "vision", "pad_token_id": 0},
        "vision_config": {
            **_VISION,
            "num_key_value_heads": 1,
            "head_dim": 8,
            "position_embedding_size": 4,
        },
        "audio_config": {
            "hidden_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "output_proj_dims": 8,
        },
    },
    "qwen3_vl": {"text_config": _QWEN_TEXT, "vision_config": _QWEN_VISION},
    "qwen3_vl_moe": {
        "text_config": ALL_FAMILIES["qwen3_moe"] | _QWEN_TEXT,
        "vision_config": _QWEN_VISION,
    },
    "mistral3": {
        "text_config": text_config("ministral3"),
        "vision_config": {**_VISION, "head_dim": 8},
        "tie_word_embeddings": False,
    },
}


def write_wrapped(folder, wrapper, original_format=True, **overrides):
    """Returns transformers' float32 model. Without `original_format`, names are as in memory."""
    torch.manual_seed(0)
    fields = copy.deepcopy(WRAPPERS[wrapper] | overrides)
    fields["text_config"] = SIZES | fields["text_config"]
    config = AutoConfig.for_model(wrapper, **fields)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32, **EAGER).eval()
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.15)
        parameter.data.copy_(parameter.data.bfloat16())
    randomize_layer_scalars(model)
    model.save_pretrained(folder, save_original_format=original_format)
    return model
