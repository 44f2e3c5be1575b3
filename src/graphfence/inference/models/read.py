"""Reads the parts of a model from transformers' config, with the names and defaults of Llama.

A family calls these functions, and passes what it does differently as `options`. Those are fields
of the class that the function returns.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.kernels.linear.ops import SILU, Activation
from graphfence.inference.layers.attention import Attention
from graphfence.inference.layers.base import FeedForward
from graphfence.inference.layers.experts import Experts
from graphfence.inference.layers.mlp import MLP
from graphfence.inference.layers.norm import Norms
from graphfence.inference.layers.rope import Rope
from graphfence.inference.models.fields import require_among, require_count
from graphfence.inference.models.read_rope import FULL, SLIDING, context_of, head_dim_of, read_rope
from graphfence.inference.models.spec import Layer, Spec


def model(config: Any, layers: Iterable[Layer], **options: Any) -> Spec:
    spec = Spec(
        model_type=config.model_type,
        vocabulary=config.vocab_size,
        hidden_size=config.hidden_size,
        context=context_of(config),
        layers=tuple(layers),
        final_norm=norms(config),
        tied=bool(config.tie_word_embeddings),
    )
    return replace(spec, **options)


def layers(
    attention: Attention,
    *feed_forwards: FeedForward,
    windows: list[int],
    ropes: Sequence[Rope] = (),
) -> list[Layer]:
    """A layer for each of the `windows`. With `ropes`, each layer also has its own RoPE."""
    ropes = ropes or [attention.rope] * len(windows)
    return [
        Layer(replace(attention, window=window, rope=ropes[index]), feed_forwards)
        for index, window in enumerate(windows)
    ]


def norms(config: Any, **options: Any) -> Norms:
    return Norms(eps=float(config.rms_norm_eps), **options)


def attention(config: Any, bias: bool = False, **options: Any) -> Attention:
    """With `bias`, all four projections have one."""
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if kv_heads < 1 or heads % kv_heads:
        raise InputError(
            f"config.json has {heads} query heads, which {kv_heads} KV heads do not divide: "
            "see num_attention_heads and num_key_value_heads"
        )
    layer = Attention(
        hidden_size=config.hidden_size,
        norms=norms(config, before="input_layernorm"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim_of(config),
        rope=options.get("rope") or read_rope(config),
        scale=head_dim_of(config) ** -0.5,
        qkv_bias=bool(bias),
        out_bias=bool(bias),
    )
    return replace(layer, **options)


def mlp(config: Any, size_field: str = "intermediate_size", **options: Any) -> MLP:
    """`size_field` is the config's field for the number of inner columns."""
    return MLP(**_mlp_fields(config, size_field, options))


def experts(
    config: Any,
    size_field: str = "intermediate_size",
    count_field: str = "num_local_experts",
    chosen_field: str = "num_experts_per_tok",
    **options: Any,
) -> Experts:
    """The fields are the config's for an expert's columns, all experts, and those of one token."""
    # transformers reads either spelling into `num_local_experts`.
    counted = (
        f"{count_field} (or num_experts)" if count_field == "num_local_experts" else count_field
    )
    count = require_count(counted, getattr(config, count_field))
    chosen = require_count(chosen_field, getattr(config, chosen_field))
    if chosen > count:
        raise InputError(
            f"config.json has {chosen_field} = {chosen}, but only {count} experts: see {counted}"
        )
    return Experts(count=count, chosen=chosen, **_mlp_fields(config, size_field, options))


def no_windows(config: Any) -> list[int]:
    """For a family in which every layer sees the whole context."""
    return [0] * config.num_hidden_layers


def same_windows(config: Any) -> list[int]:
    """For a family in which `sliding_window`, if it is set, applies to every layer."""
    return _windows(config, [config.sliding_window is not None] * config.num_hidden_layers)


def windows_by_layer_type(config: Any) -> list[int]:
    """For a family in which `layer_types` says which layers have the `sliding_window`."""
    for kind in config.layer_types:
        require_among("in layer_types,", kind, (FULL, SLIDING))
    return _windows(config, [kind == SLIDING for kind in config.layer_types])


def _windows(config: Any, sliding: list[bool]) -> list[int]:
    if any(sliding) and (config.sliding_window or 0) < 1:
        raise InputError(
            f"config.json has sliding layers, but a window of {config.sliding_window}: "
            "see sliding_window, use_sliding_window and layer_types"
        )
    return [config.sliding_window if slides else 0 for slides in sliding]


def _mlp_fields(config: Any, size_field: str, options: dict[str, Any]) -> dict[str, Any]:
    return {
        "hidden_size": config.hidden_size,
        "intermediate_size": require_count(size_field, getattr(config, size_field)),
        "norms": norms(config, before="post_attention_layernorm"),
        "activation": options.get("activation") or _activation(config),
        **options,
    }


def _activation(config: Any) -> Activation:
    require_among("hidden_act", config.hidden_act, ("silu", "swish"))
    return SILU
