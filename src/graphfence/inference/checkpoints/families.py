"""For each `model_type`, a function from transformers' config to a `Spec`.

The names of its tensors are in `names`.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.checkpoints.fields import require_among, require_count, unsupported
from graphfence.inference.checkpoints.rope import (
    NO_ROPE,
    context_of,
    default_frequencies,
    head_width_of,
    read_rope,
)
from graphfence.inference.kernels.ops import GELU, SILU, Activation
from graphfence.inference.models.spec import Experts, LayerSpec, Rope, Spec

_FULL, _SLIDING = "full_attention", "sliding_attention"
_SILU_NAMES = ("silu", "swish")
_OLMO: dict[str, Any] = {"norms_across_heads": True, "norms_before": False, "norms_after": True}


def _llama(config: Any) -> Spec:
    layers = _layers(config, [0] * config.num_hidden_layers)
    return _spec(config, layers, config.attention_bias, mlp_bias=config.mlp_bias)


def _mistral(config: Any) -> Spec:
    return _spec(config, _layers(config, _one_window(config)))


def _ministral(config: Any) -> Spec:
    return _spec(config, _layers(config, _windows_by_type(config)))


def _qwen2(config: Any) -> Spec:
    return replace(_ministral(config), qkv_bias=True)


def _qwen3(config: Any) -> Spec:
    layers = _layers(config, _windows_by_type(config), head_norms=True)
    return _spec(config, layers, config.attention_bias)


def _smollm3(config: Any) -> Spec:
    layers, rotates = _layers(config, _windows_by_type(config)), config.no_rope_layers
    if len(rotates) < len(layers):
        raise InputError("config.json has fewer no_rope_layers than num_hidden_layers")
    # Against its name, the list has a 1 for each layer that does have RoPE.
    layers = [each if rotates[i] else replace(each, rope=NO_ROPE) for i, each in enumerate(layers)]
    return _spec(config, layers, config.attention_bias, mlp_bias=config.mlp_bias)


def _phi3(config: Any) -> Spec:
    return _spec(config, _layers(config, _one_window(config), read_rope(config, partial=True)))


def _granite(config: Any) -> Spec:
    return _with_multipliers(_llama(config), config)


def _gemma3(config: Any) -> Spec:
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        if getattr(config, name) is not None:
            raise unsupported(name, getattr(config, name))
    if config.use_bidirectional_attention:
        raise unsupported("use_bidirectional_attention", True)
    activations = {"gelu_pytorch_tanh": GELU, "gelu_new": GELU} | dict.fromkeys(_SILU_NAMES, SILU)
    require_among("hidden_activation", config.hidden_activation, activations)
    own: dict[str, Any] = {"head_norms": True, "activation": activations[config.hidden_activation]}
    windows, ropes = _windows_by_type(config), _ropes_by_type(config)
    layers = [LayerSpec(ropes[bool(window)], window, norms_after=True, **own) for window in windows]
    scalar = require_count("query_pre_attn_scalar", config.query_pre_attn_scalar)
    return replace(
        _spec(config, layers, config.attention_bias, norm_offset=1.0),
        attention_scale=scalar**-0.5,
        embedding_scale=config.hidden_size**0.5,
    )


def _olmo2(config: Any) -> Spec:
    layers = _layers(config, [0] * config.num_hidden_layers, **_OLMO)
    return _spec(config, layers, config.attention_bias)


def _olmo3(config: Any) -> Spec:
    windows, ropes = _windows_by_type(config), _ropes_by_type(config)
    layers = [each for w in windows for each in _layers(config, [w], ropes[bool(w)], **_OLMO)]
    return _spec(config, layers, config.attention_bias)


def _mixtral(config: Any) -> Spec:
    layers = _layers(config, _one_window(config), dense=False, experts=_experts(config))
    return _spec(config, layers)


def _qwen3_moe(config: Any) -> Spec:
    layers = _layers(config, _one_window(config), head_norms=True)
    step = require_count("decoder_sparse_step", config.decoder_sparse_step)
    for index in range(step - 1, len(layers), step) if config.num_experts else ():
        if index not in config.mlp_only_layers:
            experts = _experts(config, "moe_intermediate_size", renormalizes=config.norm_topk_prob)
            layers[index] = replace(layers[index], dense=False, experts=experts)
    return _spec(config, layers, config.attention_bias)


def _granite_moe(config: Any) -> Spec:
    layers = _layers(config, [0] * config.num_hidden_layers, dense=False, experts=_experts(config))
    return _with_multipliers(_spec(config, layers, config.attention_bias), config)


def _granite_hybrid(config: Any) -> Spec:
    for kind in config.layer_types:
        if kind in ("mamba", "linear_attention"):
            raise InputError(
                "layer_types has mamba (linear_attention) layers, whose recurrent state is not "
                "supported: use a Granite 4 with attention layers only"
            )
        require_among("in layer_types,", kind, (_FULL, "attention"))
    rope = read_rope(config) if config.position_embedding_type == "rope" else NO_ROPE
    experts = _experts(config) if config.num_local_experts else None
    layers = _layers(config, [0] * config.num_hidden_layers, rope, experts=experts)
    shared = require_count("shared_intermediate_size", config.shared_intermediate_size)
    spec = replace(_spec(config, layers, config.attention_bias), mlp=shared)
    return _with_multipliers(spec, config)


def _gpt_oss(config: Any) -> Spec:
    alpha, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    if not limit > 0:
        raise unsupported("swiglu_limit", limit)
    gate, experts = Activation("clamped", float(alpha), float(limit)), _experts(config, bias=True)
    own: dict[str, Any] = {"sinks": True, "activation": gate, "dense": False, "experts": experts}
    return _spec(config, _layers(config, _windows_by_type(config), **own), config.attention_bias)


FAMILIES: dict[str, Callable[[Any], Spec]] = {
    "gemma3": lambda config: replace(
        _gemma3(config.text_config), tied=bool(config.tie_word_embeddings)
    ),
    "gemma3_text": _gemma3,
    "gpt_oss": _gpt_oss,
    "granite": _granite,
    "granitemoe": _granite_moe,
    "granitemoehybrid": _granite_hybrid,
    "llama": _llama,
    "ministral": _ministral,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "olmo2": _olmo2,
    "olmo3": _olmo3,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "smollm3": _smollm3,
}


def _spec(config: Any, layers: list[LayerSpec], attention_bias: bool = False, **own: Any) -> Spec:
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if kv_heads < 1 or heads % kv_heads:
        raise InputError(
            f"config.json has {heads} query heads, which {kv_heads} KV heads do not divide: "
            "see num_attention_heads and num_key_value_heads"
        )
    head_width, experts = head_width_of(config), layers[0].experts
    if head_width % 2:
        raise InputError(f"heads of an odd width, {head_width}, are not supported: see head_dim")
    dense = any(layer.dense for layer in layers)
    return Spec(
        vocabulary=config.vocab_size,
        width=config.hidden_size,
        mlp=config.intermediate_size if dense or experts is None else experts.mlp,
        heads=heads,
        kv_heads=kv_heads,
        head_width=head_width,
        context=context_of(config),
        layers=tuple(layers),
        attention_scale=head_width**-0.5,
        eps=float(config.rms_norm_eps),
        tied=bool(config.tie_word_embeddings),
        qkv_bias=bool(attention_bias),
        out_bias=bool(attention_bias),
        family=config.model_type,
        **own,
    )


def _layers(
    config: Any, windows: Iterable[int], rope: Rope | None = None, **own: Any
) -> list[LayerSpec]:
    require_among("hidden_act", config.hidden_act, _SILU_NAMES)
    rope = rope or read_rope(config)
    return [LayerSpec(rope, window, **own) for window in windows]


def _with_multipliers(spec: Spec, config: Any) -> Spec:
    return replace(
        spec,
        attention_scale=float(config.attention_multiplier),
        embedding_scale=float(config.embedding_multiplier),
        residual_scale=float(config.residual_multiplier),
        logit_scale=1 / config.logits_scaling,
    )


def _experts(config: Any, size: str = "intermediate_size", **own: bool) -> Experts:
    count = require_count("num_local_experts (or num_experts)", config.num_local_experts)
    chosen = require_count("num_experts_per_tok", config.num_experts_per_tok)
    if chosen > count:
        raise InputError(
            f"config.json has num_experts_per_tok = {chosen}, but only {count} experts: "
            "see num_local_experts or num_experts"
        )
    return Experts(count, chosen, require_count(size, getattr(config, size)), **own)


def _ropes_by_type(config: Any) -> tuple[Rope, Rope]:
    """The full layers', then the sliding ones'."""
    if _FULL in config.rope_parameters:
        used = [kind if kind in config.layer_types else None for kind in (_FULL, _SLIDING)]
        full, sliding = (read_rope(config, kind) if kind else NO_ROPE for kind in used)
        return full, sliding
    # Some releases of transformers keep one RoPE for OLMo 3. Its scaling is for the full layers.
    theta = config.rope_parameters["rope_theta"]
    return read_rope(config), Rope(default_frequencies(theta, head_width_of(config)))


def _one_window(config: Any) -> list[int]:
    return _windows(config, [config.sliding_window is not None] * config.num_hidden_layers)


def _windows_by_type(config: Any) -> list[int]:
    for kind in config.layer_types:
        require_among("in layer_types,", kind, (_FULL, _SLIDING))
    return _windows(config, [kind == _SLIDING for kind in config.layer_types])


def _windows(config: Any, sliding: list[bool]) -> list[int]:
    if any(sliding) and (config.sliding_window or 0) < 1:
        raise InputError(
            f"config.json has sliding layers, but a window of {config.sliding_window}: "
            "see sliding_window, use_sliding_window and layer_types"
        )
    return [config.sliding_window if slides else 0 for slides in sliding]
