"""A Hugging Face `config.json`, in any of its spellings, as a `Spec`."""

from typing import TYPE_CHECKING, Any

import torch

from graphfence.errors import InputError, one_line
from graphfence.inference.models.spec import LayerSpec, Rope, Spec

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

FAMILIES = ("llama", "mistral", "ministral", "qwen2", "qwen3", "granite")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
# Past any real model, and short of a table of layers or of frequencies that fills the memory.
_MOST = {"num_hidden_layers": 1 << 12, "head_dim": 1 << 16}
# transformers heeds these in any family. With another value it runs another model than we would.
_ONLY: dict[str, tuple[object, ...]] = {
    "is_causal": (True,),
    "per_layer_config": (None, {}),
    "configuration_files": (None, [], ["config.json"]),
    "transformers_weights": (None, "model.safetensors", "model.safetensors.index.json"),
}


def read_config(fields: dict[str, Any]) -> tuple["PreTrainedConfig", Spec]:
    """Only transformers' own classes are used: a config's `auto_map` is never followed."""
    _refuse_unsupported(fields)
    from transformers import AutoConfig

    if fields["model_type"] == "mistral" and "layer_types" in fields:
        # So does transformers when it reads a file. Mistral's own class slides in every layer.
        fields = {**fields, "model_type": "ministral"}
    try:
        config = AutoConfig.for_model(**fields)
        return config, _spec(config)
    except InputError:
        raise
    except Exception as error:  # transformers validates with errors of many classes
        raise InputError(f"config.json is not valid: {one_line(error)}") from error


def default_frequencies(theta: float, head_width: int) -> tuple[float, ...]:
    exponents = torch.arange(0, head_width, 2, dtype=torch.float32, device="cpu") / head_width
    return tuple((1.0 / theta**exponents).tolist())


def _refuse_unsupported(fields: dict[str, Any]) -> None:
    _require("model_type", fields.get("model_type"), FAMILIES)
    classes = fields.get("architectures") or []
    for name in classes if isinstance(classes, list) else [classes]:
        if not str(name).endswith("ForCausalLM"):
            raise InputError(
                f"architectures has {one_line(name)}, which is not a language model: "
                "use a ...ForCausalLM checkpoint"
            )
    for name, values in _ONLY.items():
        if name in fields and fields[name] not in values:
            raise InputError(f"config.json has {name} = {_shown(fields[name])}: not supported")
    for name, most in _MOST.items():
        if type(fields.get(name)) is int and fields[name] > most:
            raise InputError(f"config.json has {name} = {fields[name]}, but the most is {most}")
    for name in _SIZES:
        if type(fields.get(name)) is not int or fields[name] < 1:
            raise InputError(
                f"config.json has {name} = {_shown(fields.get(name))}: "
                "write a whole number of 1 or more, with no point and no quotes"
            )
    _require("hidden_act", fields.get("hidden_act", "silu"), ("silu", "swish"))


def _require(name: str, value: object, supported: tuple[str, ...]) -> None:
    if value not in supported:
        choices = ", ".join(supported)
        raise InputError(f"{name} {_shown(value)} is not supported: use one of {choices}")


def _shown(value: object) -> str:
    return one_line(repr(value))


def _spec(config: Any) -> Spec:
    family, heads = config.model_type, config.num_attention_heads
    kv_heads = config.num_key_value_heads
    if kv_heads < 1 or heads % kv_heads:
        raise InputError(
            f"config.json has {heads} query heads, which {kv_heads} KV heads do not divide: "
            "see num_attention_heads and num_key_value_heads"
        )
    head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
    rope, context = _rope(config, head_width)
    attention_bias = family in ("llama", "qwen3", "granite") and config.attention_bias
    granite = family == "granite"
    return Spec(
        vocabulary=config.vocab_size,
        width=config.hidden_size,
        mlp=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_width=head_width,
        context=context,
        layers=tuple(LayerSpec(rope, window, family == "qwen3") for window in _windows(config)),
        attention_scale=float(config.attention_multiplier) if granite else head_width**-0.5,
        eps=float(config.rms_norm_eps),
        tied=bool(config.tie_word_embeddings),
        qkv_bias=attention_bias or family == "qwen2",
        out_bias=attention_bias,
        mlp_bias=family in ("llama", "granite") and config.mlp_bias,
        embedding_scale=float(config.embedding_multiplier) if granite else 1.0,
        residual_scale=float(config.residual_multiplier) if granite else 1.0,
        logit_scale=1 / config.logits_scaling if granite else 1.0,
    )


def _windows(config: Any) -> tuple[int, ...]:
    if config.model_type in ("ministral", "qwen2", "qwen3"):
        for kind in config.layer_types:
            _require("in layer_types,", kind, ("full_attention", "sliding_attention"))
        sliding = [kind == "sliding_attention" for kind in config.layer_types]
    else:
        slides = config.model_type == "mistral" and config.sliding_window is not None
        sliding = [slides] * config.num_hidden_layers
    if any(sliding) and (config.sliding_window or 0) < 1:
        raise InputError(
            f"config.json has sliding layers, but a window of {config.sliding_window}: "
            "see sliding_window, use_sliding_window and layer_types"
        )
    return tuple(config.sliding_window if slides else 0 for slides in sliding)


def _rope(config: Any, head_width: int) -> tuple[Rope, int]:
    """With the context that it reaches."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope, context = config.rope_parameters, config.max_position_embeddings
    _require("in rope_parameters or rope_scaling, rope_type", rope.get("rope_type"), ROPE_TYPES)
    if head_width % 2 or rope.get("partial_rotary_factor", 1) != 1:
        raise InputError(
            "RoPE on only a part of each head is not supported: "
            "see head_dim, and partial_rotary_factor in rope_parameters"
        )
    if rope["rope_type"] == "default":
        return Rope(default_frequencies(rope["rope_theta"], head_width)), context
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        # Qwen's recipe for long contexts adds yarn and leaves max_position_embeddings alone.
        context = max(context, int(rope["factor"] * rope["original_max_position_embeddings"]))
    frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return Rope(tuple(frequencies.tolist()), float(scale)), context
