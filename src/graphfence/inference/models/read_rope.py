"""Reads a config's RoPE, and the context length that follows from it."""

from dataclasses import replace
from typing import Any

import torch

from graphfence.errors import InputError
from graphfence.inference.layers.rope import Rope
from graphfence.inference.models.fields import require_among, require_count

FULL, SLIDING = "full_attention", "sliding_attention"
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def head_dim_of(config: Any) -> int:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if size % 2:
        raise InputError(f"heads of an odd width, {size}, are not supported: see head_dim")
    return size


def no_rope(config: Any) -> Rope:
    return Rope(head_dim_of(config))


def read_rope(
    config: Any,
    layer_type: str | None = None,
    partial: bool = False,
    kinds: tuple[str, ...] = ROPE_TYPES,
) -> Rope:
    """Give a `layer_type` if the config has a RoPE for each type of layer.

    `partial` is for a family that, like Phi-3, may rotate only a part of each head. `kinds` are
    the values of `rope_type` that the family supports.

    `mrope_section` and `mrope_interleaved` say which pairs follow an image's rows and columns.
    They change nothing here, since a token of text has the same position along all three axes.
    """
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, head_dim = rope.get("rope_type"), head_dim_of(config)
    require_among("in rope_parameters or rope_scaling, rope_type", kind, kinds)
    # transformers may copy this field from the config's top level as late as its first use.
    outer_share = getattr(config, "partial_rotary_factor", None)
    share = rope.get("partial_rotary_factor", 1 if outer_share is None else outer_share)
    # Proportional RoPE spans the whole head, and gives the pairs past its share a frequency of 0.
    if not (share == 1 or ((partial or kind == "proportional") and 0 < share < 1)):
        raise InputError(
            f"RoPE on {share} of a head of {head_dim} is not supported in this family: "
            "see head_dim, and partial_rotary_factor in rope_parameters"
        )
    if kind == "default":
        return Rope(head_dim, _default_frequencies(rope["rope_theta"], int(head_dim * share)))
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    # These functions fail on the None that Mixtral's and Ministral's configs leave here.
    config.head_dim = head_dim
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    found = Rope(head_dim, tuple(frequencies.tolist()), float(scale))
    if kind != "longrope" or rope["short_factor"] == rope["long_factor"]:
        return found
    name = "original_max_position_embeddings"
    if (switch := require_count(name, rope[name])) >= config.max_position_embeddings:
        return found
    long, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=switch + 1, layer_type=layer_type)
    return replace(found, switch=switch, long_frequencies=tuple(long.tolist()))


def ropes_by_layer_type(config: Any) -> list[Rope]:
    """Each layer's RoPE, for a family whose full and sliding layers rotate differently."""
    if FULL in config.rope_parameters:
        ropes = {kind: read_rope(config, kind) for kind in dict.fromkeys(config.layer_types)}
    else:
        # Some releases of transformers keep one RoPE for OLMo 3, and scale it in full layers only.
        theta, head_dim = config.rope_parameters["rope_theta"], head_dim_of(config)
        sliding = Rope(head_dim, _default_frequencies(theta, head_dim))
        ropes = {FULL: read_rope(config), SLIDING: sliding}
    return [ropes[kind] for kind in config.layer_types]


def context_of(config: Any) -> int:
    ropes = config.rope_parameters
    rope, context = ropes.get(FULL, ropes), config.max_position_embeddings
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        # Qwen's recipe for long contexts adds YaRN and leaves max_position_embeddings alone.
        return max(context, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return context


def _default_frequencies(theta: float, size: int) -> tuple[float, ...]:
    exponents = torch.arange(0, size, 2, dtype=torch.float32, device="cpu") / size
    return tuple((1.0 / theta**exponents).tolist())
